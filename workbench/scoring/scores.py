"""The 12 COCO metrics, from pycocotools, and the matches behind them."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from workbench.datasets.annotations import AREA, CLASS, CROWD, IGNORED
from workbench.datasets.dataset import Dataset
from workbench.device.system.errors import InputError
from workbench.processing.boxes import BOXES, Detections, Task

METRICS = (
    "ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large",
    "ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large",
)  # fmt: skip
SCORE, DETECTED_CLASS = 4, 5


@dataclass(frozen=True)
class ClassMatches:
    """What became of one class's d detections, best score first, at each of the 10 IoU thresholds."""

    photo: np.ndarray  # (d,) index of each detection's photo
    score: np.ndarray  # (d,)
    hit: np.ndarray  # (10, d) it found an object
    counted: np.ndarray  # (10, d) it is a hit or a false alarm, and not inside a crowd
    objects: np.ndarray  # (n,) index of each true object's photo


@dataclass(frozen=True)
class Matches:
    dataset_key: str
    photos: int
    classes: list[ClassMatches]  # Those that have objects.
    other_alarms: np.ndarray = field(default_factory=lambda: np.zeros(0))  # The scores of the other classes' boxes.


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float | None]  # 0 to 100, or None where there is no object to find.
    by_class: dict[str, float]
    objects: dict[str, int]  # In each class of `by_class`.
    matches: Matches


def evaluate(
    dataset: Dataset, detections: Sequence[Detections], task: Task = BOXES, *, for_thresholds: bool = False
) -> Evaluation:
    """Scores each photo's detections, whose classes are the dataset's.

    `for_thresholds` gives only the matches at IoU 0.5, which is quicker, and counts every detection, as a device does.
    """
    if len(detections) != len(dataset.photos):
        raise ValueError(f"There are detections for {len(detections)} photos, and {len(dataset.photos)} photos.")
    # pycocotools breaks ties in score by image id, so the numbers that stand in for ids keep their order.
    order = np.array(sorted(range(len(detections)), key=lambda index: _id_order(dataset.photos[index].id)))
    truths = _numbered([dataset.truths[index] for index in order], columns=7)
    found = _numbered([np.asarray(detections[index]) for index in order], columns=6)
    if not np.isfinite(found).all():
        raise InputError("Some detections have a box or a score that is not a finite number.")
    if not np.isin(found[:, DETECTED_CLASS], range(len(dataset.classes))).all():
        raise ValueError(f"Some detections have a class index outside the dataset's {len(dataset.classes)} classes.")
    found[:, 2:4] = found[:, 2:4].clip(min=0)  # pycocotools would excuse a false alarm of negative area.

    cap = max(1, *map(len, detections)) if for_thresholds else dataset.max_detections
    by_class, objects, matches, precision, recall, alarms = {}, {}, [], [], [], [np.zeros(0)]
    # Classes are scored apart anyway, and one at a time takes a fraction of the memory.
    for index in np.union1d(truths[:, CLASS], found[:, DETECTED_CLASS]).astype(int):
        own_truths, own_found = truths[truths[:, CLASS] == index], _best(found[found[:, DETECTED_CLASS] == index], cap)
        if not len(own_truths):
            alarms.append(own_found[:, SCORE])
            continue
        scored = _score_class(own_truths, own_found, cap, task, for_thresholds)
        own = _class_matches(scored, own_truths, own_found, order)
        if not len(own.objects):
            alarms.append(own.score[own.counted[0]])
            continue
        precision.append(scored.eval["precision"])
        recall.append(scored.eval["recall"])
        by_class[dataset.classes[index]] = 100 * float(precision[-1][:, :, 0, 0, -1].mean())
        objects[dataset.classes[index]] = len(own.objects)
        matches.append(own)
    matched = Matches(dataset.key, len(order), matches, np.concatenate(alarms))
    return Evaluation({} if for_thresholds else _summarise(precision, recall, task), by_class, objects, matched)


def _id_order(image_id: int | str) -> tuple[int, str]:
    text = str(image_id)
    return (int(text), text) if text.removeprefix("-").isdecimal() else (0, text)


