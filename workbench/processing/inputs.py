"""A photo as a program's inputs."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

from workbench.processing.geometry import place
from workbench.schema.manifest import Processing

LETTERBOX_GREY = 114


def preprocess(photo: np.ndarray, processing: Processing) -> list[np.ndarray]:
    """RGB uint8 (H, W, 3) -> the image batch of one, then any extra inputs."""
    height, width = processing.size
    inner = place((photo.shape[0], photo.shape[1]), processing)
    resize = _antialiased if processing.antialias else _interpolated
    planes = resize(photo[..., ::-1] if processing.channels == "bgr" else photo, inner.height, inner.width)
    image = np.empty((3, height, width), np.float32)
    if (inner.height, inner.width) != processing.size:
        image.fill(LETTERBOX_GREY)
    for plane, resized, mean, std in zip(image, planes, processing.mean, processing.std, strict=True):
        plane[inner.top : inner.top + inner.height, inner.left : inner.left + inner.width] = resized
        if processing.scale == 1:
            plane.round(out=plane)  # so that they can be narrowed to uint8 without loss
        plane *= processing.scale / std
        plane -= mean / std

    image = image if processing.layout == "nchw" else image.transpose(1, 2, 0)
    inputs: list[np.ndarray] = [np.ascontiguousarray(image)[None]]
    for extra in processing.extra_inputs:
        if extra == "pixel-mask":
            mask = np.zeros((1, height, width), np.int64)
            mask[0, inner.top : inner.top + inner.height, inner.left : inner.left + inner.width] = 1
            inputs.append(mask)
        else:
            inputs.append(np.array([(height, width) if extra == "height-width" else (width, height)], np.int64))
    return inputs


def _antialiased(photo: np.ndarray, height: int, width: int) -> Iterable[np.ndarray]:
    """Three planes of whole numbers, as transformers resizes."""
    return map(np.asarray, Image.fromarray(photo).resize((width, height), Image.Resampling.BILINEAR).split())


def _interpolated(photo: np.ndarray, height: int, width: int) -> Iterable[np.ndarray]:
    """Three planes, each point from its four neighbours alone, as RF-DETR and OpenCV resize."""
    for channel in range(3):
        yield _along(_along(np.ascontiguousarray(photo[..., channel]), 0, height), 1, width)


def _along(plane: np.ndarray, axis: int, length: int) -> np.ndarray:
    if (side := plane.shape[axis]) == length:
        return plane
    centres = ((np.arange(length, dtype=np.float32) + 0.5) * np.float32(side / length) - 0.5).clip(0, side - 1)
    before = centres.astype(int)
    neighbours = (before, np.minimum(before + 1, side - 1))
    start, step = (plane.take(at, axis, mode="wrap").astype(np.float32, copy=False) for at in neighbours)
    step -= start
    step *= np.expand_dims(centres % 1, 1 - axis)
    step += start
    return step
