"""What do I ship, and at which threshold?"""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from workbench.analysis.breakdown import on_smoke_set
from workbench.analysis.budget import fits
from workbench.analysis.class_thresholds import Target, class_thresholds
from workbench.analysis.comparison import Contrast, contrast, plain_choices
from workbench.analysis.frame import folder_of, notices_of, record_of
from workbench.analysis.options import ReportOptions
from workbench.analysis.panels import Panel
from workbench.analysis.wording import listing, rounded
from workbench.device.schema.manifest import Manifest
from workbench.device.schema.notice import Kind
from workbench.reporting import tables
from workbench.reporting.commands import is_within_reach, ship_command
from workbench.reporting.detail_plots import plot_threshold
from workbench.reporting.main_plot import plot
from workbench.reporting.markup import Parts, labelled, plot_html, table_html, tag
from workbench.reporting.style import INK
from workbench.runtimes import RUNTIMES


def verdict(panel: Panel, options: ReportOptions) -> Parts:
    yield panel.advice._repr_html_()
    if (best := panel.advice.best) is None:
        return
    record = record_of(best)
    assert record.artifact is not None
    yield tag("p", preparation(record.artifact.manifest), "note")
    if not (form := RUNTIMES[best.runtime].format).inspector:
        yield tag("p", "Eager PyTorch runs no exported file, so there is none to take away.")
        return
    name = (
        Path(best.file).name
        if best.file and Path(best.file).stem != best.artifact_sha256
        else f"its {form.suffix} file"
    )
    where = f"Measured on {best.host}, from {name} ({rounded(best.size_mb)} MB, SHA-256 {best.artifact_sha256[:12]}…)."
    if pd.isna(best.ap) or on_smoke_set(record.accuracy):
        yield tag("p", f"{where} To time it on a device:")
    else:
        yield tag("p", f"{where} To put it in a folder that runs on the device:")
    yield tag("pre", ship_command(best, panel.runs, options))
    if not is_within_reach(best):
        yield tag("p", f"Run it in the folder that holds {folder_of(best).name}.", "note")


def preparation(manifest: Manifest) -> str:
    def numbers(values: tuple[float, ...]) -> str:
        return f"{values[0]:g}" if len(set(values)) == 1 else f"({', '.join(f'{value:g}' for value in values)})"

    resized = {"stretch": "stretched", "letterbox": "letterboxed"}[manifest.resize]
    scale = f"1/{1 / manifest.scale:.4g}" if manifest.scale < 1 else f"{manifest.scale:g}"
    return (
        f"Photos were {resized} to {manifest.size[0]} × {manifest.size[1]} px, "
        f"with{'' if manifest.antialias else 'out'} antialiasing: channels {manifest.channels.upper()}, scale {scale}, "
        f"mean {numbers(manifest.mean)}, std {numbers(manifest.std)}."
    )


def main_plot(panel: Panel, options: ReportOptions) -> Parts:
    if panel.measured.empty:
        return
    caption = "Lower is better. Bars are 95% intervals."
    if panel.measured.ap.notna().any() and panel.subject is not None:
        caption = (
            f"Up and to the left is better. Upright bars are 95% intervals of the difference from "
            f"{panel.subject_label}, on the same photos: one that clears the dotted line is a sure difference."
        )
    caption += " A marker that would hide another is moved aside, and a dot marks its true place."
    yield plot_html(lambda ax: plot(panel.measured, ax, highlight=panel.advice.best, **options.limits), caption)


