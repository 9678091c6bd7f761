"""What lies behind a row's AP: its classes, and precision and recall at each threshold."""

from collections.abc import Iterator

import pandas as pd

from workbench.analysis.frame import as_runs, record_of
from workbench.device.schema.accuracy import Accuracy
from workbench.device.schema.row import IDENTITY, RowId
from workbench.device.system.errors import InputError

CURVE = ["threshold", "threshold_precision", "threshold_recall", "f1"]


def class_ap(runs: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """A line for each scored row and class: its `category`, `ap`, and number of `objects`, if that was recorded."""
    lines = [
        (*names, category, ap, accuracy.objects.get(category))
        for names, accuracy in _scored(runs)
        for category, ap in accuracy.by_class.items()
    ]
    return pd.DataFrame(lines, columns=[*IDENTITY, "category", "ap", "objects"]).astype({"objects": "Int64"})


def threshold_curve(runs: pd.DataFrame | pd.Series, *, by_class: bool = False) -> pd.DataFrame:
    """A line for each scored row and confidence `threshold`: its precision, recall and F1 at IoU 0.5, from 0 to 1.

    by_class: A curve for each `category`, with its number of `objects`, in place of one for all classes pooled.
    """
    if by_class:
        return _class_curves(runs)
    lines = [
        (*names, threshold, precision, recall, 2 * precision * recall / (precision + recall or 1))
        for names, accuracy in _scored(runs)
        if (curve := accuracy.curve)
        for threshold, precision, recall in zip(curve.threshold, curve.precision, curve.recall, strict=True)
    ]
    return pd.DataFrame(lines, columns=[*IDENTITY, *CURVE])


def _class_curves(runs: pd.DataFrame | pd.Series) -> pd.DataFrame:
    lines = []
    for names, accuracy in _scored(runs):
        if accuracy.by_class and not accuracy.class_curves:
            raise InputError(
                f"The record of {names.model} is from a release that kept no curves by class. Sweep again."
            )
        for category, curve in accuracy.class_curves.items():
            objects = accuracy.objects[category]
            points = reversed(list(zip(curve.threshold, curve.kept, curve.hits, strict=True)))
            lines += [
                (*names, category, objects, at, hits / kept, hits / objects, 2 * hits / (kept + objects))
                for at, kept, hits in points
            ]
    return pd.DataFrame(lines, columns=[*IDENTITY, "category", "objects", *CURVE])


def lacking_classes(accuracy: Accuracy) -> tuple[list[str], float]:
    """The classes with objects that the model cannot name, and how much higher its AP is over the others."""
    lacking = [name for name in accuracy.unmatched_data_classes if name in accuracy.by_class]
    others = len(accuracy.by_class) - len(lacking)
    return lacking, (accuracy.metrics["ap"] or 0) * len(lacking) / max(others, 1)


def on_smoke_set(accuracy: Accuracy | None) -> bool:
    return accuracy is not None and accuracy.smoke_set


def _scored(runs: pd.DataFrame | pd.Series) -> Iterator[tuple[RowId, Accuracy]]:
    for row in as_runs(runs).itertuples():
        if accuracy := record_of(row).accuracy:
            yield RowId.of(row), accuracy
