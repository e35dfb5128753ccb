"""A benchmark's tables for the terminal, and as Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from mmfsod.evaluation.spreadsheet import escape_formula
from mmfsod.evaluation.summary import PROTOCOL_MARK, Column, Estimate, Row, Summary, summarize_results
from mmfsod.files import write_text

__all__ = ["format_estimate", "format_row_title", "render_text", "summarize_results", "write_tables"]

TABLE_FILES = ("results.md", "results.csv", "results.tex")
MARKDOWN_SPECIALS = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # a_b needs no escape.
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, the preceding \\ would parse these as its options.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"±": r"$\pm$", PROTOCOL_MARK: r"$\dagger$"}
)


def format_estimate(value: Estimate | None, row: Row) -> str:
    """Format an estimate of `row`, such as "61.2 ±1.3", "+0.4 ±0.2 (n=2)", or "-" for None."""
    if value is None:
        return "-"
    text = f"{value.mean:+.1f}" if row.row_type == "difference" else f"{value.mean:.1f}"
    if value.margin is not None:
        text += f" ±{value.margin:.1f}"
    return text if value.seeds == row.seeds else f"{text} (n={value.seeds})"


def format_row_title(row: Row) -> str:
    """Return the name of `row`, marked if it is published or has a different protocol."""
    title = f"{row.name} (published)" if row.row_type == "published" else row.name
    return f"{title} {PROTOCOL_MARK}" if row.protocol_differs else title


def render_text(results: Mapping[str, Any]) -> str:
    """Format results.json for the terminal, with one block per split to limit the width."""
    summary = summarize_results(results)
    splits = [list(columns) for _, columns in groupby(summary.columns, key=lambda column: column[0])]
    blocks = []
    for measure, rows in summary.tables.items():
        for columns in splits:
            title = measure if columns[0][0] is None else f"{measure}, split {columns[0][0]}"
            header = [title, *(f"{shots}-shot" for _, shots in columns), _format_mean_title(summary)]
            grid = [header, *(_format_row(row, columns) for row in rows)]
            blocks.append(_align_columns(grid if columns is splits[-1] else [line[:-1] for line in grid]))
    blocks.append("\n".join(map(_to_single_line, summary.protocol + summary.notes)))
    return "\n\n".join(blocks)


def write_tables(results: Mapping[str, Any], directory: Path) -> None:
    """Write the tables of results.json into `directory` as `TABLE_FILES`."""
    summary = summarize_results(results)
    for name, render in zip(TABLE_FILES, (_render_markdown, _render_csv, _render_latex), strict=True):
        write_text(directory / name, render(summary))


def _render_markdown(summary: Summary) -> str:
    def escape(text: str) -> str:
        return MARKDOWN_SPECIALS.sub(r"\\\g<0>", _to_single_line(text))

    lines = []
    for measure, rows in summary.tables.items():
        titles = [f"{k}-shot" if s is None else f"split {s}, {k}-shot" for s, k in summary.columns]
        grid = [[measure, *titles, _format_mean_title(summary)], ["---", *["--:"] * (len(titles) + 1)]]
        grid += [_format_row(row, summary.columns) for row in rows]
        lines += [*(f"| {' | '.join(map(escape, line))} |" for line in grid), ""]
    lines += [f"- {escape(line)}" for line in summary.protocol + summary.notes]
    return "\n".join(lines) + "\n"


def _render_csv(summary: Summary) -> str:
    """Format one unrounded estimate per line. Each line has its protocol, so that sorting keeps them
    together.
    """

    def format_text(text: str) -> str:
        return escape_formula(_to_single_line(text).strip())

    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["measure", "recipe", "kind", "split", "shots", "mean", "ci95", "seeds", "protocol"])
    measured_protocol = " / ".join(summary.protocol)
    published_protocol = " ".join(n for n in summary.notes if n.startswith(("Published", PROTOCOL_MARK)))
    for measure, rows in summary.tables.items():
        for row in rows:
            name = format_text(format_row_title(row))
            protocol = format_text(published_protocol if row.row_type == "published" else measured_protocol)
            for column in (*summary.columns, None):
                if value := row.estimates.get(column) if column else row.mean:
                    writer.writerow(
                        [measure, name, row.row_type, *(column or ("all", "all")), *value, protocol]
                    )
    return output.getvalue()


def _render_latex(summary: Summary) -> str:
    def format_line(texts: Sequence[str]) -> str:
        return " & ".join(_to_single_line(text).translate(LATEX_ESCAPES) for text in texts) + r" \\"

    caption = " ".join([f"{'; '.join(summary.protocol)}.", *summary.notes])
    caption = _to_single_line(caption).translate(LATEX_ESCAPES)
    splits = [(split, len(list(group))) for split, group in groupby(c[0] for c in summary.columns) if split]
    shot_titles = [f"{shots}-shot" for _, shots in summary.columns]
    lines = [r"% Needs \usepackage{booktabs,adjustbox}"]
    for measure, rows in summary.tables.items():
        lines += [r"\begin{table*}", r"\centering", r"\begin{adjustbox}{max width=\linewidth}"]
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(summary.columns) + 1)}}}", r"\toprule"]
        if splits:
            spans = " & ".join(rf"\multicolumn{{{count}}}{{c}}{{Split {split}}}" for split, count in splits)
            lines.append(rf" & {spans} & \\")
        lines.append(format_line([measure, *shot_titles, _format_mean_title(summary)]))
        for _, group in groupby(rows, key=lambda row: row.row_type):
            lines += [r"\midrule", *(format_line(_format_row(row, summary.columns)) for row in group)]
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{adjustbox}"]
        lines += [rf"\caption{{{measure}. {caption}}}", r"\end{table*}", ""]
    return "\n".join(lines)


def _format_row(row: Row, columns: Sequence[Column]) -> list[str]:
    values = [*map(row.estimates.get, columns), row.mean]
    return [format_row_title(row), *(format_estimate(value, row) for value in values)]


def _format_mean_title(summary: Summary) -> str:
    return f"mean of {len(summary.columns)}"


def _align_columns(grid: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return "\n".join(
        "  ".join([_to_single_line(title).ljust(widths[0]), *map(str.rjust, values, widths[1:], strict=True)])
        for title, *values in grid
    )


def _to_single_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
