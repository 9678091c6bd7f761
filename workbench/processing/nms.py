"""Greedy non-maximum suppression, with torchvision's results."""

from typing import Any

import numpy as np

BLOCK = 128


def suppress(corners: np.ndarray, classes: np.ndarray, iou: float, most: int) -> np.ndarray:
    """Indices of the first `most` boxes that no better one of their class covers. `corners` is (n, 4), best first."""
    columns = np.vstack([corners.T, np.prod(corners[:, 2:] - corners[:, :2], axis=1), classes], dtype=np.float32)

    def covers(better: np.ndarray, worse: np.ndarray) -> np.ndarray:
        a, b = columns[:, better, None], columns[:, worse]
        width, height = (np.minimum(a[axis + 2], b[axis + 2]) - np.maximum(a[axis], b[axis]) for axis in (0, 1))
        shared = np.maximum(width, 0) * np.maximum(height, 0)
        return (shared > iou * (a[4] + b[4] - shared)) & (a[5] == b[5])

    kept = np.zeros(0, int)
    for start in range(0, len(corners), BLOCK):
        block = np.arange(start, min(start + BLOCK, len(corners)))
        block = block[~covers(kept, block).any(axis=0)]
        within = np.triu(covers(block, block), 1)
        alive: Any = np.ones(len(block), bool)
        # A box that is suppressed suppresses nothing, so repeat until that has settled.
        while not np.array_equal(alive, alive := ~within[alive].any(axis=0)):
            pass
        if len(kept := np.concatenate([kept, block[alive]])) >= most:
            break
    return kept[:most]
