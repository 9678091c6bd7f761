"""A photo as a program's inputs. Resizing is torch's, as in the vendors' own pipelines."""

import numpy as np
import torch
from torch.nn.functional import interpolate, pad

from workbench.processing.geometry import place
from workbench.schema.manifest import Processing

LETTERBOX_GREY = 114


def preprocess(photo: np.ndarray, processing: Processing) -> list[np.ndarray]:
    """RGB uint8 (H, W, 3) -> the image batch of one, then any extra inputs."""
    height, width = processing.size
    inner = place((photo.shape[0], photo.shape[1]), processing)
    pixels = torch.tensor(photo).permute(2, 0, 1)[None]
    # transformers resizes whole numbers, with antialiasing; RF-DETR resizes floats, without.
    pixels = pixels if processing.antialias else pixels.float()
    pixels = interpolate(pixels, (inner.height, inner.width), mode="bilinear", antialias=processing.antialias).float()
    if processing.resize == "letterbox":
        margins = (inner.left, width - inner.width - inner.left, inner.top, height - inner.height - inner.top)
        pixels = pad(pixels, margins, value=LETTERBOX_GREY)
    if processing.scale == 1:
        pixels = pixels.round()  # so that they can be narrowed to uint8 without loss
    if processing.channels == "bgr":
        pixels = pixels.flip(1)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (processing.mean, processing.std))
    pixels = pixels.contiguous().mul_(processing.scale).sub_(mean).div_(std)
    if processing.layout == "nhwc":
        pixels = pixels.permute(0, 2, 3, 1).contiguous()

    inputs = [pixels.numpy()]
    for extra in processing.extra_inputs:
        if extra == "pixel-mask":
            mask = np.zeros((1, height, width), np.int64)
            mask[0, inner.top : inner.top + inner.height, inner.left : inner.left + inner.width] = 1
            inputs.append(mask)
        else:
            inputs.append(np.array([(height, width) if extra == "height-width" else (width, height)], np.int64))
    return inputs
