"""The task of finding boxes, and what the other tasks would share with it: they too begin with a box."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from workbench.device.schema.manifest import Processing
from workbench.processing.inputs import place

BOX = ["x", "y", "width", "height"]


@dataclass(frozen=True, eq=False)
class Detections:
    """What a detector found in one photo."""

    boxes: np.ndarray  # (n, 4): x, y, width and height, in the photo's pixels
    scores: np.ndarray  # (n,)
    classes: np.ndarray  # (n,) the model's slots, until `relabelled` makes them a dataset's classes
    shipped: "Detections | None" = None  # where a shipped folder gives others than these, which AP counts

    @classmethod
    def from_rows(cls, rows: Any) -> "Detections":
        """The inverse of `np.asarray`."""
        rows = np.reshape(rows, (-1, 6))
        return cls(rows[:, :4], rows[:, 4], rows[:, 5].astype(int))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """(n, 6): box, score, class."""
        return np.column_stack([self.boxes, self.scores, self.classes]).astype(dtype or float)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Detections":
        return Detections(self.boxes[chosen], self.scores[chosen], self.classes[chosen])

    def as_shipped(self) -> "Detections":
        """Ask before selecting or relabelling, which leave `shipped` behind."""
        return self if self.shipped is None else self.shipped

    def above(self, threshold: float) -> "Detections":
        return self[self.scores >= threshold]

    def relabelled(self, index: Mapping[int, int]) -> "Detections":
        """With each class replaced by its entry in `index`. Those that have none are dropped."""
        classes = np.array([index.get(slot, -1) for slot in self.classes.tolist()], int)
        return Detections(self.boxes, self.scores, classes)[classes >= 0]


class Candidates(NamedTuple):
    """Pairs of a box and a class, as the model gives them."""

    rows: np.ndarray  # (n,) of the model's outputs. Several classes may share one.
    boxes: np.ndarray  # (n, 4)
    scores: np.ndarray
    slots: np.ndarray

    def only(self, chosen: np.ndarray) -> "Candidates":
        return Candidates(*(column[chosen] for column in self))


class Task(NamedTuple):
    """What a model finds. Each has a file like this one, and the lines of DECODERS that read its outputs name it."""

    # From the candidates that are kept, with their corners in the input's pixels, and the photo's height and width.
    decode: Callable[[Candidates, tuple[int, int], Processing], Detections]
    draw: Callable[[np.ndarray, list[dict[str, Any]]], Image.Image]  # what detect.py prints, on a copy of the photo
    coco_kind: Literal["bbox", "segm", "keypoints"]  # pycocotools' iouType


def decode(kept: Candidates, photo_size: tuple[int, int], processing: Processing) -> Detections:
    inner, (height, width) = place(photo_size, processing), photo_size
    corners = (kept.boxes.reshape(-1, 2, 2) - (inner.left, inner.top)) * (width / inner.width, height / inner.height)
    if processing.clip:
        corners = corners.clip(0, (width, height))
    corners[:, 1] -= corners[:, 0]
    return Detections(corners.reshape(-1, 4).astype(np.float32), kept.scores, kept.slots.astype(int))


def draw(pixels: np.ndarray, detections: list[dict[str, Any]]) -> Image.Image:
    photo = Image.fromarray(pixels)
    pen, font = ImageDraw.Draw(photo), ImageFont.load_default(max(10, min(photo.size) // 40))
    line = max(1, min(photo.size) // 300)
    for found in reversed(detections):  # so that the best label lies on top
        (x, y, width, height), label = found["bbox"], f"{' '.join(found['category'].split())} {found['score']:.2f}"
        colour = f"hsl({zlib.crc32(found['category'].encode()) % 360}, 90%, 65%)"
        pen.rectangle((x, y, x + max(width, 0), y + max(height, 0)), outline=colour, width=line)
        _, _, label_width, label_height = pen.textbbox((0, 0), label, font)
        corner = max(0, min(x, photo.width - label_width)), max(0, y - label_height - 1)
        pen.rectangle((corner, (corner[0] + label_width, corner[1] + label_height + 1)), colour)
        pen.text(corner, label, "black", font)
    return photo


BOXES = Task(decode, draw, "bbox")
