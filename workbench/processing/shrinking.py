"""Pillow's antialiased bilinear resize as small matrix products, which is several times as fast on a large photo.

Pillow also rounds between its two passes, so a pixel may come out one level apart.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# Results in one product. More would mostly multiply by zeros, and wake BLAS's own threads, which then spin.
ROWS, COLUMNS = 4, 7


class _Across(NamedTuple):
    step: int  # between the windows of a row, in values
    weights: np.ndarray  # (windows, values in a window, 3 * COLUMNS)
    places: np.ndarray  # (3, width): where each channel of each column is among a row's results


def shrunk_rows(photo: np.ndarray, height: int, width: int, rows: slice) -> np.ndarray:
    """Those rows of the resized photo, as (3, rows, width). They begin and end at multiples of ROWS."""
    across, values = _across(photo.shape[1], width), 3 * photo.shape[1]
    count, span, results = across.weights.shape
    sources, weights = (each[rows.start // ROWS : rows.stop // ROWS] for each in _down(photo.shape[0], height))
    lines = np.empty((len(sources), ROWS, max(values, across.step * (count - 1) + span)), np.float32)
    lines[..., values:] = 0
    np.matmul(weights, photo[sources].reshape(*sources.shape, values).astype(np.float32), out=lines[..., :values])
    lines = lines.reshape(len(lines) * ROWS, -1)[: height - rows.start]
    windows = sliding_window_view(lines, span, axis=1)[:, : count * across.step : across.step]
    small = np.empty((len(lines), count, results), np.float32)
    np.matmul(windows.swapaxes(0, 1), across.weights, out=small.swapaxes(0, 1))
    return np.rint(small, out=small).reshape(len(lines), -1).take(across.places, 1, mode="wrap").swapaxes(0, 1)


@functools.lru_cache(maxsize=8)
def _down(side: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """For each ROWS results: the n rows of the photo that they need, and their (ROWS, n) weights on those."""
    triangles = np.pad(_triangles(side, length), [(0, -length % ROWS), (0, 0)]).reshape(-1, ROWS, side)
    needed = triangles.any(axis=1)
    count = needed.sum(axis=1).max()
    sources = needed.argmax(axis=1).clip(max=side - count)[:, None] + np.arange(count)
    return sources, np.take_along_axis(triangles, sources[:, None], axis=2)


def _triangles(side: int, length: int) -> np.ndarray:
    """(length, side): each result's weights on the pixels."""
    centres = (np.arange(length)[:, None] + 0.5) * (side / length)
    weights = (1 - np.abs(np.arange(side) + 0.5 - centres) / max(side / length, 1)).clip(min=0)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


@functools.lru_cache(maxsize=8)
def _across(side: int, length: int) -> _Across:
    """Windows begin at even steps, so that they are a view. A column belongs to the one in which its pixels begin."""
    triangles, step = _triangles(side, length), COLUMNS * side // length
    columns, pixels = triangles.nonzero()
    window = (triangles > 0).argmax(axis=1) // step
    slot = np.arange(length) - np.searchsorted(window, window)
    inside, slots = pixels - step * window[columns], slot.max() + 1
    weights = np.zeros((window[-1] + 1, inside.max() + 1, 3, slots, 3), np.float32)
    for channel in range(3):
        weights[window[columns], inside, channel, slot[columns], channel] = triangles[columns, pixels]
    places = 3 * (slots * window + slot) + np.arange(3)[:, None]
    return _Across(3 * step, weights.reshape(len(weights), -1, 3 * slots), places)
