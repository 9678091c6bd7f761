"""Rows as tables, for a page and for a pull request."""

import re
from typing import Any

import pandas as pd
from pandas.io.formats.style import Styler

from workbench.analysis.budget import latency_columns
from workbench.analysis.comparison import TOO_CLOSE, contrast
from workbench.analysis.frame import as_runs
from workbench.analysis.gaps import BASELINE
from workbench.analysis.wording import data_label, folder_labels, rounded, row_label
from workbench.runtimes import RUNTIMES
from workbench.system.errors import InputError

RATIO = f"Ratio to {BASELINE}"
LEGEND = "Beside each number is its 95% interval. ≈ marks a ratio that is too close to 1 to call, and ⚠ a warning."
PAGE_COLUMNS = 10
UNPAIRED = " * marks rows that were not timed side by side."
# A cell's second line, its interval, is set smaller.
CELL_STYLES: list[Any] = [
    {"selector": "td", "props": "white-space: pre; vertical-align: top; font-size: 0.8em; line-height: 1.35"},
    {"selector": "td::first-line", "props": "font-size: 1.25em"},
    {"selector": "caption", "props": "caption-side: bottom; text-align: left; font-size: 0.85em; padding-top: 0.5em"},
]


def table(runs: pd.DataFrame, *, end_to_end: bool = False) -> Styler:
    """A line for each model with the runtimes side by side: latency, its ratio to ONNX Runtime's, and AP."""
    if (runs := as_runs(runs)).empty:
        raise InputError("There are no rows to put in a table.")
    cells = side_by_side(runs, end_to_end)
    return styled(cells).set_caption(table_legend(cells))


def side_by_side(runs: pd.DataFrame, end_to_end: bool = False) -> pd.DataFrame:
    runs = runs.assign(
        folder=runs.record.map(folder_labels(runs.record)), data=list(map(data_label, runs.itertuples()))
    )
    keys = ["model"] + ["precision"] * (set(runs.precision) != {"fp32"})
    keys += [name for name in ("threads", "host") if runs[name].nunique() > 1]
    keys += ["folder"] * bool(runs.duplicated([*keys, "runtime"]).any())
    latency, heading = latency_columns(end_to_end), "End-to-end latency, ms" if end_to_end else "Latency, ms"
    datasets = [name for name in runs.data.unique() if name]
    lines = []
    for values, group in runs.groupby(keys, sort=False):
        line = {("", key.capitalize()): str(value) for key, value in zip(keys, values, strict=True)}
        measured = {row.runtime: row for row in group.itertuples() if row.status == "ok"}
        for row in group.itertuples():
            if row.status != "ok":
                line[heading, row.runtime] = row.status
                continue
            value, low, high = (rounded(getattr(row, column)) for column in latency)
            line[heading, row.runtime] = f"{value}{' ⚠' * bool(row.warnings)}\n{low}–{high}"
            if row.runtime != BASELINE and BASELINE in measured:
                line[RATIO, row.runtime] = ratio_cell(row, measured[BASELINE], end_to_end)
            scores = f"{row.ap:.1f}\n{row.ap_low:.1f}–{row.ap_high:.1f}" + f"\n{row.data}" * (len(datasets) > 1)
            absent = "untrained" if row.weights == "untrained" else "undefined"
            line["AP", row.runtime] = scores if pd.notna(row.ap) else absent
        lines.append(line)
    cells = pd.DataFrame(lines).fillna("")
    named = [("", key.capitalize()) for key in keys]
    runtimes = sorted(runs.runtime.unique(), key=[*RUNTIMES, *runs.runtime].index)
    order = [(part, runtime) for part in (heading, RATIO, "AP") for runtime in runtimes]
    cells = cells.reindex(columns=named + [column for column in order if column in cells.columns])
    if set(runs.weights[runs.status == "ok"]) == {"untrained"}:  # said once, and not for each runtime
        cells = cells.drop(columns=[column for column in cells if column[0] == "AP"])
        cells[("AP", "")] = "untrained"
    ap_heading = f"AP on {datasets[0]}" if len(datasets) == 1 else "AP"
    cells.columns = pd.MultiIndex.from_tuples([(ap_heading if part == "AP" else part, name) for part, name in cells])
    return cells


