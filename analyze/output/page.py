"""Render result sections to the terminal, or to an HTML page plus figure and table files."""

import base64
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
from tqdm import tqdm

from analyze.output.tables import Table, format_latex_table, format_text_table, format_value

TEMPLATE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{{ title }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em;
       color: #222; background: #fff; overflow-wrap: break-word }
h2 { margin-top: 2em; border-bottom: 1px solid #ddd }
img { max-width: 100%; display: block; margin: 1em auto }
.table { overflow-x: auto; margin: 1em 0 }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .3em .6em; border-bottom: 1px solid #ddd; text-align: right }
td { white-space: nowrap }
th:first-child, td:first-child { text-align: left }
nav { columns: 20em } nav a { display: block }
</style>
<h1>{{ title }}</h1>
<p>{{ intro }}</p>
<nav>{% for section in sections -%}
<a href="#s{{ loop.index }}">{{ section.title }}</a>{% endfor %}</nav>
{% for section in sections %}
<h2 id="s{{ loop.index }}">{{ section.title }}</h2>
<p>{{ section.caption }}</p>
{% for name, table in section.tables.items() %}<div class="table"><table title="{{ name }}">
<tr>{% for cell in table[0] %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in table[1:] -%}
<tr>{% for cell in row %}<td>{{ format_value(cell) }}</td>{% endfor %}</tr>
{% endfor %}</table></div>{% endfor %}
{% for note in section.notes %}<p>{{ note }}</p>{% endfor %}
{% for name in section.figures -%}
<img alt="{{ name }}" src="data:image/png;base64,{{ encode_png(name) }}">
{% endfor %}
{% endfor %}
</html>
"""


@dataclass(frozen=True)
class Section:
    title: str
    caption: str
    # Both are keyed by file stem. A figure is a `Figure` or a callable that returns one.
    figures: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def write_page(
    directory: Path, title: str, intro: str, sections: Iterable[Section], width_inches: float = 5.5
) -> None:
    """Write a self-contained index.html, each figure as PNG and PDF, and each table as LaTeX."""
    from analyze.output.style import save_figure  # matplotlib is slow to import

    previous_files, written_sections = list_page_files(directory), []
    with tqdm(desc="drawing", unit=" figures", leave=False, disable=None) as progress_bar:
        for section in sections:
            for name, figure in section.figures.items():
                save_figure(figure() if callable(figure) else figure, directory / name)
                progress_bar.update()
            for name, table in section.tables.items():
                comment = " ".join([f"{section.title}. {section.caption}", *section.notes])
                latex = format_latex_table(table, width_inches, comment)
                (directory / f"{name}.tex").write_text(latex, "utf-8", "replace")
            written_sections.append(section)
    page = jinja2.Template(TEMPLATE, autoescape=True).render(
        title=title,
        intro=intro,
        sections=written_sections,
        format_value=format_value,
        encode_png=lambda name: base64.b64encode((directory / f"{name}.png").read_bytes()).decode(),
    )
    (directory / "index.html").write_text(page, "utf-8", "replace")
    for stale_file in previous_files - list_page_files(directory):
        stale_file.unlink(missing_ok=True)


def list_page_files(directory: Path) -> set[Path]:
    """Return only the figure and table files that the index.html in `directory` references."""
    path = directory / "index.html"
    page = path.read_text("utf-8", "replace") if path.exists() else ""
    figure_stems = re.findall(r'<img alt="([\w.=+-]+)" src="data:', page)
    table_stems = re.findall(r'<table title="([\w.=+-]+)">', page)
    figure_files = [f"{stem}.{extension}" for stem in figure_stems for extension in ("png", "pdf")]
    return {directory / name for name in figure_files + [f"{stem}.tex" for stem in table_stems]}


def print_sections(sections: Iterable[Section]) -> None:
    terminal_width = shutil.get_terminal_size((120, 24)).columns
    for section in sections:
        tables = [format_text_table(table, terminal_width) for table in section.tables.values()]
        print(f"\n{section.title}", *tables, *section.notes, sep="\n")
