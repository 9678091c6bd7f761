"""Greedy non-maximum suppression, with torchvision's results."""

import numpy as np

BLOCK = 128  # boxes that are compared at once


def suppress(corners: np.ndarray, classes: np.ndarray, iou: float, most: int) -> np.ndarray:
    """Indices of the first `most` boxes that no better one of their class covers. `corners` is (n, 4), best first."""
    left, top, right, bottom = np.ascontiguousarray(corners.T, np.float32)
    areas = (right - left) * (bottom - top)

    def covers(better: np.ndarray, worse: np.ndarray) -> np.ndarray:
        """A table with a line for each of the first indices, and a column for each of the second."""
        better = better[:, None]
        width = np.minimum(right[better], right[worse]) - np.maximum(left[better], left[worse])
        height = np.minimum(bottom[better], bottom[worse]) - np.maximum(top[better], top[worse])
        shared = np.maximum(width, 0) * np.maximum(height, 0)
        return (shared > iou * (areas[better] + areas[worse] - shared)) & (classes[better] == classes[worse])

    kept = np.zeros(0, int)
    for start in range(0, len(corners), BLOCK):
        block = np.arange(start, min(start + BLOCK, len(corners)))
        block = block[~covers(kept, block).any(axis=0)]
        covers_later = np.triu(covers(block, block), 1)
        alive = np.ones(len(block), bool)
        for box in np.flatnonzero(covers_later.any(axis=1)):
            if alive[box]:  # If A covers B and B covers C, then C stays: B is gone before its turn.
                alive[covers_later[box]] = False
        kept = np.concatenate([kept, block[alive]])
        if len(kept) >= most:
            break
    return kept[:most]
