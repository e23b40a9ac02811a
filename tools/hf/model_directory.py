"""Writing a GPT as a Hugging Face model directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from common.errors import UserError
from common.files import write_json
from common.lock import stage_directory

import torch
from safetensors.torch import save_file

from data.tokenizer import get_tokenizer
from engine.consistency_checks import check_kv_cache_agrees
from model import GPT
from runs.huggingface import EXPORT_FORMAT_VERSION
from tools.hf.convert_to_hf import ModelFiles, convert_to_native
from tools.hf.remote_code import add_wrapper, convert_to_wrapper
from tools.hf.tokenizer_files import save_tokenizer
from tools.hf.verification import matches_logits


@contextmanager
def stage_model_directory(directory: Path) -> Iterator[Path]:
    """Yield a staging directory for `directory`, and convert I/O errors to `UserError`."""
    try:
        with stage_directory(directory) as staging_directory:
            yield staging_directory
    except Exception as error:
        # Libraries written in Rust raise other exception types, with "(os error N)" in the message.
        if not isinstance(error, OSError) and "(os error" not in str(error):
            raise
        raise UserError(f"could not write {directory} ({error}); is the disk full?") from None


def export_model(model: GPT, directory: Path, needs_bos: bool = True) -> None:
    """Write `model` so that, with `trust_remote_code=True`, it computes what its run does.

    If a native class computes the same on one BOS-prefixed document, it can load the weights too.
    """
    check_kv_cache_agrees(model)
    directory.mkdir(exist_ok=True)
    config, files = model.config, convert_to_native(model)
    is_native = files is not None and write_and_verify_model(model, directory, files, needs_bos)
    if not (files and is_native):
        files = convert_to_wrapper(model, directory)
    elif needs_bos or config.doc_mask:
        has_bias = config.bias or not config.rope  # GPT2LMHeadModel always has biases
        files = files[0] | add_wrapper(replace(config, bias=has_bias), directory), files[1]
    if "auto_map" in files[0] and not write_and_verify_model(model, directory, files, needs_bos):
        raise UserError(
            "the export's logits differ from the model's. An export includes only model.py "
            "and attention.py, and tools/hf/hf_wrapper.py calls `hidden` and `head`"
        )
    # A native class cannot insert BOS, so the tokenizer that goes with it must.
    tokenizer = get_tokenizer(config.vocab_size)
    save_tokenizer(tokenizer, directory, config.block_size, needs_bos and is_native)


def write_and_verify_model(model: GPT, directory: Path, files: ModelFiles, needs_bos: bool) -> bool:
    """Write `files` to `directory`, and return whether they reproduce the logits of `model`."""
    (hf_config, weights), bos_token = files, model.config.bos_token
    hf_config |= {
        "vocab_size": model.config.vocab_size,
        "bos_token_id": bos_token,
        "eos_token_id": bos_token,
        "dtype": "float32",
        "needs_bos": needs_bos,
        "bos_override_format": EXPORT_FORMAT_VERSION,
    }
    write_json(directory / "config.json", hf_config)
    tensors = {name: tensor.contiguous() for name, tensor in weights.items()}
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    input_ids = torch.arange(model.config.block_size)[None] * 7919 % bos_token
    input_ids[:, 0] = bos_token
    with torch.no_grad():
        return matches_logits(directory, input_ids, model(input_ids))