def _numbered(arrays: Sequence[np.ndarray], columns: int) -> np.ndarray:
    """The rows of all the arrays, each with its array's number in a last column."""
    rows = np.concatenate([np.reshape(array, (len(array), columns)) for array in arrays], dtype=float)
    return np.column_stack([rows, np.repeat(range(len(arrays)), [len(array) for array in arrays])])


def _best(found: np.ndarray, cap: int) -> np.ndarray:
    """The detections of one class that count, by photo and then by falling score."""
    found = found[np.lexsort((-found[:, SCORE], found[:, -1]))]
    return found[_rank(found[:, -1]) < cap]


def _rank(groups: np.ndarray) -> np.ndarray:
    """Each entry's place within its group. The groups are sorted."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def _score_class(truths: np.ndarray, found: np.ndarray, cap: int, task: Task, for_thresholds: bool) -> COCOeval:
    # pycocotools spends its time per image, and most photos hold only false alarms of a class. Those between two
    # photos with boxes are packed into full images. They keep their order, so none of the 12 metrics changes.
    labelled = np.unique(truths[:, -1])
    stretch = np.searchsorted(labelled, found[:, -1], "left") + np.searchsorted(labelled, found[:, -1], "right")
    found_in = stretch * (len(found) + 1) + _rank(stretch) // cap
    truths_in = (2 * np.searchsorted(labelled, truths[:, -1]) + 1) * (len(found) + 1)
    images = np.union1d(truths_in, found_in).tolist()
    # pycocotools overwrites `ignore` with `iscrowd`, and a crowd excuses any box inside it. So an ignored object gets
    # an area outside every range of sizes, which excuses only the detection that matches it.
    areas = np.where(truths[:, CROWD] == IGNORED, -1, truths[:, AREA])
    with redirect_stdout(io.StringIO()):
        scored = COCOeval(
            _coco(images, image_id=truths_in, bbox=truths[:, :4], area=areas, iscrowd=truths[:, CROWD] == 1),
            _coco(images, image_id=found_in, bbox=found[:, :4], area=found[:, 2] * found[:, 3], score=found[:, SCORE]),
            task.coco_kind,
        )
        scored.params.maxDets = [1, min(10, cap), cap]
        if for_thresholds:
            scored.params.iouThrs, scored.params.areaRng = scored.params.iouThrs[:1], scored.params.areaRng[:1]
        scored.evaluate()
        scored.accumulate()
    return scored


def _coco(images: list[int], **columns: np.ndarray) -> Any:
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    annotations = [
        dict(zip(columns, row, strict=True), id=number, category_id=1)
        for number, row in enumerate(rows, start=1)  # pycocotools takes a match with id 0 for a miss.
    ]
    coco: Any = COCO()
    coco.dataset = {"images": [{"id": each} for each in images], "categories": [{"id": 1}], "annotations": annotations}
    coco.createIndex()
    return coco


def _class_matches(scored: Any, truths: np.ndarray, found: np.ndarray, order: np.ndarray) -> ClassMatches:
    results = scored.evalImgs[: len(scored.params.imgIds)]  # The first range of areas is "all".
    found = found[[number - 1 for result in results for number in result["dtIds"]]]
    ranking = np.argsort(-found[:, SCORE], kind="stable")
    matched = np.hstack([result["dtMatches"] > 0 for result in results])[:, ranking]
    counted = ~np.hstack([result["dtIgnore"] for result in results])[:, ranking]
    return ClassMatches(
        photo=order[found[ranking, -1].astype(int)],
        score=found[ranking, SCORE],
        hit=matched & counted,
        counted=counted,
        objects=order[truths[truths[:, CROWD] == 0, -1].astype(int)],
    )


def _summarise(precision: list[np.ndarray], recall: list[np.ndarray], task: Task) -> dict[str, float | None]:
    if not precision:
        return dict.fromkeys(METRICS)
    whole: Any = COCOeval(iouType=task.coco_kind)  # It takes the last of the three caps for 100, whatever that was.
    whole.eval = {"precision": np.concatenate(precision, axis=2), "recall": np.concatenate(recall, axis=1)}
    with redirect_stdout(io.StringIO()):
        whole.summarize()
    return {name: 100 * float(value) if value >= 0 else None for name, value in zip(METRICS, whole.stats, strict=True)}