def main_table(panel: Panel, options: ReportOptions) -> Parts:
    if (runs := panel.measured).empty:
        return
    runs = pd.concat(rows for _, rows in runs.groupby("model", sort=False))  # also where several sweeps share a folder
    ratios, lines = _ratios(panel, options.end_to_end), {}
    for row in runs.itertuples():
        line = lines[row.Index] = {
            tables.latency_heading(options.end_to_end): tables.latency_cell(row, options.end_to_end)
        }
        if options.max_p90_ms:
            line["p90, ms"] = rounded(row.end_to_end_p90_ms if options.end_to_end else row.p90_ms)
        if ratios:
            line["Ratio to ORT fp32"] = tables.contrast_cell(ratios[row.Index]) if row.Index in ratios else ""
        if runs.ap.notna().any():
            line["AP"] = tables.ap_cell(row)
        line |= {"Memory, MB": rounded(row.peak_memory_mb), "File, MB": rounded(row.size_mb)}
    cells = labelled(pd.DataFrame.from_dict(lines, orient="index"), runs)
    stale = runs.stale.astype(bool)
    cells.loc[stale, "Row"] += " · out of date"
    cells.loc[~stale & ~fits(runs, options), "Row"] = "✕ " + cells.Row
    if (best := panel.advice.best) is not None:
        cells.loc[runs.record == best.record, "Row"] = "★ " + cells.Row
    cells["Row"] += ["".join(f"\n{notice.text}" for notice in notices_of(row, Kind.SLOW)) for row in runs.itertuples()]
    ratio = " The ratio is to the same model in fp32 on ONNX Runtime (ORT), round by round, and so is the ranking."
    yield table_html(cells, f"{tables.table_legend(cells)}{ratio if ratios else ''} results.csv has every column.")
    if lacking := [f"{count} {status}" for status, count in panel.runs.status.value_counts().items() if status != "ok"]:
        yield tag("p", f"Rows that are not in the table: {listing(lacking)}. The caveats say why.", "problem")


def _ratios(panel: Panel, end_to_end: bool) -> dict[Any, Contrast]:
    """Each row against its model's plain choice."""
    runs, best = panel.measured, panel.advice.best
    bases = plain_choices(runs)
    ratios = {index: contrast(runs.loc[index], base, end_to_end) for index, base in bases.items()}
    # Medians of ratios need not chain. Where they would put a loser ahead of the winner, go by way of the winner.
    for winner in runs.index[runs.record == best.record].intersection(ratios) if best is not None else []:
        for index in (index for index, base in bases.items() if base.record == bases[winner].record):
            direct = contrast(runs.loc[index], best, end_to_end).latency_ratio
            if ratios[index].latency_ratio < ratios[winner].latency_ratio and direct >= 1:
                chained = direct * ratios[winner].latency_ratio
                ratios[index] = ratios[index]._replace(
                    latency_ratio=chained, ratio_high=max(chained, ratios[index].ratio_high)
                )
    return ratios


def threshold(panel: Panel, options: ReportOptions) -> Parts:
    row = panel.subject
    if row is None or not (accuracy := record_of(row).accuracy) or not (best := accuracy.threshold):
        return
    if (target := Target.of(options)) and accuracy.class_curves:
        yield tag("p", f"For {target} in each class, {panel.subject_label} runs at these thresholds.")
        lines = [
            [
                f"{line.category}\n{line.doubt}".strip(),
                f"{line.objects:,}",
                f"{line.threshold:.7g}",
                *("–" if share is None else f"{share:.2f}" for share in (line.precision, line.recall)),
            ]
            for line in class_thresholds(accuracy, target)
        ]
        cells = pd.DataFrame(lines, columns=["Class", "Objects", "Threshold", "Precision", "Recall"])
        yield table_html(
            cells, "At IoU 0.5, on the scored photos. Each clears the target by a standard error if it can."
        )
    yield tag(
        "p",
        f"{panel.subject_label} has its best F1, {best.f1:.2f}, at one threshold of {best.value:.7g}. There "
        f"{best.precision:.0%} of its detections are right, and it finds {best.recall:.0%} of the objects.",
    )
    yield tag("p", best.doubt or "", "problem")

    def draw(ax: Axes) -> None:
        plot_threshold(row, ax).axvline(best.value, color=INK, linewidth=1)

    if accuracy.curve and accuracy.curve.threshold:
        yield plot_html(
            draw, "A higher threshold gives fewer false alarms, and misses more. The line marks the best F1."
        )
