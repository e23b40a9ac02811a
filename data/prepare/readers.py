"""Dispatch each input file to the reader for its format."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from common.errors import UserError

from data.prepare.input_file import Document, InputFile, Source, get_file_fingerprint
from data.prepare.read_archive import extract_members
from data.prepare.read_arrow import read_arrow
from data.prepare.read_csv import read_csv
from data.prepare.read_json import read_json, read_json_lines
from data.prepare.read_text import read_plain_text
from data.prepare.split_detection import SplitDetector, is_metadata_file

Format = Literal["txt", "jsonl", "json", "csv", "tsv", "parquet"]


@dataclass(frozen=True)
class ReadOptions:
    """The options of data.prepare that control how files are read."""

    column: str = "text"  # the column or JSON key that contains the text
    separator: str = ""  # split .txt files into documents at this string; \n is a line break
    encoding: str = "UTF-8"  # the encoding of text files, such as Excel's cp1252 or utf-16
    quoted: bool | None = None  # whether quotes enclose CSV and TSV fields (default: detected)
    format: Format | None = None  # the format of .txt and unrecognized files: txt, jsonl, csv, ...
    all_files: bool = False  # also train on READMEs, and on files named as a val or test split


def make_file_sources(paths: list[Path], options: ReadOptions) -> list[Source]:
    return [
        Source(
            path.name, get_file_fingerprint(path), functools.partial(read_documents, path, options)
        )
        for path in paths
    ]


def read_documents(path: Path, options: ReadOptions) -> Iterator[Document]:
    return read_file(InputFile(path, str(path), options.encoding), options)


def read_file(file: InputFile, options: ReadOptions) -> Iterator[Document]:
    file_format = file.detect_format()
    if options.format and file_format in ("", "txt", "md"):  # Excel saves a TSV as .txt
        file_format = options.format
    if not file_format and re.match(rb'\W*\{\s*"', file.read_head()):
        raise UserError(f"{file.name} may be JSON; pass --format=json, or --format=txt")
    if file_format in ("tar", "zip"):
        return read_archive(file, file_format, options)
    if file_format in ("parquet", "arrow", "feather"):
        return read_arrow(file, file_format, options.column)
    if file_format in ("csv", "tsv"):
        return read_csv(file, file_format, options.column, options.quoted)
    if file_format in ("jsonl", "ndjson"):
        return read_json_lines(file, options.column)
    if file_format == "json":
        return read_json(file, options.column)
    return read_plain_text(file, options.separator)


def should_read_file(file: InputFile, options: ReadOptions) -> bool:
    """Return whether to read a `file` found in a directory, glob or archive. If not, print why."""
    if is_metadata_file(file.name) and not options.all_files:
        print(f"skipping {file.name}: metadata file (--all_files includes it)")
        return False
    if not options.format and not file.detect_format():
        print(f"skipping {file.name}: unrecognized file format (--format includes it)")
        return False
    return True


def read_archive(archive: InputFile, file_format: str, options: ReadOptions) -> Iterator[Document]:
    detector = SplitDetector()
    for file in extract_members(archive, file_format):
        if not should_read_file(file, options):
            continue
        if detector.register_path(file.name) and not options.all_files:
            raise UserError(
                f"{archive.name} contains a training split and a validation or test split; extract "
                "it and pass the directory, or pass --all_files to train on every split"
            )
        yield from read_file(file, options)
