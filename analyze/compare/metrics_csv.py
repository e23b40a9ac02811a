"""Write the metrics records of several runs to one CSV file."""

import csv
import io
from pathlib import Path
from typing import Any

from analyze.compare.runs import Run
from analyze.output.tables import escape_formula


def write_metrics_csv(path: Path, runs: list[Run]) -> None:
    """Write one CSV row to `path` for each metrics record of `runs`.

    Most cells are empty and the others are numbers, so each record schema (its tuple of keys) gets
    a format string. That is ten times as fast as passing every cell to the csv module.
    """
    schemas = {tuple(record): None for run in runs for record in run.records}
    keys = list(dict.fromkeys(key for schema in schemas for key in schema))
    templates = {}
    for schema in schemas:
        placeholders = {key: f"{{{i}}}" for i, key in enumerate(schema)}
        templates[schema] = ",".join(placeholders.get(key, "") for key in keys)
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        file.write(f"{format_csv_row(['run', 'arm', 'seed', *keys])}\r\n")
        for run in runs:
            metadata = format_csv_row([run.name, run.info.arm, run.config.seed])
            for record in run.records:
                cells = (
                    value if isinstance(value, int | float) else format_csv_row([value, ""])[:-1]
                    for value in record.values()
                )
                file.write(f"{metadata},{templates[tuple(record)].format(*cells)}\r\n")


def format_csv_row(cells: list[Any]) -> str:
    csv.writer(buffer := io.StringIO()).writerow(map(escape_formula, cells))
    return buffer.getvalue().removesuffix("\r\n")
