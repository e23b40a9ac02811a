"""Graft the BOS override onto a pretrained model."""

import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated

from common.cli import NonNegative, parse_options
from common.errors import UserError, disable_interrupt_traceback, run_command
from common.files import to_file_name, write_json
from common.lock import require_empty

if __name__ == "__main__":
    disable_interrupt_traceback()  # before the slow imports

import torch
from pydantic import Field
from torch import Tensor

from analyze.inside.measure import make_batches
from analyze.inside.stress import StressInputs, select_conditions
from analyze.output.tables import format_text_table
from analyze.subject import Precision, Subject, install_override, load_subject
from engine.allocator import release_freed_memory
from engine.device import choose_device
from engine.memory import report_oom
from runs.huggingface import EXPORT_FORMAT_VERSION
from runs.model_loading import list_override_vectors, load_model
from runs.model_source import ModelSource, SourceKind, resolve_model_source
from tools.graft import pruning
from tools.graft.calibration_data import DataSplits, compute_sequence_losses, load_data_splits
from tools.graft.effects import (
    Effects,
    build_conditions_table,
    build_effects_table,
    compute_scores,
    describe_neurons,
)
from tools.hf.model_directory import export_model, stage_model_directory

DEFAULT_SEQUENCE_LENGTH = 128


@dataclass(frozen=True)
class Options:
    """Install the BOS override in a pretrained model, and prune its BOS-specific neurons.

    usage: python -m tools.graft MODEL [--out_dir=DIR] [--dataset=NAME]

    MODEL is a Hugging Face name or directory, or a run. DIR receives a Hugging Face model, and the
    measurements before and after in graft.png, graft.pdf and graft.json.
    """

    out_dir: str = ""  # a new or empty directory (default: out/MODEL-graft)
    dataset: str = ""  # use its validation documents (default: the model's own samples)
    budget: NonNegative = 0.001  # the maximum loss increase from pruning neurons
    rows: Annotated[int, Field(gt=0, le=10**4)] = 16  # test sequences; 24 more select the neurons
    block_size: Annotated[int, Field(ge=8)] | None = None  # sequence length (default: up to 128)
    conditions: str = "W8A8 per,FP8,W4,W3,KV4"  # the stress tests to run, as name prefixes
    device: str = "auto"  # cuda, cuda:N or cpu (auto: cuda if the machine has a GPU)
    dtype: Precision = "auto"  # float32 or bfloat16 (auto: float32 if there is enough memory)


def main(argv: list[str]) -> None:
    positional_args, options = parse_options(Options, argv)
    if len(positional_args) != 1:
        raise UserError(
            f"expected one MODEL, such as gpt2, but got {len(positional_args)}; see --help"
        )
    model_name = positional_args[0]
    device, conditions = choose_device(options.device), select_conditions(options.conditions)
    default_directory = f"out/{to_file_name(Path(model_name).name)}-graft"
    output_directory = Path(options.out_dir or default_directory).expanduser()
    require_empty(output_directory)

    oom_hint = "Set --dtype=bfloat16, or lower --block_size"
    with tempfile.TemporaryDirectory() as temp_directory, report_oom(oom_hint):
        source = prepare_source(model_name, Path(temp_directory))
        subject = load_subject(source, device, options.dtype)
        sequence_length = subject.choose_sequence_length(
            options.block_size, DEFAULT_SEQUENCE_LENGTH
        )
        splits = load_data_splits(subject, options.dataset, options.rows, sequence_length)
        vectors, effects = apply_graft(subject, model_name, splits, options.budget, conditions)
        print(f"\n{model_name} on {effects.text}; ± is the 95% confidence interval over sequences")
        print(format_text_table(build_effects_table(effects)), end="\n\n")
        print(format_text_table(build_conditions_table(effects)))
        print(f"pruned neurons: {describe_neurons(effects.deleted)}")

        # transformers and matplotlib are slow to import
        from analyze.output.style import save_figure
        from tools.graft.export import extract_patch, write_masked_graft, write_native_graft
        from tools.graft.plots import plot_effects

        patch = extract_patch(subject, vectors, splits.test[:1])
        del subject
        release_freed_memory()
        with stage_model_directory(output_directory) as staging_directory:
            write_graft = write_native_graft if source.is_native else write_masked_graft
            write_graft(patch, source, staging_directory)
            write_json(
                staging_directory / "graft.json",
                {"format": EXPORT_FORMAT_VERSION} | asdict(effects),
            )
            save_figure(plot_effects(effects), staging_directory / "graft")
    print(f"wrote {output_directory}, and the figure {output_directory / 'graft.png'}")


def prepare_source(model_name: str, temp_directory: Path) -> ModelSource:
    """Return the source to graft, exporting an unmasked run to `temp_directory` first.

    The source is a native transformers model, or a model.py model in which no BOS depends on
    earlier documents, as the override assumes.
    """
    source = resolve_model_source(model_name)
    if source.kind is SourceKind.GRAFT:
        raise UserError(f"{model_name} is already a graft")
    if source.is_native:
        return source
    config = (model := load_model(source)).config
    if list_override_vectors(config):
        raise UserError(f"{model_name} already has the BOS override")
    if config.doc_mask and not (config.reset_positions or config.rope):
        raise UserError(
            f"{model_name} has reset_positions=False, so its activations at BOS depend on the "
            "position and no single vector can replace them"
        )
    if config.doc_mask:
        return source
    export_model(model, temp_directory, needs_bos=False)  # the graft inserts its own
    exported = resolve_model_source(str(temp_directory))
    has_tokenizer = (temp_directory / "tokenizer.json").exists()
    if not exported.is_native or (config.rope and not has_tokenizer):
        raise UserError(
            f"{model_name} has doc_mask=False, so it can be grafted only if it exports as a native "
            "GPT-2, or as a native Llama with a text tokenizer"
        )
    return replace(exported, info=source.info)


@torch.no_grad()
def apply_graft(
    subject: Subject, model_name: str, splits: DataSplits, budget: float, conditions: list[str]
) -> tuple[Tensor, Effects]:
    """Graft `subject` in place, and return the override vectors and the measured effects."""
    sequence_count, sequence_length = splits.test.shape
    stress_inputs = StressInputs(
        make_batches(splits.test), make_batches(splits.calibration), window=sequence_length // 4
    )
    print("measuring the original model", flush=True)
    before = compute_scores(subject, stress_inputs, conditions)
    stats = pruning.measure_activation_stats(subject, splits.calibration)
    vectors = pruning.compute_override_vectors(subject)
    candidates = pruning.find_bos_neurons(subject, stats)

    print(
        f"{len(candidates)} neurons are BOS-specific; measuring the loss without them", flush=True
    )
    with install_override(subject, vectors):
        pruned = pruning.select_within_budget(subject, candidates, splits.validation, budget)
    pruning.prune_neurons(subject, pruned)
    vectors = pruning.rescale_vectors(subject, vectors, stats)

    print("measuring the graft", flush=True)
    without_override = compute_sequence_losses(subject, splits.test, "without the override")
    install_override(subject, vectors)
    after = compute_scores(subject, stress_inputs, conditions)
    description = f"{sequence_count} sequences of {sequence_length} tokens from {splits.source}"
    if subject.dtype != torch.float32:
        description += ", in bfloat16"
    kept = candidates[len(pruned) :]
    return vectors, Effects(model_name, description, before, after, without_override, pruned, kept)


if __name__ == "__main__":
    run_command(main)
