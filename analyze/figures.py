"""Draw the blog post's twelve figure groups for any model."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

from common.cli import Count, Positive, parse_options, reject_flags
from common.errors import UserError, disable_interrupt_traceback, run_command
from common.files import replace_non_finite, to_file_name, write_json

if __name__ == "__main__":
    disable_interrupt_traceback()  # before the slow imports

from pydantic import Field

from analyze.inside.prompt_trace import PromptTrace
from analyze.output.page import Section, write_page
from analyze.output.tables import Table
from analyze.subject import Subject, load_subject
from data.builtin_datasets import generate_toy_documents
from data.corpus import open_corpus
from data.evaluation_set import load_evaluation_set
from engine.device import choose_device

DEFAULT_PROMPT = "The sale ends today. You won't want to miss it!"  # from the blog post
LONG_PROMPT = (
    "The ferry left the harbour at six, an hour before the storm. Most of the passengers slept. "
    "The cook, who had crossed these waters for thirty years, stayed on deck and watched the "
    "lights of the town go out one by one."
)
MAX_PROMPT_TOKENS = 256  # the figures plot every position


@dataclass(frozen=True)
class Options:
    """Draw the blog post's figures for a model, as PNGs and PDFs, one HTML page and summary.json.

    usage: python -m analyze.figures MODEL [MODEL] [--prompt=TEXT] [--out_dir=DIR]

    MODEL is a run directory, a checkpoint, or a Hugging Face model name or directory. Two models
    are drawn side by side, with shared axis limits.
    """

    prompt: str = ""  # up to 256 tokens, BOS-prefixed (default: the post's, or a toy document)
    figures: str = "1,2,3,4,5,6,7,8,9,10,11,12"  # figure groups to draw
    dataset: str = ""  # average the metrics and alignments over this dataset's validation split
    rows: Positive = 32  # number of validation sequences
    block_size: Positive | None = None  # validation sequence length (default: up to 256)
    blocks: str = ""  # blocks to plot, as in 0,2,7, or all (default: four representative blocks)
    block: Count | None = None  # block for the detail figures (default: at 3/5 of the depth)
    head: Count = 0  # attention head for the detail figures
    dim: Count | None = None  # residual dimension to analyze (default: the largest at BOS)
    width: Annotated[float, Field(ge=3, le=20)] = 7  # figure width in inches
    out_dir: str = ""  # output directory (default: out/figures/MODEL)
    device: str = "cpu"  # cpu or cuda


def main(argv: list[str]) -> None:
    sources, options = parse_options(Options, argv)
    if len(set(sources)) != len(sources) or len(sources) not in (1, 2):
        raise UserError(
            f"expected one or two distinct MODEL arguments, got {sources}; pass a model such as "
            "gpt2 or a run directory, or see --help"
        )
    if options.width < (min_width := 3 * len(sources)):
        raise UserError(
            f"--width={options.width:g} must be at least {min_width}: 3 inches per model"
        )
    if not options.dataset:
        reject_flags(options, ["rows", "block_size"], "requires --dataset")
    figure_numbers = options.figures.replace(",", " ").split()
    if not set(figure_numbers) <= set(Options.figures.split(",")):
        raise UserError(f"--figures={options.figures} must list numbers from 1 to 12")
    traces = trace_models(sources, options)

    stem = "+".join(to_file_name(name or sources[0]) for name in traces)
    output_directory = Path(options.out_dir or f"out/figures/{stem}").expanduser()
    output_directory.mkdir(parents=True, exist_ok=True)
    summaries = {
        name: replace_non_finite(traced.build_summary()) for name, traced in traces.items()
    }
    write_json(output_directory / "summary.json", summaries.get("", summaries))
    first = next(iter(traces.values()))
    losses = " and ".join(f"{x['prompt_loss'] or float('nan'):.4f}" for x in summaries.values())
    intro = (
        f"The prompt is BOS and “{first.subject.decode(first.tokens[0, 1:].tolist())}”: "
        f"{first.tokens.size(1)} tokens, with a loss of {losses}. The figures show this prompt, in "
        "float32."
    )
    sections = (
        merge_sections(
            {name: build_section(traced, number) for name, traced in traces.items()}, options.width
        )
        for number in sorted(set(map(int, figure_numbers)))
    )

    from analyze.output.style import apply_paper_style  # matplotlib is slow to import

    title = f"BOS in {' and '.join(sources)}"
    with apply_paper_style():
        write_page(output_directory, title, intro, sections, options.width)
    print(f"wrote {output_directory / 'index.html'}")


def trace_models(sources: list[str], options: Options) -> dict[str, PromptTrace]:
    """Return traces by model name, which is "" for a single model.

    A second model of the same depth plots the same blocks as the first.
    """
    device, names = choose_device(options.device), [Path(source).name for source in sources]
    first, *others = (trace_prompt(load_subject(source, device), options) for source in sources)
    if not others:
        return {"": first}
    if len(others[0].blocks) == len(first.blocks):
        others = [replace(others[0], requested_blocks=tuple(first.plotted_blocks))]
    return dict(zip(names if names[0] != names[1] else sources, [first, *others], strict=True))


def merge_sections(sections: dict[str, Section], width: float) -> Section:
    """Merge one figure group's `sections`, keyed by model name, into a side-by-side section."""
    from analyze.output.style import draw_side_by_side

    figures, notes = {}, []
    tables: dict[str, Table] = {}
    for number, (name, section) in enumerate(sections.items(), 1):
        for stem in section.figures:
            callbacks = {
                model: x.figures[stem] for model, x in sections.items() if stem in x.figures
            }
            figures[stem] = partial(draw_side_by_side, callbacks, width)
        tables |= {f"{stem}_{number}" if name else stem: x for stem, x in section.tables.items()}
        notes += [f"{name}: {section.caption}", *section.notes] if name else section.notes
    largest = max(sections.values(), key=lambda section: len(section.figures))
    return Section(largest.title, largest.caption if "" in sections else "", figures, tables, notes)


