"""Writing a grafted model as a Hugging Face model directory."""

from dataclasses import dataclass, replace
from pathlib import Path

from common.errors import UserError
from common.files import read_json, write_json

import torch
from torch import Tensor, nn

from analyze.inside.hf_models import load_native_model, load_tokenizer
from analyze.subject import Subject
from data.tokenizer import get_tokenizer
from engine.allocator import release_freed_memory
from runs.huggingface import EXPORT_FORMAT_VERSION, GRAFT_MODEL_TYPE
from runs.model_loading import build_empty_model, load_model
from runs.model_source import ModelSource
from runs.native_weights import transpose_linears
from tools.hf.hf_graft import CLASS_PREFIX, add_vocab_size_guard
from tools.hf.model_directory import export_model
from tools.hf.remote_code import copy_remote_code
from tools.hf.tokenizer_files import save_tokenizer
from tools.hf.verification import matches_logits


@dataclass(frozen=True)
class GraftPatch:
    """The data required to write a graft, so that the measured model can be freed first."""

    vectors: Tensor
    zero_indices: dict[str, tuple[Tensor, ...]]  # of each MLP weight, by parameter name
    bos_token: int
    has_tokenizer: bool
    input_ids: Tensor
    expected_logits: Tensor  # of the measured model on input_ids


@torch.no_grad()
def extract_patch(subject: Subject, vectors: Tensor, input_ids: Tensor) -> GraftPatch:
    weights = {name: x for name, x in subject.model.state_dict().items() if ".mlp." in name}
    return GraftPatch(
        vectors=vectors.float().cpu(),
        zero_indices={name: (x == 0).cpu().nonzero(as_tuple=True) for name, x in weights.items()},
        bos_token=subject.bos,
        has_tokenizer=not subject.is_toy,
        input_ids=input_ids,
        expected_logits=subject.logits(input_ids),
    )


def write_masked_graft(patch: GraftPatch, source: ModelSource, directory: Path) -> None:
    """Export `source` with `patch` and model.py, since no native class has the document mask."""
    original = load_model(source)
    weights = original.state_dict()
    for name, indices in patch.zero_indices.items():
        weights[name][indices] = 0
    weights |= {f"h.{i}.bos_override": x.clone() for i, x in enumerate(patch.vectors)}
    grafted = build_empty_model(replace(original.config, bos_override=True))
    grafted.load_state_dict(weights, assign=True)
    export_model(grafted.eval(), directory)
    verify_graft(patch, source, directory)


def write_native_graft(patch: GraftPatch, source: ModelSource, directory: Path) -> None:
    """Write the native transformers model `source` with `patch` and hf_graft.py."""
    model = load_native_model(source, dtype="auto")  # zeros are exact in its stored dtype too
    is_gpt2 = model.config.model_type == "gpt2"  # GPT-2 was measured in model.py's weight layout
    weights = transpose_linears(model.base_model.state_dict()) if is_gpt2 else model.state_dict()
    for name, indices in patch.zero_indices.items():
        weights[name][indices] = 0
    dtype = str(model.dtype).removeprefix("torch.")  # before the float32 vectors change it
    model.bos_override = nn.Parameter(patch.vectors)
    # Only native classes convert the original format's weight names on loading.
    model.save_pretrained(directory, save_original_format=False)

    copy_remote_code(["tools/hf/hf_graft.py"], directory)
    model_class_name = CLASS_PREFIX + type(model).__name__
    hf_config = read_json(directory / "config.json")
    hf_config |= {
        "stock_type": hf_config["model_type"],
        "model_type": GRAFT_MODEL_TYPE,
        "architectures": [model_class_name],
        "auto_map": {
            "AutoConfig": f"hf_graft.{CLASS_PREFIX}{model.config_class.__name__}",
            "AutoModelForCausalLM": f"hf_graft.{model_class_name}",
        },
        "dtype": dtype,
        "graft_bos_token": patch.bos_token,
        "needs_bos": True,
        "bos_override_format": EXPORT_FORMAT_VERSION,
    }
    write_json(directory / "config.json", add_vocab_size_guard(hf_config))
    if patch.has_tokenizer and is_gpt2:  # the one that it was measured with; it may have no files
        tokenizer = get_tokenizer(patch.bos_token + 1)
        save_tokenizer(tokenizer, directory, model.config.n_positions, add_bos_token=False)
    elif patch.has_tokenizer:
        load_tokenizer(source).save_pretrained(directory)
    del model, weights
    release_freed_memory()
    verify_graft(patch, source, directory)


def verify_graft(patch: GraftPatch, source: ModelSource, directory: Path) -> None:
    if not matches_logits(directory, patch.input_ids, patch.expected_logits):
        raise UserError(
            f"the graft of {source.name}, loaded by transformers, does not reproduce the measured "
            "logits"
        )
