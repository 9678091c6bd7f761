"""A row's confident detections beside the truth, kept in the results folder for looking at photos."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import AliasChoices, BaseModel, Field

from workbench.datasets.dataset import Dataset
from workbench.processing.photos import ExifPolicy
from workbench.schema.detections import Detections
from workbench.system.storage import read_checked, write_text

LOWEST_SCORE = 0.3


class ScoredPhoto(BaseModel):
    path: Path
    truth: list[list[float]]  # x, y, width, height, class index
    found: list[list[float]]  # x, y, width, height, score, class index

    def confident(self, min_score: float) -> Detections:
        return Detections.from_rows(self.found).above(min_score)


class Gallery(BaseModel):
    classes: list[str]
    exif: ExifPolicy
    photos: list[ScoredPhoto] = Field(validation_alias=AliasChoices("photos", "exhibits"))  # as format 1 had it


def gallery_path(folder: Path, accuracy_key: str) -> Path:
    return folder / "detections" / f"{accuracy_key}.json"


def save_gallery(folder: Path, accuracy_key: str, dataset: Dataset, detections: Sequence[Detections]) -> None:
    photos = [
        ScoredPhoto(
            path=photo.path,
            truth=dataset.boxes(index).round(1).tolist(),
            found=np.asarray(found.above(LOWEST_SCORE)[:100]).round(2).tolist(),
        )
        for index, (photo, found) in enumerate(zip(dataset.photos, detections, strict=True))
    ]
    gallery = Gallery(classes=dataset.classes, exif=dataset.exif, photos=photos)
    write_text(gallery_path(folder, accuracy_key), gallery.model_dump_json())


def read_gallery(folder: Path, accuracy_key: str) -> Gallery | None:
    """None where the folder was copied without its detections, or to a machine without the photos."""
    gallery = read_checked(Gallery, gallery_path(folder, accuracy_key))
    return gallery if gallery and all(scored.path.is_file() for scored in gallery.photos) else None
