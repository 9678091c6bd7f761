"""How far two sets of detections agree."""

import numpy as np
from hotcoco.primitives import bbox_iou, lsap

from workbench.processing.boxes import Detections


def box_overlaps(first: np.ndarray, second: np.ndarray, crowds: bool = False) -> np.ndarray:
    """(n, m) IoU or, if the second are crowds, the share of each first box that lies inside them."""
    return np.fmax(bbox_iou(first, second, [crowds] * len(second)), 0)  # A broken model's NaN overlaps nothing.


def overlaps(first: Detections, second: Detections) -> np.ndarray:
    """(n, m) IoU; zero where the classes differ."""
    return box_overlaps(first.boxes, second.boxes) * (first.classes[:, None] == second.classes)


def count_pairs(alike: np.ndarray) -> int:
    """The most one-to-one pairs that a boolean (n, m) table allows."""
    return int(alike[lsap(alike.astype(float), maximize=True)].sum())


def share_reproduced(expected: Detections, found: Detections, best: int = 50) -> float:
    """The share of the best expected detections that have a twin. As sets: near-ties change places between runtimes."""
    expected = expected[:best]
    if not len(expected):
        return float(not len(found))
    tolerance = 0.5 + 0.005 * np.abs(expected.boxes[:, None, 2:]).max(axis=-1)
    same_box = np.abs(expected.boxes[:, None] - found.boxes).max(axis=-1) <= tolerance
    same_score = np.abs(expected.scores[:, None] - found.scores) <= 0.005
    return count_pairs(same_box & same_score & (expected.classes[:, None] == found.classes)) / len(expected)
