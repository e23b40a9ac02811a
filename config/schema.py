"""Every config field of a training run. `train.py --help` prints the comments here and in model.py.

A field's role is the class that declares it, and decides where its value must match:

    Role             Class                   To resume   To branch      To pool seeds   To pair arms
    mechanism        GPTConfig               yes         may be added   yes             no
    architecture     Backbone                yes         yes            yes             yes
    hyperparameter   Config, RuntimeConfig   yes         no             yes             yes
    evaluation       EvalConfig              no          no             yes             yes
    system           SystemConfig            no          no             no              no
"""

import re
from dataclasses import asdict, dataclass, fields, replace
from typing import Annotated, Any, ClassVar, Literal

from common.cli import Count, Fraction, NonNegative, Positive, Seed
from common.errors import UserError

from pydantic import Field

from model import Backbone, GPTConfig, RuntimeConfig, has_override

Precision = Literal["auto", "bfloat16", "float16", "float32"]
KernelChoice = Literal["auto", "flex", "sdpa", "bands"]
ValSampling = Literal["spread", "leading"]
CompileMode = Literal["default", "max-autotune-no-cudagraphs"]
AUTO: Any = None  # the default of a field that is derived from others; see `get_derived_values`
NANOGPT_MIN_LR, NANOGPT_DECAY_ITERS = 6e-5, 600_000


@dataclass(frozen=True)
class SystemConfig:
    """Fields that need not match. Datasets and initial weights are compared by content instead."""

    # Initialization and checkpoints
    out_dir: str = ""  # the run directory (default: out/FILES-seedSEED)
    init_from: str = "scratch"  # scratch, resume, a GPT-2 name or directory, or a checkpoint
    drop_mechanisms: bool = False  # allow this run to lack mechanisms that init_from has
    always_save_checkpoint: bool = True  # save at every evaluation, not only at a new best loss
    checkpoint_minutes: NonNegative = 15.0  # also save at this time interval; 0 disables it
    keep_iters: str = ""  # checkpoints to retain besides the latest two and the best: 6000,12000

    # Data
    dataset: str = "openwebtext"  # a name under data/, a directory of shards, stdlib or toy
    batch_size: Positive = 12  # maximum micro-batch size, in sequences
    gradient_accumulation_steps: Positive = 40  # the global batch size is batch_size times this

    # Schedule
    max_iters: Count = 600000  # number of optimizer steps

    # Evaluation and logging
    eval_interval: Positive = 2000  # steps between evaluations
    eval_iters: Positive = 200  # number of validation batches
    log_interval: Positive = 1  # steps between records of the training loss
    wandb_log: bool = False  # also send metrics.jsonl to wandb (offline when not logged in)
    wandb_project: str = "owt"  # the wandb project
    wandb_group: str = ""  # the wandb group (default: the dataset's name)
    wandb_run_name: str = ""  # the run's name (default: FILES-seedSEED)

    # System
    device: str = "auto"  # cuda, cuda:N or cpu (auto: cuda if the machine has a GPU)
    compile: bool = True  # compile the model and the loss
    compile_mode: CompileMode = "default"  # or max-autotune-no-cudagraphs
    kernel: KernelChoice = "auto"  # attention kernel: flex, sdpa or bands (auto: the fastest)
    flex_options: str = ""  # FlexAttention's kernel_options, as in 'fwd_BLOCK_M=64 fwd_BLOCK_N=64'
    loss_chunk: Positive = 8192  # maximum number of tokens whose logits are in memory at once
    backend: Literal["nccl", "gloo"] = "nccl"  # distributed backend on GPUs; CPUs use gloo


@dataclass(frozen=True)
class EvalConfig:
    # Evaluation and logging
    val_rows: Positive = AUTO  # maximum validation sequences (default: eval_iters * batch_size)
    val_sampling: ValSampling = "spread"  # over the split; leading: the first documents, as in 0.3
    probe_rows: Positive = 8  # validation sequences on which the sink metrics are measured
    eval_only: bool = False  # evaluate the weights in out_dir, or init_from's, and exit

    # System
    dtype: Precision = "auto"  # bfloat16, float16 or float32 (auto: the fastest on this device)


