"""Rows as tables, for a page and for a pull request."""

import re
from typing import Any

import pandas as pd
from pandas.io.formats.style import Styler

from workbench.analysis.budget import latency_columns
from workbench.analysis.comparison import BASELINE, TOO_CLOSE, Contrast, contrast, plain_choices
from workbench.analysis.frame import as_runs
from workbench.analysis.wording import folder_labels, rounded
from workbench.device.schema.precision import FULL
from workbench.device.system.errors import InputError
from workbench.reporting.latex import TextTable
from workbench.runtimes import RUNTIMES
from workbench.system.markdown import markdown_text

RATIO = f"Ratio to {BASELINE}"
PLAIN_RATIO = f"{RATIO} in {FULL}"
INTERVALS = "Ranges are 95% intervals."
MARKS = {
    "★": "★ is the verdict's row.",
    "✕": "✕ misses a limit.",
    "≈": "≈ is too close to call.",
    "⚠": "⚠ has a warning.",
    "*\n": "* was not timed side by side.",
}
# A cell's second line, its interval, is set smaller.
CELL_STYLES: list[Any] = [
    {"selector": "td", "props": "white-space: pre-line; vertical-align: top; font-size: 0.8em; line-height: 1.35"},
    {"selector": "td::first-line", "props": "font-size: 1.25em"},
    {"selector": "td.col0, td.col0::first-line", "props": "font-size: 1em"},
    {"selector": "td, th", "props": "text-align: right"},
    {"selector": "td.col0, th.col0", "props": "text-align: left"},
    {"selector": "caption", "props": "caption-side: bottom; text-align: left; font-size: 0.85em; padding-top: 0.5em"},
]


def table(runs: pd.DataFrame, *, end_to_end: bool = False) -> Styler:
    """A line for each model with the runtimes side by side: latency, its ratio to ONNX Runtime's fp32, and AP.

    runs: Rows of `wb.sweep` or `wb.load`.
    end_to_end: Count pre- and post-processing in the latency.
    """
    if (runs := as_runs(runs)).empty:
        raise InputError("There are no rows to put in a table.")
    cells = side_by_side(runs, end_to_end)
    shown = _without_own_precision(cells)
    return styled(cells).hide(cells.columns.difference(shown.columns), axis="columns").set_caption(table_legend(shown))


def _without_own_precision(cells: pd.DataFrame) -> pd.DataFrame:
    """Released programs may read the ratio within each precision. A reader is shown one baseline for each model."""
    return cells.drop(columns=RATIO, level=0, errors="ignore") if PLAIN_RATIO in cells else cells


def side_by_side(runs: pd.DataFrame, end_to_end: bool = False) -> pd.DataFrame:
    runs = runs.reset_index(drop=True)
    runs = runs.assign(folder=runs.record.map(folder_labels(runs.record)))
    keys = ["model"] if set(runs.precision) == {FULL} else ["model", "precision"]
    keys += [name for name in ("threads", "host") if runs[name].nunique() > 1]
    if runs.duplicated([*keys, "runtime"]).any():
        keys.append("folder")
    if runs.duplicated([*keys, "runtime"]).any():
        raise InputError("This table holds the same row twice. Drop the duplicates first.")
    heading = latency_heading(end_to_end)
    datasets = [name for name in runs.data.unique() if name]
    plain, lines = dict[Any, Any](), []
    for _, own in runs.groupby("folder" if "folder" in keys else "host") if "precision" in keys else []:
        plain |= plain_choices(own)
    for values, group in runs.groupby(keys, sort=False):
        line = {("", key.capitalize()): str(value) for key, value in zip(keys, values, strict=True)}
        measured = {row.runtime: row for row in group.itertuples() if row.status == "ok"}
        for row in group.itertuples():
            if row.status != "ok":
                line[heading, row.runtime] = row.status
                continue
            line[heading, row.runtime] = latency_cell(row, end_to_end)
            if row.runtime != BASELINE and BASELINE in measured:
                line[RATIO, row.runtime] = ratio_cell(row, measured[BASELINE], end_to_end)
            if row.Index in plain:
                line[PLAIN_RATIO, row.runtime] = ratio_cell(row, plain[row.Index], end_to_end)
            line["AP", row.runtime] = ap_cell(row) + (f"\n{row.data}" if row.data and len(datasets) > 1 else "")
        lines.append(line)
    cells = pd.DataFrame(lines).fillna("")
    named = [("", key.capitalize()) for key in keys]
    runtimes = sorted(runs.runtime.unique(), key=[*RUNTIMES, *runs.runtime].index)
    order = [(part, runtime) for part in (heading, RATIO, PLAIN_RATIO, "AP") for runtime in runtimes]
    cells = cells.reindex(columns=named + [column for column in order if column in cells.columns])
    if set(runs.weights[runs.status == "ok"]) == {"untrained"}:  # said once, and not for each runtime
        cells = cells.drop(columns=[column for column in cells if column[0] == "AP"])
        cells[("AP", "")] = "untrained"
    ap_heading = f"AP on {datasets[0]}" if len(datasets) == 1 else "AP"
    cells.columns = pd.MultiIndex.from_tuples([(ap_heading if part == "AP" else part, name) for part, name in cells])
    return cells


def latency_heading(end_to_end: bool) -> str:
    return "End to end, ms" if end_to_end else "Latency, ms"


def latency_cell(row: Any, end_to_end: bool = False) -> str:
    value, low, high = (rounded(getattr(row, column)) for column in latency_columns(end_to_end))
    return f"{value}{' ⚠' if row.warnings else ''}\n{low}–{high}"


def ap_cell(row: Any) -> str:
    if pd.isna(row.ap):
        return "untrained" if row.weights == "untrained" else "none"
    return f"{row.ap:.1f}\n{row.ap_low:.1f}–{row.ap_high:.1f}"


def ratio_cell(row: Any, base: Any, end_to_end: bool = False) -> str:
    return contrast_cell(contrast(row, base, end_to_end))


def contrast_cell(against: Contrast) -> str:
    before, after = "≈ " if against.latency_verdict == TOO_CLOSE else "", "" if against.paired else "*"
    return f"{before}{against.latency_ratio:.2f}{after}\n{against.ratio_low:.2f}–{against.ratio_high:.2f}"


def table_legend(cells: pd.DataFrame) -> str:
    """Explains the marks that these cells have."""
    text = "\n".join(cells.to_numpy().ravel()) + "\n"
    return " ".join([INTERVALS, *(meaning for mark, meaning in MARKS.items() if mark in text)])


def styled(cells: pd.DataFrame) -> Styler:
    """Cells of text, escaped, with the first column to the left and the numbers to the right."""
    styler = TextTable(cells).hide().format(escape="html").format_index(escape="html", axis="columns")
    centred: list[Any] = [{"selector": "th.level0", "props": "text-align: center"}] if cells.columns.nlevels > 1 else []
    return styler.set_table_styles(CELL_STYLES + centred)


def markdown(cells: pd.DataFrame) -> str:
    cells = _without_own_precision(cells)
    flat = cells.map(lambda cell: markdown_text(re.sub(r"\n(.+)", r" (\1)", cell)))
    flat.columns = [markdown_text(": ".join(filter(None, column))) for column in cells.columns]
    return flat.to_markdown(index=False, disable_numparse=True)
