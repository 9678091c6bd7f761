"""Where is it weak?"""

import functools
from typing import Any

import pandas as pd

from workbench.analysis.comparison import AP_TIE
from workbench.analysis.frame import record_of
from workbench.analysis.panels import Panel
from workbench.analysis.wording import counted, listing, row_label
from workbench.reporting import drawing
from workbench.reporting.detail_plots import plot_classes
from workbench.reporting.markup import Parts, figure_html, labelled, plot_html, table_html, tag
from workbench.schema.options import ReportOptions

WORST_CLASSES = 5
ZERO = 0.05  # what reads as 0.0
SIZES = {"ap_small": "small", "ap_medium": "medium", "ap_large": "large"}


def weak_spots(panel: Panel, options: ReportOptions) -> Parts:
    if (row := panel.subject) is None or pd.isna(row.ap) or not (accuracy := record_of(row).accuracy):
        return

    def objects(name: str) -> list[str]:
        return [counted(accuracy.objects[name], "object")] if name in accuracy.objects else []

    by_class = pd.Series(accuracy.by_class).sort_values(kind="stable")
    zero = [f"{name} ({objects(name)[0]})" if objects(name) else name for name in by_class.index[by_class < ZERO]]
    worst = by_class[by_class >= ZERO].head(WORST_CLASSES)
    low = listing(f"{name} ({', '.join([f'{ap:.1f} AP', *objects(name)])})" for name, ap in worst.items())
    sentences = [f"{panel.subject_label} scores zero on {listing(zero, len(zero))}."] if zero else []
    if low:
        sentences.append(f"Next worst: {low}." if zero else f"{panel.subject_label} does worst on {low}.")
    yield tag("p", " ".join(sentences))
    by_size = listing(f"{row[column]:.1f} AP on {size}" for column, size in SIZES.items() if pd.notna(row[column]))
    absent = " The photos have no small ones." if pd.isna(row.ap_small) else ""
    yield tag("p", f"It scores {by_size} objects.{absent} Small is under 32 × 32 pixels, and large is over 96 × 96.")
    caption = "A class with few objects has a very uncertain AP."
    caption += "" if accuracy.objects else " These records do not say how many each has: a new sweep does."
    yield plot_html(functools.partial(plot_classes, row), caption)
    if len(runs := _distinct_in_accuracy(panel)) > 1:
        headings = {"ap": "AP", "ap50": "AP50"} | {column: size.capitalize() for column, size in SIZES.items()}
        cells = runs[list(headings)].map(lambda value: "–" if pd.isna(value) else f"{value:.1f}")
        caption = "AP by object size. Of a model's rows with the same AP, one is shown. A dash: no such objects."
        yield table_html(labelled(cells.rename(columns=headings), panel.measured), caption)


def disagreements(panel: Panel, options: ReportOptions) -> Parts:
    if not options.photos or len(pair := _distinct_in_accuracy(panel).head(2)) < 2:
        return
    galleries = [gallery for row in pair.itertuples() if (gallery := drawing.gallery_of(row))]
    if len(galleries) < 2:
        yield tag("p", "The photos or their detections are not on this machine.", "note")
        return
    if not (positions := drawing.disagreements(*galleries)):
        yield tag("p", f"None: {listing(row_label(row, pair) for row in pair.itertuples())} find the same objects.")
    for position in positions[: options.photos]:
        caption = f"{galleries[0].photos[position].path.name}: scores of {drawing.CONFIDENT} and up; truth is dashed."
        figure_at = functools.partial(drawing.photo_figure, pair, galleries, position, drawing.CONFIDENT)
        yield figure_html(figure_at, caption, "jpeg")


def _distinct_in_accuracy(panel: Panel) -> pd.DataFrame:
    """The recommended row, then the others by AP, without those that repeat the AP of another row of their model."""
    runs = panel.current.dropna(subset="ap").sort_values("ap", ascending=False, kind="stable")
    if (subject := panel.subject) is not None:
        runs = runs.sort_values("record", key=lambda paths: paths != subject.record, kind="stable")
    kept: list[Any] = []
    for row in runs.itertuples():
        if not any(
            (other.model, other.precision) == (row.model, row.precision) and abs(other.ap - row.ap) <= AP_TIE
            for other in kept
        ):
            kept.append(row)
    return runs.loc[[row.Index for row in kept]]
