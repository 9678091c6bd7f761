"""Greedy non-maximum suppression, with torchvision's results."""

import numpy as np

from workbench.processing.inputs import opencv

CLASS_GAP = 1e6  # Each class is moved this far from the one before, so that its boxes cover no other's.


def suppress(corners: np.ndarray, classes: np.ndarray, iou: float, most: int) -> np.ndarray:
    """Indices of the first `most` boxes that no better one of their class covers. `corners` is (n, 4), best first."""
    boxes = np.concatenate([corners[:, :2], np.maximum(corners[:, 2:] - corners[:, :2], 0)], 1, dtype=float)
    boxes[:, 0] += CLASS_GAP * classes
    count = 4 * most  # OpenCV does not stop once it has enough, so it first gets only the best.
    while True:
        best = boxes[:count].tolist()
        kept = opencv().dnn.NMSBoxes(best, range(len(best), 0, -1), 0, iou)
        if len(kept) >= most or count >= len(boxes):
            return np.array(kept[:most], int)
        count *= 2