def build_section(traced: PromptTrace, number: int) -> Section:
    """Return figure group `number`, or a section that says why it does not apply to this model."""
    from analyze.inside.plots import attention, heads, mlp, residual  # matplotlib is slow to import

    build, get_skip_reason = {
        1: (residual.build_dimension_section, None),
        2: (residual.build_norm_section, None),
        3: (attention.build_pattern_section, None),
        4: (attention.build_intervention_section, traced.check_attention_norm),
        5: (attention.build_key_query_section, traced.check_linear_keys),
        6: (heads.build_alignment_section, traced.check_linear_keys),
        7: (attention.build_head_detail_section, traced.check_linear_keys),
        8: (heads.build_kv_norms_section, None),
        9: (mlp.build_growth_section, traced.check_additive_residual),
        10: (mlp.build_forward_pass_section, None),
        11: (mlp.build_output_weights_section, None),
        12: (residual.build_similarity_section, None),
    }[number]
    if get_skip_reason and (reason := get_skip_reason()):
        print(f"skipping figure {number}: {reason}")
        return Section(f"{number}. Skipped", f"This figure does not apply, because {reason}.")
    section = build(traced)
    return replace(section, title=f"{number}. {section.title}")


def trace_prompt(subject: Subject, options: Options) -> PromptTrace:
    prompt, long_prompt = DEFAULT_PROMPT, LONG_PROMPT
    if subject.is_toy:
        document = (generate_toy_documents(1, seed=3)[1:] % subject.bos).tolist()
        prompt, long_prompt = subject.decode(document[:13]), subject.decode(document[:50])
    max_length = (
        MAX_PROMPT_TOKENS if subject.has_rope else min(MAX_PROMPT_TOKENS, subject.block_size)
    )
    tokens = (
        subject.tokens(options.prompt) if options.prompt else subject.tokens(prompt)[:, :max_length]
    )
    if not 3 <= tokens.size(1) <= max_length:
        raise UserError(
            f"--prompt has {tokens.size(1)} tokens including BOS; it must have 3 to {max_length}"
        )
    sequences, description = [tokens], "the prompt"
    if options.dataset:
        length = subject.choose_sequence_length(options.block_size, 256)
        evaluation_set = load_evaluation_set(open_corpus(options.dataset), options.rows, length)
        sequences = [x[:, :-1] for x in subject.encode_sequences(evaluation_set)]
        description = f"{len(sequences)} sequences of {options.dataset}"
    block_count = len(subject.blocks)
    block = block_count * 3 // 5 if options.block is None else options.block
    all_blocks = [str(i) for i in range(block_count)]
    selected = all_blocks if options.blocks == "all" else options.blocks.replace(",", " ").split()
    if not set(selected) <= set(all_blocks):
        raise UserError(
            f"--blocks={options.blocks} must be all, or list blocks from 0 to {block_count - 1}"
        )
    selection = block, options.head, options.dim, tuple(set(map(int, selected)))
    long_tokens = subject.tokens(long_prompt)[:, :max_length]
    traced = PromptTrace(subject, tokens, long_tokens, sequences, description, *selection)
    for flag, index, count in (
        ("block", block, block_count),
        ("head", options.head, traced.blocks[0].q.size(1)),
        ("dim", options.dim or 0, traced.blocks[0].resid_out.size(-1)),
    ):
        if index >= count:
            raise UserError(f"--{flag}={index} must be from 0 to {count - 1} for this model")
    return traced


if __name__ == "__main__":
    run_command(main)
