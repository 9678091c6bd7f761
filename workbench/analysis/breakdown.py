"""What lies behind a row's AP: its classes, and precision and recall at each threshold."""

from collections.abc import Iterator

import pandas as pd

from workbench.analysis.frame import as_runs, record_of
from workbench.schema.accuracy import Accuracy
from workbench.schema.row_id import IDENTITY, RowId

CURVE = ["threshold", "threshold_precision", "threshold_recall", "f1"]


def class_ap(runs: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """A line for each scored row and class: its `category`, `ap`, and number of `objects`, if that was recorded."""
    lines = [
        (*names, category, ap, accuracy.objects.get(category))
        for names, accuracy in _scored(runs)
        for category, ap in accuracy.by_class.items()
    ]
    return pd.DataFrame(lines, columns=[*IDENTITY, "category", "ap", "objects"]).astype({"objects": "Int64"})


def threshold_curve(runs: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """A line for each scored row and confidence `threshold`: its precision, recall and F1 at IoU 0.5, from 0 to 1."""
    lines = [
        (*names, threshold, precision, recall, 2 * precision * recall / (precision + recall or 1))
        for names, accuracy in _scored(runs)
        if (curve := accuracy.curve)
        for threshold, precision, recall in zip(curve.threshold, curve.precision, curve.recall, strict=True)
    ]
    return pd.DataFrame(lines, columns=[*IDENTITY, *CURVE])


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
