"""A row's confident detections beside the truth, kept in the results folder for looking at photos."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from workbench.coco.dataset import Dataset
from workbench.processing.photos import ExifPolicy
from workbench.system.storage import read_checked, write_text

LOWEST_SCORE = 0.3


class Exhibit(BaseModel):
    path: Path
    truth: list[list[float]]  # x, y, width, height, class index
    found: list[list[float]]  # x, y, width, height, score, class index

    def confident(self, min_score: float) -> np.ndarray:
        found = np.array(self.found).reshape(-1, 6)
        return found[found[:, 4] >= min_score]


class Gallery(BaseModel):
    classes: list[str]
    exif: ExifPolicy
    exhibits: list[Exhibit]


def gallery_path(folder: Path, accuracy_key: str) -> Path:
    return folder / "detections" / f"{accuracy_key}.json"


def save_gallery(folder: Path, accuracy_key: str, dataset: Dataset, detections: Sequence[np.ndarray]) -> None:
    exhibits = [
        Exhibit(
            path=photo.path,
            truth=dataset.boxes(index).round(1).tolist(),
            found=found[found[:, 4] >= LOWEST_SCORE][:100].astype(float).round(2).tolist(),
        )
        for index, (photo, found) in enumerate(zip(dataset.photos, detections, strict=True))
    ]
    gallery = Gallery(classes=dataset.classes, exif=dataset.exif, exhibits=exhibits)
    write_text(gallery_path(folder, accuracy_key), gallery.model_dump_json())


def read_gallery(folder: Path, accuracy_key: str) -> Gallery | None:
    """None where the folder was copied without its detections, or to a machine without the photos."""
    gallery = read_checked(Gallery, gallery_path(folder, accuracy_key))
    return gallery if gallery and all(exhibit.path.is_file() for exhibit in gallery.exhibits) else None
