"""Export a run as a Hugging Face model directory."""

from dataclasses import dataclass
from pathlib import Path

from common.cli import parse_options
from common.errors import UserError, disable_interrupt_traceback, run_command
from common.lock import require_empty

if __name__ == "__main__":
    disable_interrupt_traceback()  # before the slow imports

from runs.model_loading import load_model
from runs.model_source import resolve_model_source
from tools.hf.model_directory import export_model, stage_model_directory


@dataclass(frozen=True)
class Options:
    """Export a model as a Hugging Face directory, and verify that it reproduces the model's logits.

    usage: python -m tools.export MODEL --out_dir=DIR

    With `trust_remote_code=True`, it computes what the run does. Without, a plain GPT-2 or Llama
    (or Qwen3, for a Llama with qk_norm) still loads as its native class, with no document mask.
    """

    out_dir: str = ""  # a new or empty directory (default: MODEL-hf)


def main(argv: list[str]) -> None:
    positional_args, options = parse_options(Options, argv)
    if len(positional_args) != 1:
        raise UserError(
            f"expected one MODEL, a run directory or checkpoint, but got {len(positional_args)}; "
            "see --help"
        )
    model_name = positional_args[0]
    output_directory = Path(options.out_dir or f"{Path(model_name)}-hf").expanduser()
    require_empty(output_directory)
    source = resolve_model_source(model_name)
    model = load_model(source)
    with stage_model_directory(output_directory) as staging_directory:
        export_model(model, staging_directory, source.needs_bos)
    print(f"wrote {output_directory}")


if __name__ == "__main__":
    run_command(main)
