"""Where AP would lie on very many photos of the same kind. docs/data.md gives the method and its measured coverage."""

import math

import numpy as np

from workbench.device.schema.accuracy import Resamples
from workbench.device.system.errors import InputError
from workbench.scoring.scores import ClassMatches, Matches

RECALL_LEVELS = np.linspace(0, 1, 101)
METHOD = 2
VALUES_AT_ONCE = 2_000_000  # Hits times resamples. Bounds the memory for a class of any size.


def resample(matches: Matches, count: int = 1000) -> Resamples:
    """Scores `count` random halves of the photos.

    Halves vary as much as new samples of the full size do. Draws with replacement vary a quarter too little when most
    classes are in one or two photos.
    """
    random = np.random.RandomState(0)  # Unlike Generator's, its stream is the same in every version of numpy.
    weights = np.ones((matches.photos, count + 1), np.float32)
    for column in range(1, count + 1):
        weights[random.permutation(matches.photos)[: matches.photos // 2], column] = 0
    scores = weighted_ap(matches, weights)
    ap, values = scores[0], scores[1:]
    return Resamples(
        dataset_key=matches.dataset_key,
        photos=matches.photos,
        labelled_photos=len({photo for each in matches.classes for photo in each.objects.tolist()}),
        ap=None if math.isnan(ap) else ap,
        optimism=_optimism(matches) if matches.classes else 0,
        values=values[~np.isnan(values)].round(5).tolist(),
        method=METHOD,
    )


def interval(resamples: Resamples) -> tuple[float, float]:
    """The 95% interval. It holds the measured AP, off centre. NaN without boxes, and 0 to 100 from one photo."""
    if resamples.ap is None:
        return math.nan, math.nan
    margin = _margin(np.array(resamples.values), resamples)
    if resamples.method == 1:
        centre, margin = resamples.ap - 0.75 * resamples.optimism, margin + abs(resamples.optimism) / 4
    else:  # The optimism may be off by its own size, and that error is independent of the sample's.
        centre, margin = resamples.ap - resamples.optimism, math.hypot(margin, resamples.optimism)
    low, high = min(centre - margin, resamples.ap), max(centre + margin, resamples.ap)
    return max(low, 0.0), min(high, 100.0)


def difference(a: Resamples, b: Resamples) -> tuple[float, float, float]:
    """AP of `a` minus AP of `b`, and its paired 95% interval."""
    if (a.dataset_key, len(a.values)) != (b.dataset_key, len(b.values)):
        raise InputError("These rows were not scored on the same photos and resamples, so their APs cannot be paired.")
    if a.ap is None or b.ap is None:
        return math.nan, math.nan, math.nan
    if a == b:
        return 0.0, 0.0, 0.0
    estimate, margin = a.ap - b.ap, _margin(np.subtract(a.values, b.values), a)
    # A difference has to hold both with and without the optimism, most of which cancels.
    centres = (estimate, estimate - (a.optimism - b.optimism) if a.method == b.method else estimate)
    return estimate, max(min(centres) - margin, -100.0), min(max(centres) + margin, 100.0)


def weighted_ap(matches: Matches, weights: np.ndarray) -> np.ndarray:
    """AP for each column of (photos, b) weights, as if each photo were there that many times. NaN without objects."""
    total, classes = np.zeros((2, weights.shape[1]))
    for each in matches.classes:
        objects = np.bincount(each.objects, minlength=matches.photos).astype(weights.dtype) @ weights
        total += np.mean([_threshold_ap(each, level, objects, weights) for level in range(len(each.hit))], axis=0)
        classes += objects > 0
    return np.divide(total, classes, out=np.full_like(total, np.nan), where=classes > 0)


def _margin(values: np.ndarray, resamples: Resamples) -> float:
    from scipy.special import stdtrit

    if resamples.labelled_photos < 2:
        return math.inf
    left_out = resamples.photos // 2
    error = values.std() * math.sqrt((resamples.photos - left_out) / left_out)  # The delete-d jackknife's factor.
    return float(stdtrit(resamples.labelled_photos - 1, 0.975) * error)


def _optimism(matches: Matches) -> float:
    """How much higher classes as small as these score than large ones of the same make-up.

    With few objects, a class seldom meets the false alarms that would outrank its hits, and no resample of the same
    photos shows that. So deal the cells, each one class in one photo, out among the classes several times, and compare
    a class's hands one by one with all of them together. A cell is swapped only for one with about as many objects:
    crowded cells are harder and belong to certain classes, and mixing them with lone objects doubles the estimate.
    """
    classes, photos = matches.classes, matches.photos
    ranking = np.argsort(-np.concatenate([each.score for each in classes]), kind="stable")
    cells = np.concatenate([index * photos + each.photo for index, each in enumerate(classes)])[ranking]
    hit = np.hstack([each.hit for each in classes])[:, ranking]
    counted = np.hstack([each.counted for each in classes])[:, ranking]
    objects = np.concatenate([index * photos + each.objects for index, each in enumerate(classes)])
    crowding = np.ceil(np.log2(np.bincount(objects, minlength=len(classes) * photos).clip(0.5)))

    random = np.random.RandomState(0)  # The deals depend on the boxes alone, so they too are paired between rows.
    deals = max(2, min(20, 1000 // photos))
    dealt = np.empty((len(crowding), deals), np.int32)
    for deal in dealt.T:
        deal[np.lexsort((random.rand(len(crowding)), crowding))] = np.argsort(crowding, kind="stable") // photos
    owners, object_owners, gains = dealt[cells], dealt[objects], []
    for index in range(len(classes)):
        own, hands = np.divmod(np.flatnonzero(owners == index), deals)
        hits, reported, counts = hit[:, own], counted[:, own], (object_owners == index).sum(axis=0)
        apart = [class_ap(hits[:, hands == hand], reported[:, hands == hand], n) for hand, n in enumerate(counts)]
        gains.append(np.mean(apart) - class_ap(hits, reported, counts.sum()))
    return round(float(np.mean(gains)) * deals / (deals - 1), 5)  # The hands together keep a share of the optimism.


def class_ap(hit: np.ndarray, counted: np.ndarray, objects: int) -> float:
    """Unweighted AP of one class, from its (IoU thresholds, d) matches."""
    peaks = hit.any(axis=0)
    reported = counted.cumsum(axis=1, dtype=np.int32)[:, peaks]
    return float(_area(hit[:, peaks].cumsum(axis=1).T, reported.T, objects).mean())


def _threshold_ap(each: ClassMatches, level: int, objects: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(b,) AP of one class at one IoU threshold. Precision peaks at hits, so only they are visited."""
    from scipy.sparse import csr_array

    counted = each.counted[level]
    photos, hits = each.photo[counted], np.flatnonzero(each.hit[level, counted])
    if not len(hits):
        return np.zeros(len(objects))
    # Row i counts, by photo, the detections after hit i - 1 up to hit i.
    last = hits[-1] + 1
    stretches = csr_array((np.ones(last, weights.dtype), photos[:last], np.r_[0, hits + 1]), (len(hits), len(weights)))
    scores = []
    step = max(1, VALUES_AT_ONCE // len(hits))
    for start in range(0, len(objects), step):
        part = slice(start, start + step)
        found = np.cumsum(weights[photos[hits], part], axis=0, dtype=float)
        reported = np.cumsum(stretches @ weights[:, part], axis=0, dtype=float)
        scores.append(_area(found, reported, objects[part]))
    return np.concatenate(scores)


def _area(found: np.ndarray, reported: np.ndarray, objects: np.ndarray | int) -> np.ndarray:
    """COCO's 101-point AP for each column of running counts of hits and of detections."""
    precision = np.maximum.accumulate((found / np.maximum(reported, 1))[::-1])[::-1]
    levels_reached = np.searchsorted(RECALL_LEVELS, found / np.maximum(objects, 1), side="right")
    return 100 * (precision * np.diff(levels_reached, axis=0, prepend=0)).sum(axis=0) / len(RECALL_LEVELS)
