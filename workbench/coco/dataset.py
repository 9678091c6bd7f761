"""The photos that a run is scored on, with their true boxes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, get_args

import numpy as np
from tqdm import tqdm

from workbench.coco import download, sample
from workbench.coco.annotations import CLASS, CROWD, read_annotations
from workbench.coco.formats import ImageEntry
from workbench.coco.layouts import PhotoFinder, find_annotations, find_images, short_name
from workbench.processing.photos import ExifPolicy, Shape, check_photo
from workbench.system.errors import InputError, unknown
from workbench.system.storage import file_sha256, home_expanded, key_of

VAL2017_IMAGES = 5000
MAX_LISTED = 100

T = TypeVar("T")


@dataclass(frozen=True)
class Photo:
    """The size is that of the pixels that boxes refer to. A photo that was not opened has an empty `sha256`."""

    id: int | str
    path: Path
    width: int
    height: int
    sha256: str


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    description: str
    key: str
    notes: list[str]
    exif: ExifPolicy
    max_detections: int
    classes: list[str] = field(repr=False)
    photos: tuple[Photo, ...] = field(repr=False)
    truths: tuple[np.ndarray, ...] = field(repr=False)  # For each photo, (n, 7): x, y, w, h, class, area, crowd.
    image_ids: frozenset[str] = field(repr=False)  # Of the whole file.
    categories: dict[str, int | None] = field(repr=False)  # The file's category id -> class index, if it is a class.

    @property
    def total(self) -> int:
        return len(self.image_ids)

    def boxes(self, index: int) -> np.ndarray:
        """(n, 5): x, y, width, height and class index of a photo's objects. Crowd regions are not objects."""
        rows = self.truths[index]
        return rows[rows[:, CROWD] == 0, : CLASS + 1]


def open_dataset(
    data: str | Path,
    images: int | None = None,
    *,
    seed: int | None = None,
    exif: ExifPolicy = "apply",
    photos: bool = True,
    max_detections: int = 100,
) -> Dataset:
    """The first `images` of "sample", "coco-val2017", a COCO folder or an annotation file, or a seeded draw of them.

    With `photos=False` the image files are neither downloaded nor checked.
    """
    if exif not in get_args(ExifPolicy):
        raise unknown("EXIF policy", str(exif), get_args(ExifPolicy))
    path = _annotation_file(data, "val")
    annotations = read_annotations(path)
    entries = _choose(annotations.images, images, seed)
    truths = tuple(annotations.truths[str(entry.id)] for entry in entries)
    notes = [sample.NOTE] * (data == sample.NAME) + annotations.notes
    if images is not None and images > len(entries):
        notes.append(f"{images:,} images were asked for, and the dataset has {len(entries):,}.")
    if all(rows[:, CROWD].all() for rows in truths):
        notes.append("These images have no boxes, so AP is undefined.")

    if photos:
        if data == download.NAME:
            download.fetch_photos([entry.file_name for entry in entries])
        finder = PhotoFinder(path, [entry.file_name for entry in annotations.images])
        checked = _check_all(lambda entry: _annotated_photo(entry, finder, exif), entries)
        chosen = tuple(photo for photo, _ in checked)
        if turned := sum(shape.reoriented for _, shape in checked):
            policy = "applied" if exif == "apply" else "ignored"
            notes.append(
                f"EXIF orientation turns or mirrors {turned:,} of the {len(chosen):,} photos, and is {policy}."
            )
    else:
        chosen = tuple(Photo(entry.id, Path(entry.file_name), entry.width, entry.height, "") for entry in entries)

    name = str(data) if data in (sample.NAME, download.NAME) else short_name(path)
    if "val2017" in name and len(annotations.images) < VAL2017_IMAGES:
        notes.append(f"This is a subset: the whole of COCO val2017 has {VAL2017_IMAGES:,} images.")
    content = [(str(photo.id), photo.sha256, rows.tolist()) for photo, rows in zip(chosen, truths, strict=True)]
    return Dataset(
        name=name,
        description=_describe(name, len(chosen), len(annotations.images), seed),
        key=key_of(content, annotations.classes, exif),
        notes=notes,
        exif=exif,
        max_detections=max_detections,
        classes=annotations.classes,
        photos=chosen,
        truths=truths,
        image_ids=frozenset(annotations.truths),
        categories=annotations.categories,
    )


def pending_downloads(data: str | Path, images: int | None = None, *, seed: int | None = None) -> list[str]:
    """What `open_dataset` would download, in sentences."""
    if data != download.NAME:
        return []
    source = f"will be downloaded from {download.site()}."
    if not download.has_annotations():
        count = "All the" if images is None else f"Up to {images:,}"
        return [f"The annotations of {data} (about 250 MB) {source}", f"{count} photos of {data} {source}"]
    entries = _choose(read_annotations(download.folder() / download.ANNOTATIONS).images, images, seed)
    missing = download.missing_photos([entry.file_name for entry in entries])
    return [f"{len(missing):,} of the {len(entries):,} photos of {data} {source}"] if missing else []


