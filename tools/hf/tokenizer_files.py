"""The tokenizer files of an export."""

from pathlib import Path
from typing import Any

from common.files import read_json, write_json

from data.tokenizer import NumberTokenizer, Tokenizer, fetch_gpt2_file
from tools.hf.remote_code import copy_remote_code


def save_tokenizer(
    tokenizer: Tokenizer, directory: Path, block_size: int, add_bos_token: bool
) -> None:
    """Write `tokenizer` to `directory` as a GPT2Tokenizer, unless it is a `NumberTokenizer`."""
    from transformers import GPT2Tokenizer

    if isinstance(tokenizer, NumberTokenizer):
        return
    # Read the files explicitly: offline, transformers builds an empty tokenizer if they are absent.
    vocab = tokenizer.load_vocabulary()
    merge_lines = fetch_gpt2_file("merges.txt").read_text("utf-8").splitlines()[1:]
    merges: list[Any] = [tuple(line.split()) for line in merge_lines]
    GPT2Tokenizer(
        vocab,
        merges[: tokenizer.bos - 256],  # each merge defines one token after the 256 byte tokens
        add_bos_token=add_bos_token,
        model_max_length=block_size,
    ).save_pretrained(directory)
    if add_bos_token:  # with trust_remote_code=True, the model inserts BOS instead
        copy_remote_code(["tools/hf/hf_tokenizer.py"], directory)
        auto_map = {"AutoTokenizer": [None, "hf_tokenizer.BosOverrideTokenizer"]}
        config_path = directory / "tokenizer_config.json"
        write_json(config_path, read_json(config_path) | {"auto_map": auto_map})
