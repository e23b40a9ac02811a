"""Read the documents of a JSON or JSON Lines file."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from common.errors import UserError

from data.prepare.input_file import (
    Document,
    InputFile,
    check_record_length,
    extract_text,
    extract_texts,
    find_column,
    match_columns,
)


def read_json_lines(file: InputFile, column: str) -> Iterator[Document]:
    for line_number, line in enumerate(file.iter_text(by_line=True), 1):
        if line.isspace() or not line:
            continue
        value = parse_json(line, file.name, line_number)
        if isinstance(value, list):
            yield from extract_texts(value, column, f"{file.name}, line {line_number}")
        else:
            yield extract_text(value, column, f"{file.name}, line {line_number}")


def read_json(file: InputFile, column: str) -> Iterator[Document]:
    """Read a .json file, which contains either one value, in any formatting, or JSON Lines."""
    first_lines = list(itertools.islice(filter(str.strip, file.iter_text(by_line=True)), 2))
    if not first_lines or (len(first_lines) == 2 and is_json(first_lines[0])):
        return read_json_lines(file, column)
    parts, length = [], 0
    for part in file.iter_text(by_line=False):
        parts.append(part)
        check_record_length(length := length + len(part), file.name)
    value = parse_json("".join(parts), file.name, 1)
    return extract_texts(find_records(value, column, file.name), column, file.name)


def find_records(value: Any, column: str, file_name: str) -> Iterable[Any]:
    """Return the records in a .json file's `value`, for any pandas `orient` with column names."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    if match_columns(value, column):  # a column-oriented table, or a single record
        texts = value[find_column(value, column, file_name)]
        if isinstance(texts, dict):
            return texts.values()
        return texts if isinstance(texts, list) else [value]
    if isinstance(rows := value.get("data"), list):
        names = value.get("columns")
        if isinstance(names, list) and all(isinstance(row, list) for row in rows):
            return (dict(zip(map(str, names), row, strict=False)) for row in rows)
        return rows

    def has_text(item: Any) -> bool:
        return isinstance(item, dict) and bool(match_columns(item, column))

    lists = [item for item in value.values() if isinstance(item, list) and any(map(has_text, item))]
    if len(lists) == 1:
        return lists[0]
    return value.values() if all(map(has_text, value.values())) else [value]


def parse_json(text: str, file_name: str, first_line_number: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        location = f"{file_name}, line {first_line_number + error.lineno - 1}, column {error.colno}"
        excerpt = text[error.pos : error.pos + 20].partition("\n")[0]
        context = repr(excerpt) if excerpt else "the end of the line"
        raise UserError(f"{location}: invalid JSON at {context}: {error.msg}") from None


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except json.JSONDecodeError:
        return False
    return True
