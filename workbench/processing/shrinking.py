"""Pillow's antialiased bilinear resize as small matrix products, which is several times as fast on a large photo.

Each of the two products also transposes, so the colours come out in planes at no cost. Pillow rounds between its two
passes, so a pixel may come out one level apart.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

BLOCK = 16  # rows or columns of the result in one product. More would mostly multiply by zeros.
CHUNK = 48  # columns of the photo in one product. More would wake BLAS's own threads, which then spin.


class _Across(NamedTuple):
    """Each BLOCK of columns comes from a window of the photo. Windows begin at even steps, so that they are a view."""

    step: int
    lead: int  # how far the first window begins before the photo
    padded: int  # columns, from there to past the last window, in whole CHUNKs
    weights: np.ndarray  # (windows, columns in a window, BLOCK)


def shrunk_rows(photo: np.ndarray, height: int, width: int, rows: slice) -> np.ndarray:
    """One BLOCK of rows of the resized photo, as (3, rows, width)."""
    step, lead, padded, across = _across(photo.shape[1], width)
    sources, down = _down(photo.shape[0], height)[rows.start // BLOCK]
    pixels, end = np.empty((len(down), padded, 3), np.float32), lead + photo.shape[1]
    pixels[:, :lead], pixels[:, lead:end], pixels[:, end:] = 0, photo[sources], 0
    columns = pixels.reshape(len(down), -1, 3 * CHUNK).transpose(1, 2, 0) @ down  # in memory: (padded, 3, rows)

    count, span, _ = across.shape
    values, size = 3 * down.shape[1], columns.itemsize  # of one column
    strides = (step * values * size, size, values * size)
    windows = np.ndarray((count, values, span), np.float32, columns, strides=strides)
    small = np.empty((values, count, BLOCK), np.float32)
    np.matmul(windows, across, out=small.swapaxes(0, 1))
    return np.rint(small, out=small).reshape(3, -1, count * BLOCK)[..., :width]


def _blocks(side: int, length: int) -> list[tuple[slice, np.ndarray]]:
    """For each BLOCK of results: the n pixels that they need, and their (n, results) weights on those."""
    centres = (np.arange(length) + 0.5) * (side / length)
    blocks = []
    for first in range(0, length, BLOCK):
        distances = np.abs(np.arange(side)[:, None] + 0.5 - centres[first : first + BLOCK])
        weights = (1 - distances / max(side / length, 1)).clip(min=0)
        needed = weights.any(axis=1).nonzero()[0]
        pixels = slice(needed[0], needed[-1] + 1)
        blocks.append((pixels, (weights[pixels] / weights.sum(axis=0)).astype(np.float32)))
    return blocks


_down = functools.lru_cache(maxsize=8)(_blocks)


@functools.lru_cache(maxsize=8)
def _across(side: int, length: int) -> _Across:
    blocks, step = _blocks(side, length), round(BLOCK * side / length)
    lead = max(number * step - pixels.start for number, (pixels, _) in enumerate(blocks))
    span = lead + max(pixels.stop - number * step for number, (pixels, _) in enumerate(blocks))
    windows = np.zeros((len(blocks), span, BLOCK), np.float32)
    for number, (pixels, weights) in enumerate(blocks):
        first = lead + pixels.start - number * step
        windows[number, first : first + len(weights), : weights.shape[1]] = weights
    return _Across(step, lead, CHUNK * math.ceil(((len(blocks) - 1) * step + span) / CHUNK), windows)
