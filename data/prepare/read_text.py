"""Stream the documents of a plain text file in parts, so that a document can have any size."""

import itertools
import re
from collections.abc import Iterable, Iterator

from data.prepare.input_file import Document, InputFile, check_record_length
from data.tokenizer import END_OF_TEXT

# <|endoftext|> at the start or end of a line. In the middle of a line it is text about GPT-2.
DEFAULT_SEPARATOR = re.compile(
    rf"{re.escape(END_OF_TEXT)}($|(?<=\n{re.escape(END_OF_TEXT)}))", re.MULTILINE
)


def read_plain_text(file: InputFile, separator: str) -> Iterator[Document]:
    pattern = re.compile(re.escape(separator)) if separator else DEFAULT_SEPARATOR
    parts = split_documents(file.iter_text(by_line=False), pattern, len(separator or END_OF_TEXT))
    for _, document in itertools.groupby(parts, key=lambda part: part[0]):
        yield strip_blank_lines((text for _, text in document), file.name)


def split_documents(
    parts: Iterable[str], separator: re.Pattern[str], separator_length: int
) -> Iterator[tuple[int, str]]:
    """Yield (document index, text) for the text in `parts` between matches of `separator`."""
    # buffer[0] is already consumed. It is kept so that the lookbehind can detect a line start.
    document_index, buffer = 0, "\n"
    for part in itertools.chain(parts, [None]):
        buffer, start = buffer + (part or ""), 1
        # A separator that starts at or after safe_end may continue in the next part.
        safe_end = len(buffer) if part is None else len(buffer) - separator_length
        for match in separator.finditer(buffer, start):
            if match.start() < safe_end:
                yield document_index, buffer[start : match.start()]
                document_index, start = document_index + 1, match.end()
        end = max(start, safe_end)
        yield document_index, buffer[start:end]
        buffer = buffer[end - 1 :]


def strip_blank_lines(parts: Iterable[str], file_name: str) -> Iterator[str]:
    """Yield a document's `parts` without its leading and trailing blank lines and line breaks."""
    whitespace, has_started = "", False  # whitespace is buffered until more text follows it
    for part in parts:
        stripped = part.rstrip()
        if not stripped:
            whitespace += part
            check_record_length(len(whitespace), f"{file_name}, in whitespace")
            continue
        text, whitespace = whitespace + stripped, part[len(stripped) :]
        if not has_started:
            text_start = len(text) - len(text.lstrip())
            text, has_started = text[text.rfind("\n", 0, text_start) + 1 :], True
        yield text
    if has_started:
        yield whitespace.partition("\n")[0]