@dataclass(frozen=True)
class Config(EvalConfig, SystemConfig, GPTConfig):
    """Train a GPT-2. Run the same command again to resume.

    usage: torchrun train.py config/bos_override.py [config/OVERLAY.py ...] [--field=value ...]

    Later files override earlier ones, and flags override files. A packaged file can be given by
    name: `train.py bos_override laptop`. The first file may be a run's config.json.
    """

    # The model
    reset_positions: bool = AUTO  # position ids restart at each BOS (default: with doc_mask)
    vocab_size: ClassVar[int]  # type: ignore[misc]
    bos_token: ClassVar[int]  # type: ignore[misc]

    # Initialization and checkpoints
    seed: Seed = 1337  # seeds the initial weights, the order of the data, and dropout
    branch: bool = True  # also load init_from's step and optimizer state, if it has them

    # Data
    bos_rows: bool = AUTO  # sequences begin with BOS (default: with doc_mask or an override)
    keep_tails: bool = True  # sequences also begin every block_size tokens into a long document

    # Optimizer
    optimizer: Literal["adamw", "muon"] = "adamw"  # muon: Muon for the blocks' matrices, else AdamW
    learning_rate: NonNegative = 6e-4  # AdamW's peak learning rate
    embedding_lr: NonNegative = AUTO  # for the embedding; 0 freezes it (default: learning_rate)
    head_lr: NonNegative = AUTO  # for the LM head (default: learning_rate); if tied, the lower one
    weight_decay: NonNegative = 0.1  # AdamW's weight decay, on matrices only
    beta1: Fraction = 0.9  # AdamW's decay rate of the first moment
    beta2: Fraction = 0.95  # AdamW's decay rate of the second moment
    muon_lr: NonNegative = 0.02  # Muon's peak learning rate
    muon_weight_decay: NonNegative = 0.01  # Muon's weight decay
    grad_clip: NonNegative = 1.0  # maximum gradient norm; 0 disables clipping

    # Schedule
    decay_lr: bool = True  # false keeps the learning rate constant, with no warmup either
    schedule: Literal["cosine", "trapezoid"] = "cosine"  # trapezoid is warmup-stable-decay (WSD)
    warmup_iters: Count = 2000  # steps of linear warmup
    lr_decay_iters: Count = AUTO  # the step where decay ends (cosine: 600000; trapezoid: max_iters)
    cooldown: Annotated[float, Field(gt=0, le=1)] = 0.5  # the fraction of a trapezoid that decays
    min_lr: NonNegative = AUTO  # final learning rate (default: 6e-5, or a tenth of a lower peak)

    def __post_init__(self) -> None:
        for name, value in self.get_derived_values().items():
            if getattr(self, name) is AUTO:
                object.__setattr__(self, name, value)
        for name in ("block_size", "n_layer", "n_head", "n_embd"):
            if getattr(self, name) < 1:
                raise UserError(f"{name}={getattr(self, name)} must be greater than 0")
        if not 0 <= self.override_blocks <= self.n_layer:
            raise UserError(
                f"override_blocks={self.override_blocks} must be from 0 to n_layer={self.n_layer}"
            )
        if not 0 <= self.dropout < 1:
            raise UserError(f"dropout={self.dropout} must be at least 0 and less than 1")
        if self.reset_positions and not self.doc_mask:
            raise UserError("reset_positions needs doc_mask; set --doc_mask=true")
        if self.n_embd % self.n_head:
            raise UserError(f"n_embd={self.n_embd} must be a multiple of n_head={self.n_head}")
        if self.rope and self.n_embd // self.n_head % 2:
            raise UserError(f"with rope, n_embd={self.n_embd} / n_head={self.n_head} must be even")
        if self.decay_lr and self.min_lr == 0 and self.max_iters > self.lr_decay_iters:
            raise UserError(
                f"the learning rate is zero from step {self.lr_decay_iters} on; set lr_decay_iters "
                "to max_iters, and to extend a run, give it as --init_from with a new --out_dir"
            )
        if not re.fullmatch(r"[\d, ]*", self.keep_iters):
            raise UserError(f"keep_iters={self.keep_iters!r} must list steps, as in '6000,12000'")
        if not re.fullmatch(r"(\s*\w+=\w+\b)*\s*", self.flex_options):
            raise UserError(f"flex_options={self.flex_options!r} must be KEY=VALUE pairs")

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Config":
        """Load a stored config. Fields that were added since it was written take their defaults."""
        return cls(**{name: value for name, value in stored.items() if name in ALL_FIELDS})

    def get_derived_values(self) -> dict[str, Any]:
        """Return the value that each field with the default AUTO derives from the other fields."""
        is_low_lr = self.learning_rate <= NANOGPT_MIN_LR
        is_trapezoid = self.schedule == "trapezoid"
        return {
            "reset_positions": self.doc_mask,
            "bos_rows": self.doc_mask or has_override(self, 0),
            "val_rows": self.eval_iters * self.batch_size,
            "embedding_lr": self.learning_rate,
            "head_lr": self.learning_rate,
            "min_lr": self.learning_rate / 10 if is_low_lr else NANOGPT_MIN_LR,
            "lr_decay_iters": self.max_iters if is_trapezoid else NANOGPT_DECAY_ITERS,
        }

    def get_explicit_values(self) -> dict[str, Any]:
        """Return every field except those that equal their derived value."""
        derived = self.get_derived_values()
        return {k: v for k, v in asdict(self).items() if k not in derived or v != derived[k]}

    def get_effective_values(self) -> dict[str, Any]:
        """Return every field as applied: a tied embedding and head share one learning rate."""
        values = asdict(self)
        if self.tied_head:
            values["embedding_lr"] = values["head_lr"] = min(self.embedding_lr, self.head_lr)
        return values

    def get_resume_critical_fields(self) -> dict[str, Any]:
        """Return the values that must match for a run to resume."""
        values = self.get_effective_values()
        names = (*MECHANISM_FIELDS, *ARCHITECTURE_FIELDS, *HYPERPARAMETER_FIELDS)
        batch_size = {"batch_size * gradient_accumulation_steps": self.global_batch_size}
        return {name: values[name] for name in names} | batch_size

    def to_model_config(self, base: GPTConfig) -> GPTConfig:
        """Return this run's model config, with the vocabulary of `base`."""
        return replace(base, **{name: getattr(self, name) for name in GPT_FIELDS})

    def is_finished_at(self, step: int) -> bool:
        return self.eval_only or step >= self.max_iters

    @property
    def requires_resume(self) -> bool:
        """Whether `out_dir` must already hold a checkpoint."""
        return self.init_from == "resume"

    @property
    def has_initial_weights(self) -> bool:
        """Whether `init_from` names a model."""
        return self.init_from not in ("scratch", "resume")

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.gradient_accumulation_steps

    @property
    def tokens_per_step(self) -> int:
        return self.global_batch_size * self.block_size

    @property
    def retained_steps(self) -> set[int]:
        """The steps whose checkpoints are never deleted."""
        steps = {int(step) for step in self.keep_iters.replace(",", " ").split()}
        return steps | {self.cooldown_start} if self.cooldown_start else steps

    @property
    def cooldown_start(self) -> int | None:
        """The step where a trapezoid begins to decay. Up to it, any longer one is identical."""
        if not self.decay_lr or self.schedule != "trapezoid":
            return None
        return int(self.lr_decay_iters * (1 - self.cooldown))


def list_own_fields(*classes: type) -> tuple[str, ...]:
    """Return the config fields that `classes` declare themselves, without inherited ones."""
    names = dict.fromkeys(name for cls in classes for name in cls.__annotations__)
    return tuple(name for name in names if name in ALL_FIELDS)


ALL_FIELDS = tuple(field.name for field in fields(Config))
GPT_FIELDS = tuple(field.name for field in fields(GPTConfig) if field.name in ALL_FIELDS)
MECHANISM_FIELDS = list_own_fields(GPTConfig)
ARCHITECTURE_FIELDS = list_own_fields(Backbone)
HYPERPARAMETER_FIELDS = list_own_fields(RuntimeConfig, Config)
EVAL_FIELDS = list_own_fields(EvalConfig)