def fitting_a_page(cells: pd.DataFrame) -> list[pd.DataFrame]:
    """The table or, if it is too wide, its latencies and its APs apart."""
    ap = [column for column in cells if column[0].startswith("AP")]
    if cells.shape[1] <= PAGE_COLUMNS or len(ap) < 2:
        return [cells]
    return [cells.drop(columns=ap), cells[[column for column in cells if not column[0]] + ap]]


def ratio_cell(row: Any, base: Any, end_to_end: bool = False) -> str:
    against = contrast(row, base, end_to_end)
    marks = "≈ " * (against.latency_verdict == TOO_CLOSE), "*" * (not against.paired)
    return f"{marks[0]}{against.latency_ratio:.2f}{marks[1]}\n{against.ratio_low:.2f}–{against.ratio_high:.2f}"


def table_legend(cells: pd.DataFrame) -> str:
    return LEGEND + UNPAIRED * (RATIO in cells and any("*" in cell for cell in cells[RATIO].to_numpy().ravel()))


def styled(cells: pd.DataFrame, text_columns: int = 1) -> Styler:
    """Cells of text, escaped, with the first columns to the left and the numbers to the right."""
    left = ", ".join(f"{cell}.col{index}" for index in range(text_columns) for cell in ("td", "th"))
    alignment = [
        {"selector": "td, th", "props": "text-align: right"},
        {"selector": left, "props": "text-align: left"},
    ]
    if cells.columns.nlevels > 1:
        alignment.append({"selector": "th.level0", "props": "text-align: center"})
    styler = cells.style.hide().format(escape="html").format_index(escape="html", axis="columns")
    return styler.set_table_styles((CELL_STYLES if cells.columns.nlevels > 1 else []) + alignment)


def costs(runs: pd.DataFrame) -> pd.DataFrame:
    headings = {
        "latency_ms": "Inference, ms",
        "p90_ms": "p90, ms",
        "preprocess_ms": "Pre, ms",
        "postprocess_ms": "Post, ms",
        "end_to_end_ms": "End to end, ms",
        "load_ms": "Load, ms",
        "first_call_ms": "First call, ms",
        "peak_memory_mb": "Peak memory, MB",
        "size_mb": "File, MB",
    }
    return runs[list(headings)].map(rounded).rename(columns=headings)


def comparison_text(comparison: pd.DataFrame) -> str:
    """The result of comparing two folders, for a terminal."""

    def interval(row: Any, columns: list[str], spec: str) -> str:
        value, low, high = (format(getattr(row, column), spec) for column in columns)
        return "" if pd.isna(getattr(row, columns[0])) else f"{value} ({low} to {high})"

    lines = [
        {
            "row": row_label(row, comparison),
            "latency, after / before": interval(row, ["latency_ratio", "ratio_low", "ratio_high"], ".2f"),
            "speed": row.latency_verdict,
            "AP, after - before": interval(row, ["ap_difference", "ap_difference_low", "ap_difference_high"], "+.1f"),
            "accuracy": row.ap_verdict,
        }
        for row in comparison.itertuples()
    ]
    changes = dict.fromkeys(change for changes in comparison.differences for change in changes.split("; ") if change)
    return (
        f"{pd.DataFrame(lines).to_markdown(index=False, tablefmt='simple')}\n\n"
        "Intervals are 95%. The timings come from separate runs, and are not paired.\n"
        f"What differs: {'; '.join(changes) or 'nothing in host, versions, files or data'}."
    )


def markdown(cells: pd.DataFrame) -> str:
    flat = cells.map(lambda cell: markdown_text(re.sub(r"\n(.+)", r" (\1)", cell)))
    flat.columns = [markdown_text(": ".join(filter(None, column))) for column in cells.columns]
    return flat.to_markdown(index=False, disable_numparse=True)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", " ".join(text.split()))
