"""What every layout is read into."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workbench.datasets.coco_fields import ImageEntry

CLASS, AREA, CROWD = 4, 5, 6  # The columns after x, y, width and height.
IGNORED = 2  # In the CROWD column: a single object that counts neither way.


@dataclass(frozen=True)
class Annotations:
    """Ids are looked up as text, so that 7 and "7" are the same image."""

    images: list[ImageEntry]
    truths: dict[str, np.ndarray]  # Image id -> (n, 7).
    classes: list[str]
    categories: dict[str, int | None]  # Category id -> class index, or None for a parent category.
    notes: list[str]
    find_photo: Callable[[str], Path]  # From an image's `file_name`.
    fractions: bool = False  # Boxes and areas are fractions of their photo, whose size only its file knows.


class Split(NamedTuple):
    """Some labelled photos that a layout has found, not yet read."""

    role: str | None  # "train", "val" or "test", where the files say so
    path: Path  # what a user gives to choose it
    name: str
    read: Callable[[], Annotations]
    list_photos: Callable[[], list[Path]] | None = None  # where that is quicker than reading


def repair(rows: np.ndarray) -> list[str]:
    """Mends (n, 7) rows in place, and says what it did."""
    notes = []
    if backwards := (rows[:, 2:4] < 0).any(axis=1).sum():
        rows[:, :2] += np.minimum(rows[:, 2:4], 0)
        rows[:, 2:4] = np.abs(rows[:, 2:4])
        notes.append(f"Boxes with a negative width or height, read as drawn from the opposite corner: {backwards:,}.")
    if (no_area := rows[:, AREA] <= 0).any():
        rows[no_area, AREA] = rows[no_area, 2] * rows[no_area, 3]
    if empty := (rows[:, 2:4] == 0).any(axis=1).sum():
        notes.append(f"Boxes without width or height, which every model misses: {empty:,}.")
    if ignored := (rows[:, CROWD] == IGNORED).sum():
        notes.append(f"Objects marked difficult or ignore, which count neither way: {ignored:,}.")
    return notes


def by_image(images: list[ImageEntry], rows: np.ndarray, counts: list[int]) -> dict[str, np.ndarray]:
    """Deals out rows that are in the order of their images."""
    return {str(image.id): own for image, own in zip(images, np.split(rows, np.cumsum(counts)[:-1]), strict=True)}
