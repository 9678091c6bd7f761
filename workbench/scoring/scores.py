"""The 12 COCO metrics, from hotcoco, and the matches behind them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from hotcoco import COCO, COCOeval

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


def evaluate(dataset: Dataset, detections: Sequence[Detections], task: Task = BOXES) -> Evaluation:
    """Scores each photo's detections, whose classes are the dataset's."""
    matches, scores = _match(dataset, detections, task, for_thresholds=False)
    metrics: dict[str, float | None] = {}
    for position, name in enumerate(METRICS):
        defined = [own[position] for own in scores.values() if own[position] >= 0]
        metrics[name] = float(np.mean(defined)) if defined else None
    objects = {name: len(own.objects) for name, own in zip(scores, matches.classes, strict=True)}
    return Evaluation(metrics, {name: float(own[0]) for name, own in scores.items()}, objects, matches)


def threshold_matches(dataset: Dataset, detections: Sequence[Detections], task: Task = BOXES) -> Matches:
    """At IoU 0.5 only, which is quicker. Every detection counts, as it does on a device."""
    return _match(dataset, detections, task, for_thresholds=True)[0]


def _match(
    dataset: Dataset, detections: Sequence[Detections], task: Task, for_thresholds: bool
) -> tuple[Matches, dict[str, np.ndarray]]:
    """With the METRICS of each class that has objects. They are negative for a size that it has none of."""
    if len(detections) != len(dataset.photos):
        raise ValueError(f"There are detections for {len(detections)} photos, and {len(dataset.photos)} photos.")
    # COCO breaks ties in score by image id, so the numbers that stand in for ids keep their order.
    order = np.array(sorted(range(len(detections)), key=lambda index: _id_order(dataset.photos[index].id)))
    truths = _numbered([dataset.truths[index] for index in order])
    found = _numbered([detections[index] for index in order])
    if not np.isfinite(found).all():
        raise InputError("Some detections have a box or a score that is not a finite number.")
    classes = found[:, DETECTED_CLASS].astype(int)
    if not np.isin(classes, range(len(dataset.classes))).all():
        raise ValueError(f"Some detections have a class index outside the dataset's {len(dataset.classes)} classes.")
    found[:, 2:4] = found[:, 2:4].clip(min=0)  # COCO would excuse a false alarm of negative area.

    cap = max(1, *map(len, detections)) if for_thresholds else dataset.max_detections
    scores, matches, alarms = {}, [], [np.zeros(0)]
    # Classes are scored apart anyway, and one at a time takes a fraction of the memory.
    for index in np.union1d(truths[:, CLASS], classes).astype(int):
        own_truths, own_found = truths[truths[:, CLASS] == index], _best(found[classes == index], cap)
        if not len(own_truths):
            alarms.append(own_found[:, SCORE])
            continue
        own = _class_matches(own_truths, own_found, order, cap, task, for_thresholds)
        if not len(own.objects):
            alarms.append(own.score[own.counted[0]])
            continue
        matches.append(own)
        if not for_thresholds:
            scorer = _scorer(own_truths, own_found, cap, task)
            scorer.evaluate()
            scorer.accumulate()
            scorer.summary_lines()  # `summarize` would print them.
            scores[dataset.classes[index]] = 100 * np.array(scorer.stats)
    return Matches(dataset.key, len(order), matches, np.concatenate(alarms)), scores


def _id_order(image_id: int | str) -> tuple[int, str]:
    text = str(image_id)
    return (int(text), text) if text.removeprefix("-").isdecimal() else (0, text)


def _numbered(tables: Sequence[np.ndarray | Detections]) -> np.ndarray:
    """The rows of all the tables, each with its table's number in a last column."""
    rows = np.concatenate(list(map(np.asarray, tables)), dtype=float)
    return np.column_stack([rows, np.repeat(range(len(tables)), list(map(len, tables)))])


def _best(found: np.ndarray, cap: int) -> np.ndarray:
    """The detections of one class that count, by photo and then by falling score."""
    found = found[np.lexsort((-found[:, SCORE], found[:, -1]))]
    return found[rank(found[:, -1]) < cap]


def rank(groups: np.ndarray) -> np.ndarray:
    """Each entry's place within its group. The groups are sorted."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def _scorer(truths: np.ndarray, found: np.ndarray, cap: int, task: Task) -> COCOeval:
    """Of one class."""
    labels = COCO.from_arrays(
        images=[{"id": int(number)} for number in np.union1d(truths[:, -1], found[:, -1])],
        categories=[{"id": 1, "name": "any"}],
        image_ids=truths[:, -1].astype(int),
        category_ids=np.ones(len(truths), int),
        boxes=truths[:, :4],
        # COCO has only crowds to ignore, and a crowd excuses any box inside it. So an ignored object gets an area
        # outside every range of sizes, which excuses only the detection that matches it.
        area=np.where(truths[:, CROWD] == IGNORED, -1, truths[:, AREA]),
        iscrowd=truths[:, CROWD] == 1,
    )
    results = labels.load_res(np.column_stack([found[:, -1], found[:, : SCORE + 1], np.ones(len(found))]))
    scorer = COCOeval(labels, results, task.coco_kind)
    scorer.params.max_dets = [1, min(10, cap), cap]
    return scorer


def _class_matches(
    truths: np.ndarray, found: np.ndarray, order: np.ndarray, cap: int, task: Task, for_thresholds: bool
) -> ClassMatches:
    # Matches come as Python lists, which are slow. So they are asked for only in the photos that have this class.
    asked = np.isin(found[:, -1], truths[:, -1])
    scorer = _scorer(truths, found[asked], cap, task)
    scorer.params.area_rng = scorer.params.area_rng[:1]  # all sizes
    scorer.params.iou_thrs = scorer.params.iou_thrs[: 1 if for_thresholds else None]
    scorer.evaluate()
    photos = [photo for photo in scorer.eval_imgs if photo]
    matched = np.zeros((len(scorer.params.iou_thrs), len(found)), bool)
    counted = np.tile(found[:, 2] * found[:, 3] <= scorer.params.area_rng[0][1], (len(matched), 1))
    matched[:, asked] = np.hstack([np.array(photo["dtMatched"], bool) for photo in photos])
    counted[:, asked] = ~np.hstack([np.array(photo["dtIgnore"], bool) for photo in photos])
    ranking = np.argsort(-found[:, SCORE], kind="stable")
    return ClassMatches(
        photo=order[found[ranking, -1].astype(int)],
        score=found[ranking, SCORE],
        hit=(matched & counted)[:, ranking],
        counted=counted[:, ranking],
        objects=order[truths[truths[:, CROWD] == 0, -1].astype(int)],
    )
