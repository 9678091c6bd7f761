"""Where a row fails: each mistake, and what each kind costs. All from what was stored."""

import warnings
from typing import Any, NamedTuple

import pandas as pd

from workbench.analysis.frame import as_row, as_runs, folder_of, record_of
from workbench.analysis.wording import listing, row_label
from workbench.device.schema.accuracy import FALLBACK_THRESHOLD
from workbench.device.schema.row import IDENTITY, RowId
from workbench.device.system.errors import InputError
from workbench.measure.gallery import Gallery, read_gallery
from workbench.scoring.mistakes import HIT, KINDS, sort_mistakes

TOO_OLD = "scored by an earlier release, whose records lack the kinds of error. Run the sweep again."


class Mark(NamedTuple):
    """A detection, or an object that none has found."""

    kind: str  # one of KINDS, or "hit", or "unfound" for an object whose mistake is that of a detection near it
    category: str | None  # of the object
    predicted: str | None
    score: float | None
    bbox: list[float]
    label: int  # the object's place in its photo, or -1


def errors(row: Any) -> pd.DataFrame:
    """A line for each mistake at the row's threshold: file_name, kind, category, predicted, score and bbox.

    `category` is the true class, and `predicted` the model's. `bbox` is the detection's or, if `missed`, the object's.
    """
    row = as_row(row)
    if (accuracy := record_of(row).accuracy) is None or pd.isna(row.ap):
        raise InputError(f"{row.model} on {row.runtime} has no AP, so it has no mistakes to sort.")
    if accuracy.errors is None:
        raise InputError(f"This row was {TOO_OLD}")
    if (gallery := gallery_of(row)) is None:
        raise InputError(f"{folder_of(row) / 'detections'} lacks this row's detections. Run its sweep again.")
    lines = [
        (name, *mark[:-1])
        for position, name in enumerate(gallery.file_names())
        for mark in marks_of(gallery, position, threshold_of(row))
        if mark.kind in KINDS
    ]
    return pd.DataFrame(lines, columns=["file_name", *Mark._fields[:-1]]).astype({"score": float})


def error_costs(runs: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """A line for each scored row and `kind` of mistake, with the `ap50_gain` that mending that kind would give."""
    runs, lines, old = as_runs(runs), [], []
    for row in runs[runs.ap.notna()].itertuples():
        if costs := costs_of(row):
            lines += [(*RowId.of(row), kind, gain) for kind, gain in costs.items()]
        else:
            old.append(row_label(row, runs))
    if old and not lines:
        raise InputError(f"These rows were {TOO_OLD}")
    if old:
        warnings.warn(f"Left out: {listing(old)}, {TOO_OLD}", stacklevel=2)
    return pd.DataFrame(lines, columns=[*IDENTITY, "kind", "ap50_gain"])


def costs_of(row: Any) -> dict[str, float]:
    accuracy = record_of(row).accuracy
    return accuracy.errors.costs if accuracy and accuracy.errors else {}


def gallery_of(row: Any) -> Gallery | None:
    accuracy = record_of(row).accuracy
    return read_gallery(folder_of(row), accuracy.key) if accuracy else None


def threshold_of(row: Any) -> float:
    return FALLBACK_THRESHOLD if pd.isna(row.threshold) else row.threshold


def marks_of(gallery: Gallery, position: int, threshold: float) -> list[Mark]:
    photo, names = gallery.photos[position], gallery.classes
    labels, found = photo.labels(), photo.confident(threshold)
    own, marks = sort_mistakes(labels, found), []
    for box, score, guess, kind, label, excused in zip(found.boxes, found.scores, found.classes, *own[:3], strict=True):
        category = names[int(labels[label, 4])] if label >= 0 else None
        if not excused:
            marks.append(
                Mark("hit" if kind == HIT else KINDS[kind], category, names[guess], score, box.tolist(), label)
            )
    for label, (*box, index) in enumerate(photo.truth):
        if not own.found[label]:
            marks.append(Mark("missed" if own.missed[label] else "unfound", names[int(index)], None, None, box, label))
    return marks
