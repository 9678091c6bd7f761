"""A photo as a program's inputs."""

from typing import NamedTuple

import numpy as np

from workbench.device.schema.manifest import Processing
from workbench.processing.resizing import opencv, resize

LETTERBOX_GREY = 114


class Placement(NamedTuple):
    """Where a photo lies inside the model's input."""

    top: int
    left: int
    height: int
    width: int

    def of(self, image: np.ndarray) -> np.ndarray:
        return image[self.top : self.top + self.height, self.left : self.left + self.width]


def place(photo_size: tuple[int, int], processing: Processing) -> Placement:
    """Sizes are (height, width). A letterbox is centred, with any odd pixel of padding below and to the right."""
    height, width = processing.size
    if processing.resize == "stretch":
        return Placement(0, 0, height, width)
    gain = min(height / photo_size[0], width / photo_size[1])
    inner_height, inner_width = (max(1, round(side * gain)) for side in photo_size)
    return Placement((height - inner_height) // 2, (width - inner_width) // 2, inner_height, inner_width)


def preprocess(photo: np.ndarray, processing: Processing, threads: int | None = None) -> list[np.ndarray]:
    """RGB uint8 (H, W, 3) -> the image and any extra inputs, in the program's order. None is a view of the photo."""
    cv2, inner = opencv(), place(photo.shape[:2], processing)
    from_bgr = photo.strides[2] < 0  # as in `frame[..., ::-1]`, which would be copied at full size, byte by byte
    image = np.empty((*processing.size, 3), np.uint8)
    image[: inner.top] = image[inner.top + inner.height :] = LETTERBOX_GREY
    image[:, : inner.left] = image[:, inner.left + inner.width :] = LETTERBOX_GREY
    resize(photo[..., ::-1] if from_bgr else photo, inner.of(image), processing.antialias)
    if processing.channels == "grey":
        image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY if from_bgr else cv2.COLOR_RGB2GRAY)
    elif from_bgr != (processing.channels == "bgr"):
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB)
    if (processing.layout, processing.scale, processing.mean, processing.std) != ("nhwc", 1, (0, 0, 0), (1, 1, 1)):
        image = _normalised(image, processing)
    inputs = [_extra_input(name, processing.size, inner) for name in processing.extra_inputs]
    inputs.insert(processing.image_input, image.reshape(processing.image_shape))
    return inputs


def _normalised(image: np.ndarray, processing: Processing) -> np.ndarray:
    """One call converts, scales and shifts a channel, so that each float is written once."""
    cv2 = opencv()
    channels = cv2.split(image)
    planes = np.empty((len(channels), *processing.size), np.float32)
    for channel, plane, mean, std in zip(channels, planes, processing.mean, processing.std, strict=False):
        cv2.addWeighted(channel, processing.scale / std, channel, 0, -mean / std, plane, cv2.CV_32F)
    return planes if processing.layout == "nchw" else cv2.merge(list(planes))


def _extra_input(name: str, size: tuple[int, int], inner: Placement) -> np.ndarray:
    """Sizes and scales describe the input and not the photo, so that boxes come back in the input's pixels."""
    if name == "pixel-mask":
        mask = np.zeros((1, *size), np.int64)
        inner.of(mask[0])[:] = 1
        return mask
    if name == "scale-factor":
        return np.ones((1, 2), np.float32)
    return np.array([size if name == "height-width" else size[::-1]], np.int64)
