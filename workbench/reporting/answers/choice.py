"""What do I ship, and at which threshold?"""

from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes

from workbench.analysis.breakdown import on_smoke_set
from workbench.analysis.budget import limits_of, misses_of
from workbench.analysis.comparison import pairs_along
from workbench.analysis.frame import record_of
from workbench.analysis.gaps import BASELINE
from workbench.analysis.panels import Panel
from workbench.analysis.wording import listing, rounded
from workbench.reporting import tables
from workbench.reporting.commands import ship_command
from workbench.reporting.detail_plots import plot_threshold
from workbench.reporting.main_plot import plot
from workbench.reporting.markup import Parts, labelled, plot_html, table_html, tag
from workbench.reporting.style import INK
from workbench.runtimes import RUNTIMES
from workbench.schema.options import ReportOptions


def verdict(panel: Panel, options: ReportOptions) -> Parts:
    yield panel.advice._repr_html_()
    if (best := panel.advice.best) is None:
        return
    record = record_of(best)
    if not (form := RUNTIMES[best.runtime].format).inspector:
        yield tag("p", "Eager PyTorch runs no exported file, so there is none to take away.")
        return
    name = Path(best.file).name if best.file else f"its {form.suffix} file"
    where = f"Measured on {best.host}, from {name} ({rounded(best.size_mb)} MB, SHA-256 {best.artifact_sha256[:12]}…)."
    if pd.isna(best.ap) or on_smoke_set(record.accuracy):
        yield tag("p", f"{where} To time it on a device:")
    else:
        yield tag("p", f"{where} To put it in a folder that runs on the device:")
    yield tag("pre", ship_command(best, panel.runs, options))


def main_plot(panel: Panel, options: ReportOptions) -> Parts:
    if not panel.measured.empty:
        limits = options.model_dump(include={"end_to_end", "max_latency_ms", "min_ap"})
        scored = panel.measured.ap.notna().any()
        caption = f"{'Up and to the left' if scored else 'Lower'} is better. Bars are 95% intervals."
        yield plot_html(lambda ax: plot(panel.measured, ax, highlight=panel.advice.best, **limits), caption)


def main_table(panel: Panel, options: ReportOptions) -> Parts:
    if (runs := panel.measured).empty:
        return
    runs = pd.concat(rows for _, rows in runs.groupby("model", sort=False))  # also where several sweeps share a folder
    bases = {row.Index: base for row, base in pairs_along(runs, "runtime", BASELINE)}
    lines = {}
    for row in runs.itertuples():
        line = lines[row.Index] = {
            tables.latency_heading(options.end_to_end): tables.latency_cell(row, options.end_to_end)
        }
        if options.max_p90_ms:
            line["p90, ms"] = rounded(row.end_to_end_p90_ms if options.end_to_end else row.p90_ms)
        if bases:
            base = bases.get(row.Index)
            line["Ratio to ORT"] = tables.ratio_cell(row, base, options.end_to_end) if base else ""
        if runs.ap.notna().any():
            line["AP"] = tables.ap_cell(row)
        line |= {"Memory, MB": rounded(row.peak_memory_mb), "File, MB": rounded(row.size_mb)}
    cells = labelled(pd.DataFrame.from_dict(lines, orient="index"), runs)
    stale = runs.stale.astype(bool)
    cells.loc[stale, "Row"] += " · out of date"
    cells.loc[~stale & (misses_of(runs, limits_of(options)).sum(axis=1) > 0), "Row"] = "✕ " + cells.Row
    if (best := panel.advice.best) is not None:
        cells.loc[runs.record == best.record, "Row"] = "★ " + cells.Row
    ratio = " The ratio is to the same model and precision on ONNX Runtime (ORT)." if bases else ""
    yield table_html(cells, f"{tables.table_legend(cells)}{ratio} results.csv has every column.")
    if lacking := [f"{count} {status}" for status, count in panel.runs.status.value_counts().items() if status != "ok"]:
        yield tag("p", f"Rows that are not in the table: {listing(lacking)}. The caveats say why.", "problem")


def threshold(panel: Panel, options: ReportOptions) -> Parts:
    row = panel.subject
    if row is None or not (accuracy := record_of(row).accuracy) or not (best := accuracy.threshold):
        return
    yield tag(
        "p",
        f"{panel.subject_label} has its best F1, {best.f1:.2f}, at a threshold of {best.value:.7g}. There "
        f"{best.precision:.0%} of its detections are right, and it finds {best.recall:.0%} of the objects.",
    )
    yield tag("p", best.doubt or "", "problem")

    def draw(ax: Axes) -> None:
        plot_threshold(row, ax).axvline(best.value, color=INK, linewidth=1)

    if accuracy.curve and accuracy.curve.threshold:
        yield plot_html(
            draw, "A higher threshold gives fewer false alarms, and misses more. The line marks the best F1."
        )
