"""The ways in which labelling tools lay a dataset out. A layout is one function that finds the splits at a path."""

from collections.abc import Callable
from pathlib import Path

from workbench.datasets.annotations import Split
from workbench.datasets.layouts import coco, voc, yolo
from workbench.datasets.layouts.foreign import refuse_foreign
from workbench.device.system.errors import InputError

# What each needs, and its function. The first that finds a val split is used, or else the first that finds any.
LAYOUTS: dict[str, Callable[[Path], list[Split]]] = {
    "COCO annotation file (a .json with 'images', 'annotations' and 'categories')": coco.find,
    "YOLO dataset (a data.yaml, or a classes.txt with photos and their .txt labels)": yolo.find,
    "Pascal VOC dataset (an .xml for each photo)": voc.find,
}


def find_splits(path: Path) -> list[Split]:
    if path.is_file():
        refuse_foreign(path)
    first: list[Split] = []
    for find in LAYOUTS.values():
        splits = find(path)
        if any(split.role == "val" for split in splits) or (splits and path.is_file()):
            return splits
        first = first or splits
    return first


def choose_split(splits: list[Split], role: str, path: Path) -> Split:
    """The split with that role, or else the only one."""
    candidates = [split for split in splits if split.role == role] or splits
    if not candidates:
        refuse_foreign(path)
        raise InputError(f"{path} has no {', no '.join(LAYOUTS)}.")
    if len(candidates) > 1:
        folder = path if path.is_dir() else path.parent
        paths = [split.path for split in candidates[:20]]
        listed = ", ".join((each.relative_to(folder) if folder in each.parents else each).as_posix() for each in paths)
        raise InputError(f"{path} has no single {role} split, but several sets: {listed}. Give the path of one.")
    return candidates[0]
