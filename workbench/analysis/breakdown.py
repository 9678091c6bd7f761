"""What lies behind a row's AP: its classes, and precision and recall at each threshold."""

from collections.abc import Sequence

import pandas as pd

from workbench.analysis.frame import rows_of
from workbench.device.schema.row import IDENTITY, Row
from workbench.device.system.errors import InputError

CURVE = ["threshold", "threshold_precision", "threshold_recall", "f1"]


def class_ap(runs: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """A line for each scored row and class: its `category`, `ap`, and number of `objects`, if that was recorded."""
    return class_lines(rows_of(runs))


def class_lines(rows: Sequence[Row]) -> pd.DataFrame:
    lines = [
        (*row.id, category, ap, row.accuracy.objects.get(category))
        for row in rows
        if row.accuracy
        for category, ap in row.accuracy.by_class.items()
    ]
    return pd.DataFrame(lines, columns=[*IDENTITY, "category", "ap", "objects"]).astype({"objects": "Int64"})


def threshold_curve(runs: pd.DataFrame | pd.Series, *, by_class: bool = False) -> pd.DataFrame:
    """A line for each scored row and confidence `threshold`: its precision, recall and F1 at IoU 0.5, from 0 to 1.

    by_class: A curve for each `category`, with its number of `objects`, in place of one for all classes pooled.
    """
    rows = rows_of(runs)
    return _class_curves(rows) if by_class else curve_lines(rows)


def curve_lines(rows: Sequence[Row]) -> pd.DataFrame:
    lines = [
        (*row.id, threshold, precision, recall, 2 * precision * recall / (precision + recall or 1))
        for row in rows
        if row.accuracy and (curve := row.accuracy.curve)
        for threshold, precision, recall in zip(curve.threshold, curve.precision, curve.recall, strict=True)
    ]
    return pd.DataFrame(lines, columns=[*IDENTITY, *CURVE])


def _class_curves(rows: Sequence[Row]) -> pd.DataFrame:
    lines = []
    for row in rows:
        if not (accuracy := row.accuracy):
            continue
        if accuracy.by_class and not accuracy.class_curves:
            raise InputError(f"The record of {row.model} is from a release that kept no curves by class. Sweep again.")
        for category, curve in accuracy.class_curves.items():
            objects = accuracy.objects[category]
            points = reversed(list(zip(curve.threshold, curve.kept, curve.hits, strict=True)))
            lines += [
                (*row.id, category, objects, at, hits / kept, hits / objects, 2 * hits / (kept + objects))
                for at, kept, hits in points
            ]
    return pd.DataFrame(lines, columns=[*IDENTITY, "category", "objects", *CURVE])


def lacking_classes(row: Row) -> tuple[list[str], float]:
    """The classes with objects that the model cannot name, and how much higher its AP is over the others."""
    if not (accuracy := row.accuracy):
        return [], 0
    lacking = [name for name in accuracy.unmatched_data_classes if name in accuracy.by_class]
    others = len(accuracy.by_class) - len(lacking)
    return lacking, (accuracy.metrics["ap"] or 0) * len(lacking) / max(others, 1)
