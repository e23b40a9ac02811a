"""Tokenize text into shards and a manifest. An interrupted job can be resumed."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from common.cli import Fraction, Positive, parse_options
from common.errors import UserError, disable_interrupt_traceback, run_command
from common.hardware import count_usable_cores
from common.lock import lock_directory

if __name__ == "__main__":
    disable_interrupt_traceback()  # before the slow imports

from pydantic import Field

from data.corpus import get_dataset_directory
from data.prepare.find_files import find_files, list_saved_split_files, partition_by_split
from data.prepare.input_file import Source
from data.prepare.manifest import is_output_file, open_manifest, remove_stale_files, sum_shard_field
from data.prepare.read_hub import make_hub_sources
from data.prepare.readers import ReadOptions, make_file_sources
from data.prepare.writer import write_dataset
from data.tokenizer import GPT2, fetch_gpt2_file

ShardSize = Annotated[int, Field(gt=0, le=10**9)]
VocabSize = Annotated[int, Field(gt=256, le=GPT2.vocab_size)]
# The options that affect the shards, other than by selecting files: the manifest's `recipe`.
PREPROCESSING_OPTIONS = """val_fraction column separator encoding quoted format all_files max_tokens
shard_tokens vocab_size""".split()


@dataclass(frozen=True)
class Options(ReadOptions):
    """Tokenize text into shards for train.py. If it is interrupted, run it again to resume.

    usage: python -m data.prepare openwebtext
           python -m data.prepare NAME FILE... [--val=FILE]
           python -m data.prepare NAME --hf_dataset=REPOSITORY

    NAME is a name under data/, or a path. A FILE is .txt, .md, .jsonl, .json, .csv, .tsv, .parquet,
    .arrow or .feather, plain or compressed, or a directory, glob, tar or zip of these.
    """

    val: str = ""  # validation file, directory or quoted glob (default: held-out documents)
    val_fraction: Fraction | None = None  # fraction to hold out (default: 0.05%; 5% if small)
    hf_dataset: str = ""  # a Hugging Face dataset, or a local directory with the same layout
    hf_config: str = ""  # the configuration of --hf_dataset, if it has several
    hf_split: str = "train"  # the split of --hf_dataset
    vocab_size: VocabSize = GPT2.vocab_size  # truncate GPT-2's vocabulary, for a small model
    max_tokens: Positive | None = None  # stop once the train split has this many tokens
    shard_tokens: ShardSize = 100_000_000  # start a new shard after this many tokens
    workers: Positive | None = None  # tokenizer processes (default: one per core, up to 32)


def main(argv: list[str]) -> None:
    positional_args, options = parse_options(Options, argv)
    check_arguments(argv, positional_args, options)
    name, *patterns = positional_args
    directory = get_dataset_directory(name)
    val_sources, train_sources = find_sources(name, patterns, options)
    sources = val_sources + train_sources
    preprocessing = {option: getattr(options, option) for option in PREPROCESSING_OPTIONS}
    preprocessing["val_sources"] = len(val_sources)
    preprocessing["sources"] = [source.name for source in sources]
    fetch_gpt2_file("vocab.json")  # download it once, before every worker needs it
    with lock_directory(directory):
        fingerprints = [source.fingerprint for source in sources]
        manifest = open_manifest(directory, preprocessing, fingerprints)
        if not manifest["complete"]:
            worker_count = options.workers or min(32, count_usable_cores())
            manifest = write_dataset(directory, manifest, sources, worker_count)
        remove_stale_files(directory, manifest)
    for split in ("train", "val"):
        token_count = sum_shard_field(manifest, split, "tokens")
        document_count = sum_shard_field(manifest, split, "documents")
        print(f"{split}: {token_count:,} tokens, {document_count:,} documents")
    if manifest.get("copies"):
        print(f"skipped {manifest['copies']:,} duplicates, so no validation text is trained on")
    flag = f"--dataset={shlex.quote(name)}"
    print(f"skipped {manifest['skipped']:,} empty documents; train with {flag}")


def check_arguments(argv: list[str], positional_args: list[str], options: Options) -> None:
    if not positional_args or positional_args[0] in ("toy", "prepare"):
        raise UserError("give the dataset a name other than toy or prepare; see --help")
    if Path(name := positional_args[0]).is_file():
        raise UserError(f"{name} is a file; the dataset's name comes before its files")
    if sum(argument.partition("=")[0] == "--val" for argument in argv) > 1:
        raise UserError("pass --val once; for several files, give it a directory or a quoted glob")
    if options.val_fraction == 0:
        raise UserError("--val_fraction=0 must be greater than 0, since training needs a val split")
    if options.val_fraction and options.val:
        raise UserError(f"--val_fraction={options.val_fraction} has no effect with --val; omit one")
    after_val = argv[argv.index("--val") + 2 :] if "--val" in argv else []
    if after_val and not after_val[0].startswith("--"):  # as when the shell expands a glob
        raise UserError(
            f"{after_val[0]} could be for validation or for training; write --val=FILE, or for "
            "several files quote the glob: --val='val*.jsonl'"
        )
    try:
        "".encode(options.encoding)
    except LookupError:
        raise UserError(f"unknown --encoding '{options.encoding}'; try cp1252 or utf-16") from None


def find_sources(
    name: str, patterns: list[str], options: Options
) -> tuple[list[Source], list[Source]]:
    """Return the validation sources and the training sources of the dataset `name`."""
    options = replace(options, separator=options.separator.replace(r"\n", "\n"))
    hf_dataset = options.hf_dataset or (
        "Skylion007/openwebtext" if name == "openwebtext" and not patterns else ""
    )
    if bool(hf_dataset) == bool(patterns):
        raise UserError(f"pass either input files for '{name}' or --hf_dataset; see --help")
    val_paths = find_files([options.val] if options.val else [], options)
    if not hf_dataset:
        paths = find_files(patterns, options)
        val_paths, train_paths = select_files(
            paths, val_paths, get_dataset_directory(name), options
        )
    else:
        train_paths = list_saved_split_files(Path(hf_dataset).expanduser(), options.hf_split)
        if not train_paths:
            return make_file_sources(val_paths, options), make_hub_sources(
                hf_dataset, options.hf_config, options.hf_split, options.column
            )
    return make_file_sources(val_paths, options), make_file_sources(train_paths, options)


def select_files(
    paths: list[Path], val_paths: list[Path], output_directory: Path, options: Options
) -> tuple[list[Path], list[Path]]:
    """Return the validation paths and the training paths.

    A directory or glob can also match the --val files, a test split or this command's own output.
    """
    output_directory = output_directory.resolve()
    paths = [
        path for path in paths if path.parent != output_directory or not is_output_file(path.name)
    ]
    held_out = set(val_paths)
    paths = [path for path in paths if path not in held_out] or paths
    if options.all_files:
        return val_paths, paths
    detect_val = not val_paths and options.val_fraction is None
    detected_val_paths, train_paths = partition_by_split(paths, detect_val)
    return val_paths or detected_val_paths, train_paths


if __name__ == "__main__":
    run_command(main)
