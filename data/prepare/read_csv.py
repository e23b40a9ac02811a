"""Read the documents of a CSV or TSV file."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from common.errors import UserError

from data.prepare.input_file import (
    MAX_RECORD_LENGTH,
    Document,
    InputFile,
    find_column,
    match_columns,
)

HEADER_SEARCH_LINES = 50
NO_DELIMITER = "\uffff"  # a Unicode noncharacter, so a single-column table is never split


@dataclass(frozen=True)
class Header:
    line_number: int
    line: str
    delimiter: str

    def make_reader(self, lines: Iterator[str], quoted: bool, strict: bool = True) -> Any:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=f"{self.delimiter} " in self.line,  # as in "id, text"
            strict=strict,
        )

    def parse_names(self) -> list[str]:
        return next(self.make_reader(iter([self.line]), quoted=True, strict=False))


def read_csv(
    file: InputFile, file_format: str, column: str, quoted: bool | None
) -> Iterator[Document]:
    csv.field_size_limit(MAX_RECORD_LENGTH)
    header = find_header(file, "\t,;" if file_format == "tsv" else ",;\t", column)
    if header is None:
        return
    names = header.parse_names()
    column_index = names.index(
        find_column(names, column, f"{file.name}, line {header.line_number}")
    )
    if quoted is None:
        quoted = detect_quoting(file, file_format, header, column_index)
    try:
        yield from read_column(file, header, column_index, quoted)
    except csv.Error as error:
        raise UserError(
            f"{file.name}, {error}; a field that contains a quote or a delimiter must be quoted, "
            "and its quotes doubled. If this file's quotes are literal text, pass --quoted=false"
        ) from None


def find_header(file: InputFile, delimiters: str, column: str) -> Header | None:
    """Return the first line that names `column`, after any title, or else the widest line.

    A line's width is its number of non-empty fields.
    """
    candidates: list[tuple[int, Header]] = []  # (width, line)
    max_width = 0  # since the last blank line
    lines = itertools.islice(file.iter_text(by_line=True), HEADER_SEARCH_LINES)
    for line_number, line in enumerate(lines, 1):
        if line_number == 1 and line.startswith("```"):  # the closing fence would parse as a row
            raise UserError(f"{file.name} is inside a Markdown code fence; remove the ``` lines")
        if line_number == 1 and (directive := re.match(r"sep=(.)", line)):  # an Excel convention
            delimiters = directive[1]
            continue
        delimiter = max(delimiters, key=line.count)
        header = Header(line_number, line, delimiter if delimiter in line else NO_DELIMITER)
        width = sum(bool(name.strip()) for name in header.parse_names())
        # After an equally wide line, this is a data row with a value that happens to be `column`.
        if match_columns(header.parse_names(), column) and max_width < max(2, width):
            return header
        if not width:
            max_width = 0
        elif not line.startswith("#"):
            max_width = max(max_width, width)
            candidates.append((width, header))
    if not candidates:
        return None
    return max(candidates, key=lambda candidate: candidate[0])[1]


def read_column(
    file: InputFile, header: Header, column_index: int, quoted: bool
) -> Iterator[str | None]:
    lines = itertools.islice(file.iter_text(by_line=True), header.line_number, None)
    reader = header.make_reader(lines, quoted)
    column_count = len(header.parse_names())
    try:
        for row in reader:
            if not any(field.strip() for field in row):
                yield None
            elif len(row) == column_count:
                yield row[column_index]
            else:
                raise csv.Error(f"{len(row)} fields, but the header has {column_count}")
    except csv.Error as error:
        reason = str(error).replace(f"'{NO_DELIMITER}'", "end of line")
        line_number = header.line_number + reader.line_num
        raise csv.Error(f"line {line_number}: invalid CSV: {reason}") from None


def detect_quoting(file: InputFile, file_format: str, header: Header, column_index: int) -> bool:
    """Return whether quotes enclose fields. In many TSV and single-column files they are text."""
    is_single_column = header.delimiter == NO_DELIMITER
    if header.delimiter != "\t" and not is_single_column:
        return True
    if '"' in header.line or any('""' in line for line in file.iter_text(by_line=True)):
        return True  # only a writer that quotes fields produces these

    def measure_column(quoted: bool) -> tuple[int, int] | None:
        """Return the row and character counts with `quoted`, or None if parsing fails."""
        row_count = character_count = 0
        try:
            for text in read_column(file, header, column_index, quoted):
                row_count, character_count = row_count + 1, character_count + len(text or "")
        except csv.Error:
            return None
        return row_count, character_count

    quoted_size, unquoted_size = measure_column(quoted=True), measure_column(quoted=False)
    if unquoted_size is None or unquoted_size == quoted_size:
        return True
    if quoted_size is None:
        return False
    if is_single_column and file_format == "csv":
        return True
    if not is_single_column and unquoted_size[0] > quoted_size[0]:
        return False  # every line is a complete row, and quoting would merge some of them
    raise UserError(
        f"{file.name} has quotes around some fields, which may or may not be part of the text; "
        "pass --quoted=true to remove them, or --quoted=false to keep them"
    )
