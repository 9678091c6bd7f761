"""OpenCV, and the two kinds of bilinear resize that makers use."""

import functools
import sys
from typing import Any

import numpy as np
from PIL import Image

LARGE_PHOTO = 900_000  # pixels: 720p and up


@functools.cache
def opencv() -> Any:
    """Imported on first use, which most processes never get to.

    Its number of threads holds for the whole process, so a program that has imported it keeps its own. Otherwise it
    gets one: a resize takes a millisecond, and a second pool would compete with the model's.
    """
    is_ours = "cv2" not in sys.modules
    import cv2

    if is_ours:
        cv2.setNumThreads(1)
    return cv2


def resize(pixels: np.ndarray, target: np.ndarray, antialias: bool) -> None:
    """Fill `target`. Without antialiasing, each point comes from its four neighbours alone, as in YOLO and RF-DETR."""
    height, width = target.shape[:2]
    if antialias and pixels.shape[0] * pixels.shape[1] < LARGE_PHOTO:  # exactly as transformers resizes
        target[:] = Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)
    else:
        opencv().resize(_smoothed(pixels, height, width) if antialias else pixels, (width, height), target)


def _smoothed(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Blurred so that a plain resize then spreads each pixel as far as an antialiased one, which OpenCV lacks.

    Pillow would take seven times as long. The variances of successive filters add up, and its triangle has scale² / 6.
    """
    cv2, wanted = opencv(), np.array([width, height])
    sides = np.array(pixels.shape[1::-1])
    variances = np.where(sides > wanted, (sides / wanted) ** 2 / 6, 0)
    while all(sides >= 2 * wanted) and not any(sides % 2):  # The mean of four pixels is quick, and leaves less to blur.
        sides, variances = sides // 2, (variances - 1 / 4) / 4
        pixels = cv2.resize(pixels, sides.tolist())
    variances -= np.where(sides == wanted, 0, 1 / 6)  # what the plain resize adds
    return cv2.sepFilter2D(pixels, -1, *map(_kernel, variances.clip(min=0)))


def _kernel(variance: float) -> np.ndarray:
    if variance <= 2 / 3:  # which is as far as three weights reach
        return np.array([variance / 2, 1 - variance, variance / 2])
    reach = np.sqrt(6 * variance + 1)
    triangle = reach - np.abs(np.arange(-int(reach), int(reach) + 1))
    return triangle / triangle.sum()
