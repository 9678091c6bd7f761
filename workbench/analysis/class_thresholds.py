"""A confidence threshold for each class, at which it reaches a given precision or recall."""

from typing import NamedTuple

import numpy as np

from workbench.analysis.options import Limits
from workbench.analysis.wording import counted
from workbench.device.schema.accuracy import Accuracy
from workbench.device.system.errors import InputError

ENOUGH_OBJECTS = 20


class ClassThreshold(NamedTuple):
    category: str
    objects: int
    threshold: float
    precision: float | None  # None where it keeps nothing, or the class is not in these photos
    recall: float | None
    doubt: str


class Target(NamedTuple):
    measure: str  # precision or recall
    value: float

    @classmethod
    def of(cls, limits: Limits) -> "Target | None":
        if limits.min_precision is not None:
            return cls("precision", limits.min_precision)
        return None if limits.min_recall is None else cls("recall", limits.min_recall)

    def __str__(self) -> str:
        return f"a {self.measure} of at least {self.value:g}"


def pooled_threshold(accuracy: Accuracy, target: Target) -> float:
    """For the classes of which the photos tell too little."""
    if not (accuracy.class_curves and accuracy.curve):
        raise InputError("This row found nothing, or is from a release that kept no curves by class. Sweep again.")
    curve, objects = accuracy.curve, sum(accuracy.objects.values())
    precision, recall = np.array(curve.precision[::-1]), np.array(curve.recall[::-1])
    kept = np.maximum(recall * objects / precision.clip(min=1e-9), 1)
    return curve.threshold[::-1][_point(precision, recall, kept, objects, target)]


def class_thresholds(accuracy: Accuracy, target: Target) -> list[ClassThreshold]:
    pooled, lines = pooled_threshold(accuracy, target), []
    for category in dict.fromkeys(accuracy.class_of_slot.values()):
        curve, objects = accuracy.class_curves.get(category), accuracy.objects.get(category, 0)
        doubt = f"has too few objects to tell ({objects})" if objects < ENOUGH_OBJECTS else ""
        if not (curve and curve.threshold):
            recall = 0 if objects else None
            lines.append(ClassThreshold(category, objects, pooled, None, recall, doubt or "is never found"))
            continue
        kept, hits = np.array(curve.kept), np.array(curve.hits)
        precisions, recalls = hits / kept, hits / objects
        point = _point(precisions, recalls, kept, objects, target)
        line = ClassThreshold(category, objects, curve.threshold[point], precisions[point], recalls[point], doubt)
        if (reached := getattr(line, target.measure)) < target.value:
            line = line._replace(doubt=" and ".join(filter(None, [f"reaches only {reached:.2f}", doubt])))
        if doubt and (pooled > line.threshold) == (target.measure == "precision"):  # the safer of the two
            line = line._replace(threshold=pooled, precision=None, recall=None)
        lines.append(line)
    return lines


def _point(precision: np.ndarray, recall: np.ndarray, kept: np.ndarray, objects: int, target: Target) -> int:
    """Along falling thresholds: the one that meets the target and gives most of the other measure.

    It meets it by a standard error where it can, since a threshold that only just does so here fails on other photos.
    Where none meets it, it is the nearest.
    """
    values, count = (precision, kept) if target.measure == "precision" else (recall, objects)
    other = recall if target.measure == "precision" else precision
    for lowest in (values - np.sqrt(values * (1 - values) / count), values):
        if len(meeting := np.flatnonzero(lowest >= target.value)):
            return int(meeting[other[meeting].argmax()])
    return int(np.lexsort((other, values))[-1])


def doubts(lines: list[ClassThreshold], most: int = 100) -> str:
    named = [f"{line.category} {line.doubt}, and got {line.threshold:.7g}" for line in lines if line.doubt]
    more = f"; and {counted(len(named) - most, 'more class', 'more classes')}" if len(named) > most else ""
    return f"{'; '.join(named[:most])}{more}." if named else ""
