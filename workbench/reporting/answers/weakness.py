"""Where is it weak?"""

import functools
from typing import Any

import pandas as pd

from workbench.analysis.comparison import AP_TIE, contrast
from workbench.analysis.failures import costs_of
from workbench.analysis.frame import record_of
from workbench.analysis.options import ReportOptions
from workbench.analysis.panels import Panel
from workbench.analysis.wording import counted, listing, row_label
from workbench.device.schema.precision import FULL
from workbench.reporting.detail_plots import plot_classes, plot_errors
from workbench.reporting.marked_photos import View, photo_figure, worst_first
from workbench.reporting.markup import Parts, figure_html, labelled, plot_html, table_html, tag

WORST_CLASSES = 5
MEANINGS = {
    "class": "wrong classes",
    "box": "loose boxes",
    "both": "loose boxes of a wrong class",
    "duplicate": "duplicates",
    "background": "false alarms on the background",
    "missed": "missed objects",
}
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


def mistakes(panel: Panel, options: ReportOptions) -> Parts:
    if (row := panel.subject) is None or pd.isna(row.ap) or not (accuracy := record_of(row).accuracy):
        return
    if not (errors := accuracy.errors):
        yield tag("p", "These records are from a release that did not sort mistakes. A new sweep does.", "note")
        return
    worst = max(errors.costs, key=errors.costs.__getitem__)
    if errors.costs[worst] < ZERO:
        yield tag("p", f"At IoU 0.5, {panel.subject_label} makes no mistake that costs it anything.")
        return
    text = f"{MEANINGS[worst].capitalize()} cost {panel.subject_label} most: "
    text += f"mending them would gain {errors.costs[worst]:.1f} AP50."
    confused = listing(
        f"{each.category} for {each.predicted} ({counted(each.count, 'time')})" for each in errors.confusions[:3]
    )
    yield tag("p", f"{text} At its threshold it takes {confused or 'no class for another'}.")
    shown = [row]
    if (other := _counterpart(panel)) is not None and costs_of(other):
        shown.append(other)
        poorer, better = sorted(shown, key=lambda each: each.ap)
        if (against := contrast(poorer, better)).added_error:
            names = [row_label(each, panel.measured) for each in (poorer, better)]
            added = f"{MEANINGS[against.added_error]}, which cost it {against.added_error_ap50:.1f} AP50 more"
            yield tag("p", f"Against {names[1]}, {names[0]} chiefly adds {added}.")
    caption = "Both: a wrong class on a loose box. The gains do not add up."
    yield plot_html(functools.partial(plot_errors, pd.DataFrame(shown)), caption)


def worst_photos(panel: Panel, options: ReportOptions) -> Parts:
    if not options.photos or (row := panel.subject) is None:
        return
    if (own := View.of(row, panel.subject_label)) is None:
        yield tag("p", "This row has no scored photos on this machine.", "note")
        return
    if not (positions := worst_first([own])):
        yield tag("p", f"At its threshold, {own.name} makes no mistake in any photo.")
    yield from _photos([own], positions[: options.photos], "")
    if (other := _counterpart(panel)) is not None and (theirs := View.of(other, row_label(other, panel.measured))):
        positions = worst_first([own, theirs])
        yield tag("p", f"It differs from {theirs.name} in {counted(len(positions), 'photo')}.")
        yield from _photos([own, theirs], positions[: options.photos], ": only what differs is marked")


def _photos(views: list[View], positions: list[int], remark: str) -> Parts:
    names = views[0].gallery.file_names()
    for position in positions:
        yield figure_html(functools.partial(photo_figure, views, position), f"{names[position]}{remark}", "jpeg")


def _counterpart(panel: Panel) -> pd.Series | None:
    """The row to set the winner against: its own fp32 if it is not that, or else the most accurate of the others."""
    others = _distinct_in_accuracy(panel).iloc[1:]
    assert panel.subject is not None
    own = others[(others.model == panel.subject.model) & (others.precision == FULL)]
    return None if others.empty else (others if own.empty else own).iloc[0]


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
