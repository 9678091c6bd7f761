"""A photo as a program's inputs."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

from workbench.processing.geometry import Placement, place
from workbench.schema.manifest import Processing

LETTERBOX_GREY = 114


def preprocess(photo: np.ndarray, processing: Processing) -> list[np.ndarray]:
    """RGB uint8 (H, W, 3) -> the image and any extra inputs, in the program's order."""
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
