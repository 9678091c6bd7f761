"""How far AP would move on other photos of the same kind, from resampling the photos."""

import math

import numpy as np
from pydantic import BaseModel, ConfigDict

from workbench.coco.scores import ClassMatches, Matches
from workbench.errors import InputError

RECALL_LEVELS = np.linspace(0, 1, 101)
CELLS_AT_ONCE = 2_000_000  # Hits times resamples. Bounds the memory for a class of any size.


class Resamples(BaseModel):
    """AP on each resample. Rows on the same dataset get the same resamples, which pairs them."""

    model_config = ConfigDict(frozen=True)

    dataset_key: str
    labelled_photos: int
    ap: float | None
    values: list[float]


def resample(matches: Matches, count: int = 1000) -> Resamples:
    random = np.random.RandomState(0)  # Unlike Generator's, its stream is the same in every version of numpy.
    weights = np.ones((matches.photos, count + 1), np.float32)
    for column in range(1, count + 1):
        weights[:, column] = np.bincount(random.randint(matches.photos, size=matches.photos), minlength=matches.photos)
    scores = weighted_ap(matches, weights)
    ap, values = scores[0], scores[1:]
    return Resamples(
        dataset_key=matches.dataset_key,
        labelled_photos=len({photo for each in matches.classes for photo in each.objects.tolist()}),
        ap=None if math.isnan(ap) else ap,
        values=values[~np.isnan(values)].round(5).tolist(),
    )


def interval(resamples: Resamples) -> tuple[float, float]:
    """The 95% interval of AP on very many such photos. NaN without boxes, and 0 to 100 from one photo."""
    if resamples.ap is None:
        return math.nan, math.nan
    low, high = _bounds(resamples.ap, np.array(resamples.values), resamples.labelled_photos)
    return max(low, 0.0), min(high, 100.0)


def difference(a: Resamples, b: Resamples) -> tuple[float, float, float]:
    """AP of `a` minus AP of `b`, and its paired 95% interval."""
    if (a.dataset_key, len(a.values)) != (b.dataset_key, len(b.values)):
        raise InputError("These rows were not scored on the same photos and resamples, so their APs cannot be paired.")
    if a.ap is None or b.ap is None:
        return math.nan, math.nan, math.nan
    if a == b:
        return 0.0, 0.0, 0.0
    low, high = _bounds(a.ap - b.ap, np.subtract(a.values, b.values), a.labelled_photos)
    return a.ap - b.ap, max(low, -100.0), min(high, 100.0)


def _bounds(estimate: float, values: np.ndarray, photos: int) -> tuple[float, float]:
    from scipy.special import stdtrit

    if photos < 2:
        return -math.inf, math.inf
    margin = stdtrit(photos - 1, 0.975) * values.std() * math.sqrt(photos / (photos - 1))
    corrected = 2 * estimate - values.mean()
    return float(min(estimate, corrected) - margin), float(max(estimate, corrected) + margin)


def weighted_ap(matches: Matches, weights: np.ndarray) -> np.ndarray:
    """AP for each column of (photos, b) weights, as if each photo were there that many times. NaN without objects."""
    total, classes = np.zeros((2, weights.shape[1]))
    for each in matches.classes:
        objects = np.bincount(each.objects, minlength=matches.photos).astype(weights.dtype) @ weights
        thresholds = zip(each.hit, each.counted, strict=True)
        total += np.mean([_ap(each, hit, counted, objects, weights) for hit, counted in thresholds], axis=0)
        classes += objects > 0
    return np.divide(100 * total, classes, out=np.full_like(total, np.nan), where=classes > 0)


def _ap(
    each: ClassMatches, hit: np.ndarray, counted: np.ndarray, objects: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """(b,) AP of one class at one IoU threshold. Precision peaks at hits, so only they are visited."""
    from scipy.sparse import csr_array

    hits = int(hit.sum())
    if not hits:
        return np.zeros(len(objects))
    photos, hit = each.photo[counted], hit[counted]
    ends = np.flatnonzero(hit) + 1
    # Row i counts, by photo, the detections after hit i - 1 up to hit i.
    stretches = csr_array((np.ones(ends[-1], weights.dtype), photos[: ends[-1]], np.r_[0, ends]), (hits, len(weights)))
    scores = []
    step = max(1, CELLS_AT_ONCE // hits)
    for start in range(0, len(objects), step):
        part = slice(start, start + step)
        found = np.cumsum(weights[photos[hit], part], axis=0, dtype=float)
        reported = np.cumsum(stretches @ weights[:, part], axis=0, dtype=float)
        precision = np.maximum.accumulate((found / np.maximum(reported, 1))[::-1])[::-1]
        levels_reached = np.searchsorted(RECALL_LEVELS, found / np.maximum(objects[part], 1), side="right")
        scores.append((precision * np.diff(levels_reached, axis=0, prepend=0)).sum(axis=0) / len(RECALL_LEVELS))
    return np.concatenate(scores)
