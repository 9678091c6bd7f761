"""A photo as a program's inputs."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image

from workbench.device.schema.manifest import Processing
from workbench.device.system.hardware import usable_cores
from workbench.processing.shrinking import BLOCK, shrunk_rows

LETTERBOX_GREY = 114
LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as OpenCV and Pillow make grey
STRIP_ROWS = 32  # A strip stays in the CPU's cache through all its steps, which halves the time.

LARGE_PHOTO = 900_000  # pixels: 720p and up
MAX_THREADS = 4

Resized = Callable[[slice], np.ndarray]  # gives those rows of a resized photo, as (3, rows, width)


class Placement(NamedTuple):
    """Where a photo lies inside the model's input."""

    top: int
    left: int
    height: int
    width: int


def place(photo_size: tuple[int, int], processing: Processing) -> Placement:
    """Sizes are (height, width). A letterbox is centred, with any odd pixel of padding below and to the right."""
    height, width = processing.size
    if processing.resize == "stretch":
        return Placement(0, 0, height, width)
    gain = min(height / photo_size[0], width / photo_size[1])
    inner_height, inner_width = (max(1, round(side * gain)) for side in photo_size)
    return Placement((height - inner_height) // 2, (width - inner_width) // 2, inner_height, inner_width)


def preprocess(photo: np.ndarray, processing: Processing, threads: int | None = None) -> list[np.ndarray]:
    """RGB uint8 (H, W, 3) -> the image and any extra inputs, in the program's order.

    Only antialiasing a large photo is worth several `threads`. The default is every usable core.
    """
    height, width = processing.size
    inner = place((photo.shape[0], photo.shape[1]), processing)
    large = processing.antialias and photo.size >= 3 * LARGE_PHOTO and photo.shape[1] >= inner.width
    resize = _shrunk if large else _antialiased if processing.antialias else _interpolated
    resized = resize(photo, inner.height, inner.width)  # first, so that the image reuses the memory that this frees
    planes = 1 if processing.channels == "grey" else 3
    mean, std = np.reshape([processing.mean, processing.std], (2, 3, 1, 1))[:, :planes]
    gain, offset = (processing.scale / std).astype(np.float32), (mean / std).astype(np.float32)
    image = np.empty((planes, height, width), np.float32)
    if (inner.height, inner.width) != processing.size:
        image[:] = LETTERBOX_GREY * gain - offset
    inside = image[:, inner.top : inner.top + inner.height, inner.left : inner.left + inner.width]
    count, step = (min(threads or usable_cores(), MAX_THREADS), BLOCK) if large else (1, STRIP_ROWS)
    tops = iter(range(0, inner.height, step))  # from which each thread takes the next

    def fill() -> None:
        for top in tops:
            strip, pixels = inside[:, top : top + step], resized(slice(top, top + step))
            pixels = np.tensordot(LUMA, pixels, 1) if planes == 1 else pixels
            strip[:] = pixels[::-1] if processing.channels == "bgr" else pixels
            if processing.scale == 1:
                strip.round(out=strip)  # so that they can be narrowed to uint8 without loss
            strip *= gain
            strip -= offset

    helpers = [_helpers().submit(fill) for _ in range(count - 1)]
    fill()
    for helper in helpers:
        helper.result()
    image = image if processing.layout == "nchw" else image.transpose(1, 2, 0)
    inputs = [_extra_input(name, processing.size, inner) for name in processing.extra_inputs]
    inputs.insert(processing.image_input, np.ascontiguousarray(image).reshape(processing.image_shape))
    return inputs


def _extra_input(name: str, size: tuple[int, int], inner: Placement) -> np.ndarray:
    """Sizes and scales describe the input and not the photo, so that boxes come back in the input's pixels."""
    if name == "pixel-mask":
        mask = np.zeros((1, *size), np.int64)
        mask[0, inner.top : inner.top + inner.height, inner.left : inner.left + inner.width] = 1
        return mask
    if name == "scale-factor":
        return np.ones((1, 2), np.float32)
    return np.array([size if name == "height-width" else size[::-1]], np.int64)


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS - 1)


def _shrunk(photo: np.ndarray, height: int, width: int) -> Resized:
    return functools.partial(shrunk_rows, photo, height, width)


def _antialiased(photo: np.ndarray, height: int, width: int) -> Resized:
    """Whole numbers, as transformers resizes."""
    resized = Image.fromarray(photo).resize((width, height), Image.Resampling.BILINEAR)
    planes = np.stack([np.asarray(plane) for plane in resized.split()])
    return lambda rows: planes[:, rows]


def _interpolated(photo: np.ndarray, height: int, width: int) -> Resized:
    """Each point from its four neighbours alone, as RF-DETR and OpenCV resize."""
    lines = photo.reshape(len(photo), -1)
    above, below, down = _neighbours(photo.shape[0], height)
    left, right, across = _neighbours(photo.shape[1], width)
    left, right = (3 * columns + np.arange(3)[:, None] for columns in (left, right))  # which also parts the channels

    def resized(rows: slice) -> np.ndarray:
        strip = lines[above[rows]].astype(np.float32)
        if height != photo.shape[0]:
            strip = _blend(strip, lines[below[rows]].astype(np.float32), down[rows, None])
        if width == photo.shape[1]:
            return strip.reshape(-1, width, 3).transpose(2, 0, 1)
        first, second = (strip.take(columns, 1, mode="wrap") for columns in (left, right))
        return _blend(first, second, across).swapaxes(0, 1)

    return resized


def _neighbours(side: int, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of `length` points, the pixels before and after it, and the share of the second."""
    centres = ((np.arange(length, dtype=np.float32) + 0.5) * np.float32(side / length) - 0.5).clip(0, side - 1)
    before = centres.astype(int)
    return before, np.minimum(before + 1, side - 1), centres % 1


def _blend(first: np.ndarray, second: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Overwrites `second`."""
    second -= first
    second *= share
    second += first
    return second
