"""A program's outputs as detections in the photo's own pixels."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from workbench.processing.geometry import place
from workbench.processing.nms import suppress
from workbench.schema.detections import Detections
from workbench.schema.manifest import Processing
from workbench.system.errors import InputError, unknown

# Ultralytics validates with these.
YOLO_MIN_SCORE = 0.001
YOLO_NMS_IOU = 0.7
YOLO_MAX_CANDIDATES = 30_000

Candidates = tuple[np.ndarray, np.ndarray, np.ndarray]  # boxes (n, 4), scores (n,), class slots (n,)


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """Indices of the highest scores, best first."""
    kept = np.sort(np.argpartition(-scores, count)[:count]) if len(scores) > count else np.arange(len(scores))
    return kept[np.argsort(-scores[kept], kind="stable")]


def _softmax(processing: Processing, boxes: np.ndarray, logits: np.ndarray) -> Candidates:
    """(queries, 4), (queries, classes + 1): one class for each query; the last slot means "no object"."""
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return boxes, odds[:, :-1].max(axis=-1) / odds.sum(axis=-1), odds[:, :-1].argmax(axis=-1)


def _sigmoid(processing: Processing, boxes: np.ndarray, logits: np.ndarray) -> Candidates:
    """(queries, 4), (queries, classes): the best pairs of query and class."""
    queries, slots = np.divmod(_best(logits.ravel(), processing.top_k), logits.shape[1])
    return boxes[queries], np.exp(-np.logaddexp(0, -logits[queries, slots])), slots


def _yolo_raw(processing: Processing, grid: np.ndarray) -> Candidates:
    """(4 + classes, anchors): every likely pair of anchor and class, thinned by NMS within each class."""
    slots, anchors = np.divmod(np.flatnonzero(grid[4:] > YOLO_MIN_SCORE), grid.shape[1])
    likely = _best(grid[4 + slots, anchors], YOLO_MAX_CANDIDATES)
    slots, anchors = slots[likely], anchors[likely]
    boxes, scores = grid[:4, anchors].T, grid[4 + slots, anchors]
    corners = _corners(boxes, processing.box_format or "cxcywh")
    kept = suppress(corners, slots, YOLO_NMS_IOU, processing.top_k)
    return boxes[kept], scores[kept], slots[kept]


def _listed(processing: Processing, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> Candidates:
    """(n, 4), (n,), (n,), padded with zero scores."""
    if np.any(labels != np.round(labels)):
        raise InputError("The output taken for class labels holds fractions. Check `outputs` in the manifest.")
    real = scores > 0
    return boxes[real], scores[real], labels[real]


def _yolo_end_to_end(processing: Processing, rows: np.ndarray) -> Candidates:
    """(n, 6): box, score, class."""
    return _listed(processing, rows[:, :4], rows[:, 4], rows[:, 5])


class _Decoder(NamedTuple):
    select: Callable[..., Candidates]
    shapes: tuple[tuple[int | None, ...], ...]  # of the outputs that it takes, without the batch
    box_format: str
    box_units: str


DECODERS = {
    "softmax": _Decoder(_softmax, ((None, 4), (None, None)), "cxcywh", "fraction"),
    "sigmoid": _Decoder(_sigmoid, ((None, 4), (None, None)), "cxcywh", "fraction"),
    "yolo-raw": _Decoder(_yolo_raw, ((None, None),), "cxcywh", "pixel"),
    "yolo-end-to-end": _Decoder(_yolo_end_to_end, ((None, 6),), "xyxy", "pixel"),
    "boxes-scores-labels": _Decoder(_listed, ((None, 4), (None,), (None,)), "xyxy", "pixel"),
}


def chosen_outputs(shapes: Sequence[Sequence[int | None]], processing: Processing) -> Sequence[int]:
    """Positions of the outputs that the decoder reads. Raises InputError if their shapes do not suit it."""
    if processing.decoder not in DECODERS:
        raise unknown("decoder", processing.decoder, DECODERS)
    needed = DECODERS[processing.decoder].shapes
    positions = processing.outputs or range(len(needed))

    def fits(shape: Sequence[int | None], pattern: Sequence[int | None]) -> bool:
        if len(shape) == len(pattern) + 1 and shape[0] in (1, None):
            shape = shape[1:]
        return len(shape) == len(pattern) and all(None in pair or pair[0] == pair[1] for pair in zip(shape, pattern))  # noqa: B905

    if len(positions) != len(needed) or not all(
        position < len(shapes) and fits(shapes[position], pattern)
        for position, pattern in zip(positions, needed, strict=True)
    ):
        raise InputError(
            f"The {processing.decoder} decoder reads outputs shaped {list(needed)}, and the model gives "
            f"{list(map(tuple, shapes))}. Check `decoder` and `outputs` in the manifest.".replace("None", "n")
        )
    return positions


def postprocess(outputs: Sequence[np.ndarray], photo_size: tuple[int, int], processing: Processing) -> Detections:
    """Best first, with the model's own class slots."""
    positions = chosen_outputs([output.shape for output in outputs], processing)
    decoder = DECODERS[processing.decoder]
    arrays = [
        outputs[position].astype(np.float32, copy=False).reshape(outputs[position].shape[-len(pattern) :])
        for position, pattern in zip(positions, decoder.shapes, strict=True)
    ]
    if any(np.isnan(array).any() for array in arrays):
        raise ValueError("The model's outputs hold NaN.")
    boxes, scores, slots = decoder.select(processing, *arrays)
    best = _best(scores, processing.top_k)

    corners = _corners(boxes[best], processing.box_format or decoder.box_format).reshape(-1, 2, 2)
    if (processing.box_units or decoder.box_units) == "fraction":
        corners = corners * processing.size[::-1]
    inner, (height, width) = place(photo_size, processing), photo_size
    corners = (corners - (inner.left, inner.top)) * (width / inner.width, height / inner.height)
    if processing.clip:
        corners = corners.clip(0, (width, height))
    boxes = np.hstack([corners[:, 0], corners[:, 1] - corners[:, 0]])
    return Detections(boxes.astype(np.float32), scores[best], slots[best].astype(int))


def _corners(boxes: np.ndarray, box_format: str) -> np.ndarray:
    first, second = boxes[:, :2], boxes[:, 2:]
    if box_format == "cxcywh":
        return np.hstack([first - second / 2, first + second / 2])
    if box_format == "xywh":
        return np.hstack([first, first + second])
    return boxes[:, [1, 0, 3, 2]] if box_format == "yxyx" else boxes