def calibration_photos(source: str | Path, *, limit: int = 50) -> list[Photo]:
    """The first photos of a plain folder, a COCO folder's train split, an annotation file or "sample"."""
    if source == download.NAME:
        raise InputError(f"{source} is for scoring. Calibrate on other photos, such as a folder of training images.")
    folder = home_expanded(source).absolute()
    if source != sample.NAME and folder.is_dir() and not find_annotations(folder, "train"):
        if not (names := find_images(folder)):
            raise InputError(f"{folder} has no images to calibrate on.")
        checked = _check_all(lambda name: _photo(name, folder / name, "apply"), names[:limit])
    else:
        path = _annotation_file(source, "train")
        entries = read_annotations(path).images
        finder = PhotoFinder(path, [entry.file_name for entry in entries])
        checked = _check_all(lambda entry: _photo(entry.id, finder.find(entry.file_name), "apply"), entries[:limit])
    return [photo for photo, _ in checked]


def _annotation_file(data: str | Path, split: str) -> Path:
    if data == sample.NAME:
        return sample.sample_annotations("train" if split == "train" else "valid")
    if data == download.NAME:
        return download.fetch_annotations()
    path = home_expanded(data).absolute()
    if path.is_file():
        # Only the folder: the file may be a link into a store, far from its images.
        return path.parent.resolve() / path.name
    if not path.is_dir():
        raise InputError(f"There is no {path}. {unknown('dataset', path.name, [sample.NAME, download.NAME])}")
    if found := find_annotations(path.resolve(), split):
        return found
    raise InputError(f"{path} has no COCO annotation file: a .json with 'images', 'annotations' and 'categories'.")


def _choose(entries: list[ImageEntry], count: int | None, seed: int | None) -> list[ImageEntry]:
    if count is not None and count < 1:
        raise InputError(f"The number of images must be at least 1, not {count}.")
    if seed is not None and count is not None and count < len(entries):
        # A hash gives the same draw on every machine and in every order of the file.
        entries = sorted(entries, key=lambda entry: key_of(seed, str(entry.id)))
    return entries[:count]


def _describe(name: str, count: int, total: int, seed: int | None) -> str:
    if count == total:
        return f"{total:,} images of {name}" if total > 1 else f"the one image of {name}"
    if seed is None:
        return f"the first {count:,} of {total:,} images of {name}"
    return f"a random {count:,} (seed {seed}) of {total:,} images of {name}"


def _photo(photo_id: int | str, path: Path, exif: ExifPolicy) -> tuple[Photo, Shape]:
    shape = check_photo(path)
    return Photo(photo_id, path, *shape.size(exif), file_sha256(path)), shape


def _annotated_photo(entry: ImageEntry, finder: PhotoFinder, exif: ExifPolicy) -> tuple[Photo, Shape]:
    if not entry.file_name:
        raise InputError(f"The image with id {entry.id!r} has no file_name.")
    photo, shape = _photo(entry.id, finder.find(entry.file_name), exif)
    stated = (entry.width or photo.width, entry.height or photo.height)
    if stated != (photo.width, photo.height):
        other: ExifPolicy = "ignore" if exif == "apply" else "apply"
        hint = f" It fits with exif set to {other!r}." if shape.size(other) == stated else ""
        raise InputError(
            f"{photo.path} is {photo.width}×{photo.height}, and the annotations say {stated[0]}×{stated[1]}.{hint}"
        )
    return photo, shape


def _check_all(check: Callable[[T], tuple[Photo, Shape]], items: Sequence[T]) -> list[tuple[Photo, Shape]]:
    """Reports every bad photo at once, so that the user mends them in one go."""

    def attempt(item: T) -> tuple[Photo, Shape] | InputError:
        try:
            return check(item)
        except InputError as error:
            return error

    with ThreadPoolExecutor(4) as pool:
        results = list(tqdm(pool.map(attempt, items), "Checking photos", total=len(items), delay=2, leave=False))
    if faults := [str(result) for result in results if isinstance(result, InputError)]:
        more = [f"... and {len(faults) - MAX_LISTED:,} more."] * (len(faults) > MAX_LISTED)
        heading = f"{len(faults):,} of {len(items):,} photos cannot be used:"
        raise InputError("\n  ".join([heading, *faults[:MAX_LISTED], *more]))
    return [result for result in results if not isinstance(result, InputError)]
