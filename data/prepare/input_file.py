"""Code shared by the readers: format detection, decompression, decoding and text extraction."""

import bz2
import gzip
import io
import lzma
import math
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.errors import UserError

# A document is a string, None if it has no text, or consecutive parts of a text that may not fit in
# memory. The parts must be consumed before the next document is requested.
Document = str | None | Iterator[str]
MAX_RECORD_LENGTH = 2**28  # characters in a line, a field or a whole .json file
READ_SIZE = 2**20  # characters or bytes per read
NUL_CHECK_BYTES = 128  # the length of the file prefix that must not decode to any NUL


def open_zstd(path: Path) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))


DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {  # by magic number, whatever the suffix
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd|[P-_]\*M\x18": open_zstd,
}
FILE_FORMATS = "txt md jsonl ndjson json csv tsv parquet arrow feather tar zip".split()
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Source:
    """A local file, or one file of a Hugging Face dataset."""

    name: str
    fingerprint: str  # changes when the content does
    read: Callable[[], Iterator[Document]]


def get_file_fingerprint(path: Path) -> str:
    return f"{path.stat().st_size} {path.stat().st_mtime_ns}"


@dataclass(frozen=True)
class InputFile:
    path: Path  # for an archive member, its temporary copy
    name: str  # shown in messages; for an archive member, ARCHIVE/MEMBER
    encoding: str = "UTF-8"

    def detect_format(self) -> str:
        """Return one of FILE_FORMATS, or "". Only tar needs no suffix: OpenWebText's have none."""
        name = Path(self.name.lower())
        if name.suffix[1:] not in FILE_FORMATS and self.find_decompressor():
            name = name.with_suffix("")
        if name.suffix[1:] in FILE_FORMATS:
            return name.suffix[1:]
        return "tar" if self.read_head()[257:262] == b"ustar" else ""

    def find_decompressor(self) -> Callable[[Path], Any] | None:
        with self.path.open("rb") as file:
            head = file.read(16)
        matches = (opener for magic, opener in DECOMPRESSORS.items() if re.match(magic, head))
        return next(matches, None)

    def read_head(self) -> bytes:
        with self.open() as stream:
            return stream.read(512)

    @contextmanager
    def open(self) -> Iterator[Any]:
        try:
            opener = self.find_decompressor() or (lambda path: path.open("rb"))
            with opener(self.path) as stream:
                yield stream
        except READ_ERRORS as error:
            raise UserError(f"cannot read {self.name}: {error}") from None

    def iter_text(self, by_line: bool) -> Iterator[str]:
        """Yield lines or READ_SIZE parts, without a byte-order mark and with universal newlines."""
        with self.open() as stream:
            text, line_number = io.TextIOWrapper(stream, self.encoding), 1
            read = text.readline if by_line else text.read
            try:
                # UTF-16 without a byte-order mark is often valid UTF-8, so it needs its own check.
                head = stream.peek(NUL_CHECK_BYTES)[:NUL_CHECK_BYTES]
                if "\0" in head.decode(self.encoding, "ignore"):
                    raise UnicodeError(f"NUL in the first {NUL_CHECK_BYTES} bytes")
                while part := read(MAX_RECORD_LENGTH + 1 if by_line else READ_SIZE):
                    check_record_length(len(part), f"{self.name}, line {line_number}")
                    yield part.removeprefix("\ufeff") if line_number == 1 else part
                    line_number += 1 if by_line else part.count("\n")
            except UnicodeError as error:
                location, reason = self.name, str(error)
                if isinstance(error, UnicodeDecodeError):
                    line_number += error.object.count(b"\n", 0, error.start)
                    # A failed read() discards text that it has decoded, with its line breaks.
                    location += f", line {line_number}{'' if by_line else ' or later'}"
                    reason = error.reason
                raise UserError(
                    f"{location}: not {self.encoding} text ({reason}); save it as UTF-8, or pass "
                    "data.prepare its --encoding, such as cp1252, utf-16 or utf-16-le"
                ) from None


def check_record_length(length: int, location: str) -> None:
    if length > MAX_RECORD_LENGTH:
        raise UserError(
            f"{location}: a record is over the limit of {MAX_RECORD_LENGTH:,} characters; use JSON "
            "Lines for many documents, or a separate .txt file for a very large one"
        )


def extract_text(record: Any, column: str, location: str) -> str | None:
    """Return the text of `record`, a dict with `column` or a bare value, or None if it is null."""
    if isinstance(record, dict):
        record = record[column if column in record else find_column(record, column, location)]
    if record is None or isinstance(record, str):
        return record
    if isinstance(record, float) and math.isnan(record):  # pandas' missing value
        return None
    raise UserError(f"{location}: '{column}' must be text, but has type {type(record).__name__}")


def match_columns(names: Iterable[str], column: str) -> list[str]:
    """Return the `names` equal to `column`, or if none is, those equal up to case and padding."""
    names = list(names)
    exact_matches = [name for name in names if name == column]
    return exact_matches or [name for name in names if name.strip().lower() == column.lower()]


def find_column(names: Iterable[str], column: str, location: str) -> str:
    names = list(names)
    matches = match_columns(names, column)
    if len(matches) != 1:
        raise UserError(
            f"{location}: {'more than one' if matches else 'no'} column '{column}' among "
            f"{[name[:40] for name in names[:20]]}; select the text column with --column"
        )
    return matches[0]


def extract_texts(records: Iterable[Any], column: str, location: str) -> Iterator[Document]:
    for i, record in enumerate(records, 1):
        yield extract_text(record, column, f"{location}, item {i}")
