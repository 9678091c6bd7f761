"""The six kinds of mistake of TIDE (Bolya et al., 2020), and the AP50 that mending each would gain."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from workbench.datasets.annotations import CLASS, CROWD, IGNORED
from workbench.datasets.dataset import Dataset
from workbench.device.schema.accuracy import Confusion, Errors
from workbench.processing.boxes import Detections
from workbench.scoring.agreement import box_overlaps
from workbench.scoring.bootstrap import class_ap

KINDS = ("class", "box", "both", "duplicate", "background", "missed")
WRONG_CLASS, LOOSE_BOX, BOTH, DUPLICATE, BACKGROUND, MISSED, HIT = range(7)
FINDS, TOUCHES = 0.5, 0.1  # IoU
CONFUSIONS = 5


class Sorted(NamedTuple):
    """What became of one photo's d detections, best first, and of its n labels."""

    kinds: np.ndarray  # (d,)
    objects: np.ndarray  # (d,) the label that each finds or comes nearest to, or -1
    excused: np.ndarray  # (d,) it lies in a crowd or on an ignored object, and does not count
    found: np.ndarray  # (n,)
    missed: np.ndarray  # (n,) an object that nothing finds, not even under another class or with a loose box


def sort_mistakes(labels: np.ndarray, detections: Detections) -> Sorted:
    """`labels` is (n, 7), as a dataset holds them. A detection's kind does not depend on any fainter one."""
    real, count = labels[:, CROWD] == 0, len(detections)
    table, same = box_overlaps(detections.boxes, labels[:, :4]), detections.classes[:, None] == labels[:, CLASS]
    inside = np.where(labels[:, CROWD] == IGNORED, table, box_overlaps(detections.boxes, labels[:, :4], crowds=True))
    table = np.column_stack([table * real, np.zeros(count)])  # so that a photo without objects has a column too
    same = np.column_stack([same, np.zeros(count, bool)])
    own, other = table * same, table * ~same

    kinds, objects, found = np.full(count, BOTH), table.argmax(axis=1), np.zeros(len(labels) + 1, bool)
    for kind, applies, nearest in [  # later ones overrule earlier ones
        (BACKGROUND, table.max(axis=1) <= TOUCHES, np.full(count, -1)),
        (DUPLICATE, own.max(axis=1) >= FINDS, own.argmax(axis=1)),
        (WRONG_CLASS, other.max(axis=1) >= FINDS, other.argmax(axis=1)),
        (LOOSE_BOX, (own.max(axis=1) >= TOUCHES) & (own.max(axis=1) < FINDS), own.argmax(axis=1)),
    ]:
        kinds[applies], objects[applies] = kind, nearest[applies]
    for row in np.flatnonzero(own.max(axis=1) >= FINDS):
        if (free := own[row] * ~found).max() >= FINDS:
            kinds[row], objects[row], found[free.argmax()] = HIT, free.argmax(), True
    excused = (kinds != HIT) & ((inside >= FINDS) & same[:, :-1] & ~real).any(axis=1)
    missed = real & ~found[:-1]
    missed[objects[np.isin(kinds, [WRONG_CLASS, LOOSE_BOX])]] = False
    return Sorted(kinds, objects, excused, found[:-1], missed)


def summarise(dataset: Dataset, detections: Sequence[Detections], threshold: float) -> Errors | None:
    """Costs are over all scores, as AP is. Confusions are counted from `threshold` up."""
    lines, objects, missed = [], Counter[int](), Counter[int]()
    for labels, found in zip(dataset.truths, detections, strict=True):
        # TIDE keeps so many of a photo's detections, whatever their class. A fuller photo keeps one for each label.
        found = found[np.argsort(-found.scores, kind="stable")[: max(dataset.max_detections, len(labels))]]
        own, classes = sort_mistakes(labels, found), labels[:, CLASS].astype(int)
        objects.update(classes[labels[:, CROWD] == 0].tolist())
        missed.update(classes[own.missed].tolist())
        # Of the near misses of an object that nothing finds, the best would be a hit once it was mended.
        near = np.flatnonzero(np.isin(own.kinds, [WRONG_CLASS, LOOSE_BOX]) & ~np.append(own.found, True)[own.objects])
        mendable = np.isin(range(len(found)), near[np.unique(own.objects[near], return_index=True)[1]])
        true_classes = np.append(classes, -1)[own.objects]
        lines.append(
            np.array([found.scores, found.classes, true_classes, own.kinds, own.excused, mendable], np.float32)
        )
    if not objects:
        return None
    table = np.hstack(lines)
    scores, classes, true_classes, kinds, excused, mendable = table[:, np.argsort(-table[0], kind="stable")]
    counted, hit = excused == 0, kinds == HIT
    before = _ap50(classes, hit, counted, objects)
    costs = {}
    for kind, name in enumerate(KINDS[:MISSED]):
        mended = (kinds == kind) & (mendable == 1)
        after = _ap50(
            np.where(mended, true_classes, classes), hit | mended, (counted & (kinds != kind)) | mended, objects
        )
        costs[name] = after - before
    not_missed = {index: count - missed[index] for index, count in objects.items()}
    costs["missed"] = _ap50(classes, hit, counted, not_missed) - before
    confused = (kinds == WRONG_CLASS) & counted & (scores >= threshold)
    pairs = Counter(
        zip(true_classes[confused].astype(int).tolist(), classes[confused].astype(int).tolist(), strict=True)
    )
    return Errors(
        costs={name: round(max(cost, 0), 4) for name, cost in costs.items()},
        confusions=[
            Confusion(category=dataset.classes[truth], predicted=dataset.classes[guess], count=count)
            for (truth, guess), count in pairs.most_common(CONFUSIONS)
        ],
    )


def _ap50(classes: np.ndarray, hit: np.ndarray, counted: np.ndarray, objects: Mapping[int, int]) -> float:
    """From all detections by falling score. As in TIDE, a class that is left only false alarms scores 0."""
    aps = []
    for index, count in objects.items():
        own = classes == index
        if count:
            aps.append(class_ap(hit[None, own], counted[None, own], count))
        elif counted[own].any():
            aps.append(0)
    return float(np.mean(aps or [100]))
