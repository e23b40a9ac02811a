"""Whether a Hugging Face GPT-2 has GPT-2's own tokenizer, which is the only one supported."""

from typing import Any

from common.errors import UserError
from common.files import read_json
from common.hub import GPT2_NAMES, fetch_model_file

from data.tokenizer import END_OF_TEXT, NumberTokenizer, Tokenizer, get_tokenizer


def require_gpt2_vocabulary(model_name: str, hf_config: dict[str, Any]) -> None:
    if model_name.removeprefix("openai-community/") in GPT2_NAMES:
        return
    tokenizer = get_tokenizer(hf_config["vocab_size"])
    if difference := find_difference(model_name, hf_config, tokenizer):
        raise UserError(
            f"{model_name} has a tokenizer of its own ({difference}); only GPT-2's is supported"
        )


def find_difference(model_name: str, hf_config: dict[str, Any], tokenizer: Tokenizer) -> str:
    """Describe how the model's BOS or vocabulary differs from `tokenizer`'s, or return ""."""

    def read_file(name: str) -> dict[str, Any]:
        path = fetch_model_file(model_name, name)
        return read_json(path) if path else {}

    # An id beyond the vocabulary is only GPT2Config's default, left in a smaller model.
    bos_id = hf_config.get("bos_token_id")
    if bos_id not in (None, tokenizer.bos) and bos_id < hf_config["vocab_size"]:
        return f"its bos_token_id is {bos_id}, and not {tokenizer.bos}"
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        bos = read_file(name).get("bos_token") or END_OF_TEXT
        if (bos := bos["content"] if isinstance(bos, dict) else bos) != END_OF_TEXT:
            return f"its bos_token is {bos}, and not {END_OF_TEXT}"
    vocab = read_file("tokenizer.json").get("model", {}).get("vocab") or read_file("vocab.json")
    if not vocab:
        return ""
    if isinstance(tokenizer, NumberTokenizer) or not isinstance(vocab, dict):
        return "it is not a byte-level BPE"
    for token, token_id in tokenizer.load_vocabulary().items():
        if vocab.get(token) != token_id:
            return f"its id for {token!r} is {vocab.get(token)}, and not {token_id}"
    return ""
