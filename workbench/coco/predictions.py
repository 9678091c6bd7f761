"""A results file, read against its dataset and scored."""

from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from workbench.coco.dataset import Dataset, open_dataset
from workbench.coco.formats import Prediction, check_box_convention, read_json, validated
from workbench.coco.scores import evaluate
from workbench.schema.detections import Detections
from workbench.system.errors import InputError
from workbench.system.storage import home_expanded


def read_predictions(path: str | Path, dataset: Dataset) -> list[Detections]:
    """A COCO results file, as `evaluate` takes it."""
    path = home_expanded(path)
    entries = read_json(path)
    if not isinstance(entries, list):
        raise InputError(f"{path} is not a COCO results file: a list of {{image_id, category_id, bbox, score}}.")
    positions = {str(photo.id): position for position, photo in enumerate(dataset.photos)}
    schema = TypeAdapter(Prediction)
    rows = np.full((len(entries), 7), -1.0)
    for number, entry in enumerate(entries):
        where = f"{path}, prediction {number + 1:,}"
        each = validated(schema, entry, where)
        image_id, category_id = str(each.image_id), str(each.category_id)
        if image_id not in dataset.file_names:
            raise InputError(
                f"{where}: {dataset.name} has no image with the id {each.image_id!r}. "
                f"Its ids look like {dataset.photos[0].id!r}."
            )
        if category_id not in dataset.categories:
            raise InputError(
                f"{where}: {dataset.name} has no category with the id {each.category_id!r}. Predictions use the ids "
                "of the annotation file, not a model's class indices. Leave out the classes that it does not have."
            )
        if min(each.bbox[2:]) < 0:
            raise InputError(f"{where}: the box {each.bbox} has a negative width or height.")
        if image_id in positions and (index := dataset.categories[category_id]) is not None:
            rows[number] = (*each.bbox, each.score, index, positions[image_id])

    rows = rows[rows[:, -1] >= 0]
    rows = rows[np.argsort(rows[:, -1], kind="stable")]
    owners = rows[:, -1].astype(int)
    check_box_convention(rows[:, :4], np.array([(photo.width, photo.height) for photo in dataset.photos])[owners], path)
    return list(map(Detections.from_rows, np.split(rows[:, :-1], np.searchsorted(owners, range(1, len(positions))))))


def score_file(path: Path, data: str, **subset: Any) -> tuple[dict[str, float | None], list[str]]:
    """The 12 metrics, and sentences on what they rest on. `subset` is for `open_dataset`."""
    dataset = open_dataset(data, photos=False, **subset)
    return evaluate(dataset, read_predictions(path, dataset)).metrics, [
        f"Scored on {dataset.description}.",
        *dataset.notes,
    ]
