"""How far two sets of detections agree."""

import numpy as np
from pycocotools.mask import iou
from scipy.optimize import linear_sum_assignment


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(n, m) IoU of rows that begin x, y, width, height and end with a class; zero where the classes differ."""
    if not len(first) or not len(second):
        return np.zeros((len(first), len(second)))
    boxes = [np.array(rows[:, :4], dtype=np.float64) for rows in (first, second)]
    return iou(*boxes, [False] * len(second)) * (first[:, -1:] == second[:, -1])


def count_pairs(alike: np.ndarray) -> int:
    """The most one-to-one pairs that a boolean (n, m) table allows."""
    return int(alike[linear_sum_assignment(alike, maximize=True)].sum())


def share_reproduced(expected: np.ndarray, found: np.ndarray, best: int = 50) -> float:
    """The share of the best expected detections that have a twin. As sets: near-ties change places between runtimes."""
    expected = expected[:best]
    if not len(expected):
        return float(not len(found))
    tolerance = 0.5 + 0.005 * np.abs(expected[:, None, 2:4]).max(axis=-1)
    same_box = np.abs(expected[:, None, :4] - found[:, :4]).max(axis=-1) <= tolerance
    same_score = np.abs(expected[:, None, 4] - found[:, 4]) <= 0.005
    return count_pairs(same_box & same_score & (expected[:, None, 5] == found[:, 5])) / len(expected)
