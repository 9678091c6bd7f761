"""An annotation file as labelling tools save it, repaired where there is one right reading and refused elsewhere."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from workbench.coco.classes import plain_name
from workbench.coco.formats import AnnotationFile, ImageEntry, check_box_convention, read_json, validated
from workbench.system.errors import InputError

CLASS, AREA, CROWD = 4, 5, 6  # The columns after x, y, width and height.


@dataclass(frozen=True)
class Annotations:
    """Ids are looked up as text, so that 7 and "7" are the same image."""

    images: list[ImageEntry]
    truths: dict[str, np.ndarray]  # Image id -> (n, 7).
    classes: list[str]
    categories: dict[str, int | None]  # Category id -> class index, or None for a parent category.
    notes: list[str]


def read_annotations(path: Path) -> Annotations:
    content = read_json(path)
    if isinstance(content, list):
        raise InputError(f"{path} holds a list, as predictions do. COCO annotations are an object with 'images'.")
    file = validated(TypeAdapter(AnnotationFile), content, f"{path} is not a valid COCO annotation file")
    _refuse_repeats("image", [image.id for image in file.images], path)
    _refuse_repeats("category", [category.id for category in file.categories], path)
    classes, categories, notes = _classes(file, path)

    images = {str(image.id): image for image in file.images}
    kept = [each for each in file.annotations if str(each.image_id) in images]
    if orphans := len(file.annotations) - len(kept):
        stray = next(each.image_id for each in file.annotations if str(each.image_id) not in images)
        if not kept:
            raise InputError(f"No annotation in {path} belongs to one of its images: none has the id {stray!r}.")
        notes.append(f"Boxes left out because the file does not list their image (such as {stray!r}): {orphans:,}.")

    owners = [images[str(each.image_id)] for each in kept]
    rows = np.array([[*each.bbox, categories[str(each.category_id)], each.area, each.iscrowd] for each in kept], float)
    rows = rows.reshape(-1, 7)
    notes += _repair(rows)
    check_box_convention(rows[:, :4], np.array([(image.width, image.height) for image in owners]).reshape(-1, 2), path)

    positions: dict[str, list[int]] = {image_id: [] for image_id in images}
    for position, image in enumerate(owners):
        positions[str(image.id)].append(position)
    truths = {image_id: rows[own] for image_id, own in positions.items()}
    return Annotations(file.images, truths, classes, categories, notes)


def _refuse_repeats(kind: str, ids: Sequence[int | str], path: Path) -> None:
    if repeated := [each for each, count in Counter(map(str, ids)).items() if count > 1]:
        listed = ", ".join(repeated[:20]) + (f" and {len(repeated) - 20:,} more" if len(repeated) > 20 else "")
        raise InputError(f"{path} repeats {kind} ids: {listed}. Give each {kind} its own.")


def _classes(file: AnnotationFile, path: Path) -> tuple[list[str], dict[str, int | None], list[str]]:
    categories: dict[str, int | None] = {str(category.id): None for category in file.categories}
    used = {str(each.category_id) for each in file.annotations}
    if undeclared := sorted(used - set(categories)):
        raise InputError(f"Boxes in {path} have category ids that it does not list: {', '.join(undeclared[:20])}.")

    # Roboflow lists the project as a category without boxes, often under the name of a real class.
    taken = {plain_name(category.name) for category in file.categories if str(category.id) in used}
    taken |= {plain_name(str(each.supercategory)) for each in file.categories if each.supercategory != each.name}
    parents = [each for each in file.categories if str(each.id) not in used and plain_name(each.name) in taken]
    real = [each for each in file.categories if each not in parents]
    notes = [f"The category {each.name!r} (id {each.id}) is a parent without boxes, not a class." for each in parents]

    categories |= {str(each.id): index for index, each in enumerate(real)}
    counts = Counter(each.name for each in real)
    classes = [each.name if counts[each.name] == 1 else f"{each.name} (id {each.id})" for each in real]
    notes += [
        f"{count} categories are called {name!r}. Each is a class of its own, with its id added to its name."
        for name, count in counts.items()
        if count > 1
    ]
    return classes, categories, notes


def _repair(rows: np.ndarray) -> list[str]:
    """Mends (n, 7) rows in place, and says what it did."""
    notes = []
    if backwards := (rows[:, 2:4] < 0).any(axis=1).sum():
        rows[:, :2] += np.minimum(rows[:, 2:4], 0)
        rows[:, 2:4] = np.abs(rows[:, 2:4])
        notes.append(f"Boxes with a negative width or height, read as drawn from the opposite corner: {backwards:,}.")
    if (no_area := rows[:, AREA] <= 0).any():
        rows[no_area, AREA] = rows[no_area, 2] * rows[no_area, 3]
        notes.append(f"Boxes without an area, sized by their width times their height: {no_area.sum():,}.")
    if empty := (rows[:, 2:4] == 0).any(axis=1).sum():
        notes.append(f"Boxes without width or height, which every model misses: {empty:,}.")
    return notes
