"""A model's name, resolved once to the weights that it denotes."""

import functools
import hashlib
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

from torch import Tensor

from data.tokenizer import Tokenizer, get_tokenizer
from runs.checkpoint import Checkpoint, list_checkpoints, load_tensors, parse_model_config
from runs.huggingface import EXPORT_MODEL_TYPE, load_native_gpt2, read_hf_config, read_weights
from runs.metrics_log import METRICS_FILE, find_best_steps, read_metrics
from runs.nanogpt import convert_nanogpt_checkpoint
from runs.native_weights import convert_from_native
from runs.run_info import RunInfo, read_run_info
from runs.vocabulary import require_gpt2_vocabulary


class SourceKind(Enum):
    CHECKPOINT = auto()  # saved by train.py
    NANOGPT = auto()  # nanoGPT's ckpt.pt
    EXPORT = auto()  # a Hugging Face directory that holds a copy of model.py
    GRAFT = auto()  # a native transformers model with override vectors
    NATIVE = auto()  # a native transformers model, on the hub or in a directory


@dataclass(frozen=True, eq=False)
class ModelSource:
    name: str  # as the user gave it
    kind: SourceKind
    vocab_size: int
    path: Path | None = None  # the one checkpoint file that was chosen
    is_directory: bool = False  # whether `name` is the directory from which it was chosen
    info: RunInfo | None = None  # the run that saved it
    step: int = 0
    tokens: int = 0
    hf_config: dict[str, Any] = field(default_factory=dict)

    @property
    def is_native(self) -> bool:
        """Whether a transformers class defines the architecture, instead of model.py."""
        return self.kind in (SourceKind.GRAFT, SourceKind.NATIVE)

    @property
    def family(self) -> str:
        return self.hf_config["model_type"] if self.is_native else "gpt2"

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None for a family whose tokenizer only transformers can load."""
        return get_tokenizer(self.vocab_size) if self.family == "gpt2" else None

    @property
    def needs_bos(self) -> bool:
        """Whether its training sequences began with BOS. Released GPT-2's and nanoGPT's did not."""
        if self.path:
            return bool(self.info and self.info.config.bos_rows)
        return self.hf_config.get("needs_bos", self.kind is not SourceKind.NATIVE)

    @functools.cached_property
    def run_directory(self) -> Path | None:
        """The checkpoint's directory, if that holds the run which saved it."""
        if not (self.path and self.info and (self.path.parent / METRICS_FILE).exists()):
            return None
        info = read_run_info(self.path.parent)
        is_same_run = (
            info and info.get_resume_critical_fields() == self.info.get_resume_critical_fields()
        )
        return self.path.parent if is_same_run else None

    @functools.cached_property
    def weights_digest(self) -> str:
        digest = hashlib.sha256()
        for name, tensor in sorted(self.load_checkpoint().model.items()):
            digest.update(name.encode())
            digest.update(tensor.float().contiguous().numpy().data)
        return digest.hexdigest()[:16]

    def load_checkpoint(self) -> Checkpoint:
        """Return a new copy of the weights, in model.py's layout."""
        if self.path:
            content = load_tensors(self.path, verify=False)  # resolving has verified it
            if self.kind is SourceKind.NANOGPT:
                return convert_nanogpt_checkpoint(content)
            return Checkpoint.from_stored(content, self.path)
        if self.kind is SourceKind.EXPORT:
            require_gpt2_vocabulary(self.name, self.hf_config)
            config, weights = parse_model_config(self.hf_config["gpt"]), read_weights(self.name)
            if self.hf_config["model_type"] != EXPORT_MODEL_TYPE:
                return Checkpoint(config, convert_from_native(weights, config.tied_head))
            return Checkpoint(
                config, {k.removeprefix("transformer."): w for k, w in weights.items()}
            )
        native = load_native_gpt2(self.name, self.hf_config)
        if self.kind is SourceKind.NATIVE:
            return native
        # model.py overrides every BOS, which is correct only if documents are independent.
        config = replace(
            native.model_config, bos_override=True, doc_mask=True, reset_positions=True
        )
        vectors = {f"h.{i}.bos_override": x for i, x in enumerate(self.load_graft_vectors())}
        return Checkpoint(config, native.model | vectors)

    def load_graft_vectors(self) -> Tensor:
        """Return a graft's override vectors, (blocks, C)."""
        return read_weights(self.name)["bos_override"].float()


def resolve_model_source(name: str) -> ModelSource:
    """Resolve a run directory, a checkpoint, or a Hugging Face directory or repository."""
    if source := resolve_checkpoint_source(name):
        return source
    hf_config = read_hf_config(name)
    kind = SourceKind.GRAFT if "stock_type" in hf_config else SourceKind.NATIVE
    if "gpt" in hf_config:
        kind = SourceKind.EXPORT
    return ModelSource(name, kind, hf_config.get("vocab_size", 0), hf_config=hf_config)


def resolve_checkpoint_source(name: str) -> ModelSource | None:
    """Resolve and verify a checkpoint or a directory of them, or return None if it is neither."""
    given_path = Path(name).expanduser()
    if not (path := given_path if given_path.is_file() else choose_checkpoint(given_path)):
        return None
    content = load_tensors(path)
    if "model_args" in content:
        return ModelSource(name, SourceKind.NANOGPT, content["model_args"]["vocab_size"], path)
    saved = Checkpoint.from_stored(content, path)
    return ModelSource(
        name,
        SourceKind.CHECKPOINT,
        saved.model_config.vocab_size,
        path,
        is_directory=path != given_path,
        info=saved.info,
        step=saved.iter,
        tokens=saved.tokens,
    )


def choose_checkpoint(directory: Path) -> Path | None:
    """Return the latest checkpoint or, as in nanoGPT, the best if only improvements are saved."""
    if not (checkpoints := list_checkpoints(directory)):
        return directory / "ckpt.pt" if (directory / "ckpt.pt").is_file() else None
    saves_only_best = (info := read_run_info(directory)) and not info.config.always_save_checkpoint
    if saves_only_best and (best_steps := find_best_steps(read_metrics(directory), checkpoints)):
        return checkpoints[best_steps[-1]]
    return checkpoints[max(checkpoints)]
