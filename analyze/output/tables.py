"""Format tables as Markdown for the terminal, as LaTeX, or as CSV."""

import csv
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from analyze.output.statistics import Estimate, choose_decimals

Table = Sequence[Sequence[Any]]  # the first row is the header
LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # otherwise LaTeX parses it as an optional argument of the preceding \\
    "*": "{*}",
    "±": r"$\pm$",
}
LATEX_CHARS_PER_INCH = 16.5  # at font size \small
LATEX_HEADER_WIDTH = 10  # characters per line of a column header


def format_value(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Estimate):
        return format_estimate(value)
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 999.95 else f"{value:#.4g}"
    return " ".join(str(value).split())


def format_estimate(estimate: Estimate) -> str:
    mean, margin, decimals = estimate.mean, estimate.margin, estimate.decimals
    if mean is None or not math.isfinite(mean):
        return ""
    if estimate.is_log:
        center, low, high = (x and format_magnitude(x) for x in estimate.interval)
        text = f"{center}{'x' if estimate.signed else ''}" + (f" ({low} to {high})" if low else "")
    else:
        if decimals is None and margin:
            decimals = choose_decimals(margin)
        text = format_value(mean + 0.0) if decimals is None else f"{mean:z,.{decimals}f}"
        if estimate.signed and not text.startswith("-") and text.strip("0."):
            text = f"+{text}"
        if margin is not None and decimals is not None:
            text += f" ± {margin:,.{decimals}f}"
    text += " *" if estimate.is_clear else ""
    return f"{text} (n={estimate.n})" if estimate.show_n else text


def format_magnitude(value: float) -> str:
    """Use two significant digits, or three from 1 to 2, where a ratio's small effects are."""
    if not 1e-4 <= value < 1e6:
        return f"{value:.1e}"
    decimals = 2 if 1 <= value < 2 else max(0, 1 - math.floor(math.log10(value)))
    return f"{value:,.{decimals}f}"


def wrap_text(text: str, width: int) -> list[str]:
    """Wrap `text` to `width` characters, breaking at spaces and after underscores."""
    lines = textwrap.wrap(text.replace("_", "_ "), width, break_long_words=False)
    return [line.replace("_ ", "_") for line in lines] or [""]


def split_table(
    table: Table, max_width: float, header_wrap: int = 1000, body_wrap: int = 1000
) -> list[Table]:
    """Split `table` by columns to fit `max_width` characters. Each part repeats the first column.

    Assume that text wraps at `header_wrap` characters in the header and `body_wrap` in the body.
    """

    def measure_cell(cell: Any, wrap_width: int) -> int:
        text = format_value(cell)
        return max(map(len, wrap_text(text, wrap_width))) if isinstance(cell, str) else len(text)

    first_width, *widths = (
        3 + max([measure_cell(header, header_wrap), *(measure_cell(x, body_wrap) for x in cells)])
        for header, *cells in zip(*table, strict=True)
    )
    parts: list[list[int]] = [[]]  # column indices, not counting the first column
    for i, width in enumerate(widths):
        if (
            parts[-1]
            and first_width + sum(widths[index] for index in parts[-1]) + width > max_width
        ):
            parts.append([])
        parts[-1].append(i)
    return [[[row[0], *(row[1 + i] for i in part)] for row in table] for part in parts]


def format_text_table(table: Table, max_width: float = math.inf) -> str:
    """Return `table` as Markdown, padded so that its columns also align in a terminal."""
    texts = []
    for part in split_table(table, max_width):
        rows = [[format_value(cell).replace("|", r"\|") for cell in row] for row in part]
        widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        texts.append("\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows))
    return "\n\n".join(texts)


def format_latex_table(table: Table, width_inches: float, comment: str) -> str:
    """Return booktabs LaTeX for \\input. Transpose or split a table wider than `width_inches`."""

    def escape_cell(cell: Any) -> str:
        text = format_value(cell).translate(str.maketrans(LATEX_ESCAPES))
        return text if isinstance(cell, str) else re.sub("^-", "$-$", text)

    def wrap_cell(cell: Any, alignment: str, width: int) -> str:
        lines = list(map(escape_cell, wrap_text(format_value(cell), width)))
        if len(lines) < 2 or not isinstance(cell, str):
            return escape_cell(cell)
        begin = rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}"
        return begin + r" \\ ".join(lines) + r"\end{tabular}"

    transposed, max_width = list(zip(*table, strict=True)), LATEX_CHARS_PER_INCH * width_inches
    layouts = [split_table(x, max_width, LATEX_HEADER_WIDTH) for x in (table, transposed)]
    parts, body_wrap = min(layouts, key=len), 1000
    if len(parts) > 1:  # also wrap the body cells, to keep the arms in adjacent columns
        body_wrap = LATEX_HEADER_WIDTH + 2
        parts = split_table(transposed, max_width, LATEX_HEADER_WIDTH, body_wrap)
    tabulars = []
    for header, *rows in parts:
        cells = [[wrap_cell(x, "r", LATEX_HEADER_WIDTH) for x in header]]
        for row in rows:
            cells.append([wrap_cell(x, "r" if i else "l", body_wrap) for i, x in enumerate(row)])
        head, *body = (" & ".join(row) + r" \\" for row in cells)
        begin = rf"\begin{{tabular}}{{@{{}}l{'r' * (len(header) - 1)}@{{}}}}"
        lines = [begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
        tabulars.append("\n".join(lines))
    return f"% {format_value(comment)}\n{{\\small\n" + "\n\\par\\medskip\n".join(tabulars) + "}\n"


def escape_formula(cell: Any) -> Any:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def write_csv(path: Path, table: Iterable[Sequence[Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        csv.writer(file).writerows([escape_formula(cell) for cell in row] for row in table)
