"""Where the official release, Roboflow, CVAT, Label Studio and FiftyOne put annotations and images."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from workbench.coco.formats import read_json
from workbench.system.errors import InputError

SPLITS = {
    "val": "val", "valid": "val", "validation": "val", "minival": "val",
    "train": "train", "training": "train",
    "test": "test", "testing": "test",
}  # fmt: skip
OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"}
TOOL_FILE_NAMES = ("_annotations.coco", "annotations", "instances", "instances_default", "labels", "result")


def split_of(name: str) -> str | None:
    """The split that a name such as "valid", "instances_val2017.json" or "train/labels.json" speaks of last."""
    words = re.findall("[a-z]+", name.casefold())
    return next((SPLITS[word] for word in reversed(words) if word in SPLITS), None)


def find_annotations(folder: Path, split: str) -> Path | None:
    """The folder's annotation file for `split`, or else its only one."""
    found = [path for depth in range(3) for path in sorted(folder.glob("*/" * depth + "*.[jJ][sS][oO][nN]"))]
    names = {path: path.relative_to(folder).as_posix() for path in found if not path.name.startswith(OTHER_TASKS)}
    visible = [path for path, name in names.items() if not _hidden(name)]
    for tier in ([path for path in visible if split_of(names[path]) == split], visible):
        candidates = [path for path in tier if _may_be_annotations(path)]
        if len(candidates) > 1:
            listed = ", ".join(names[path] for path in candidates[:20])
            raise InputError(f"{folder} has several annotation files: {listed}. Give the path of one.")
        if candidates:
            return candidates[0]
    return None


def _may_be_annotations(path: Path) -> bool:
    if path.name.startswith(("instances_", "_annotations")):
        return True
    try:
        content = read_json(path)
    except InputError:
        return True  # To pass over a damaged file would be to score another split in silence.
    return isinstance(content, dict) and isinstance(content.get("images"), list)


def find_images(folder: Path) -> list[str]:
    """The images anywhere under a plain folder, by relative path."""
    paths = [path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES]
    return sorted(name for path in paths if not _hidden(name := path.relative_to(folder).as_posix()))


def _hidden(relative_path: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in relative_path.split("/"))


def short_name(annotations: Path) -> str:
    """Such as "coco/instances_val2017" or "pets/valid"."""
    base = _base(annotations)
    parts = [base.parent.name, base.name] if base.name.casefold() in SPLITS else [base.name]
    return "/".join(parts if annotations.stem in TOOL_FILE_NAMES else [*parts, annotations.stem])


def _base(annotations: Path) -> Path:
    folder = annotations.parent
    return folder.parent if folder.name.casefold() == "annotations" else folder


class PhotoFinder:
    """Finds the file that a `file_name` means, though it was written on another machine."""

    def __init__(self, annotations: Path, file_names: Sequence[str]) -> None:
        self._base = base = _base(annotations)
        self._listings: dict[Path, dict[str, Path]] = {}
        paths = {_parts(name) for name in file_names}
        self._endings = Counter(parts[start:] for parts in paths for start in range(len(parts)))
        subset = annotations.stem.removeprefix("instances_")
        usual = [base / subset, base / "images" / subset, annotations.parent, base, base / "images", base / "data"]
        self._usual = [folder for folder in usual if folder.is_dir()]
        # Masks, previews and other splits reuse the photos' names. They must never stand in for a missing photo.
        self._others: list[Path] = []
        if not any(map(self._candidates, file_names[:100])):
            split = split_of(f"{base.name}/{annotations.stem}")
            beside = [*base.glob("[!.]*/"), *base.glob("images/[!.]*/")]
            self._others = [folder for folder in beside if split_of(folder.name) in (None, split)]

    def find(self, file_name: str) -> Path:
        found = self._candidates(file_name)
        if not found:
            raise InputError(f"{file_name} is missing from {self._base}.")
        if len(found) > 1:
            raise InputError(f"{file_name} could be {' or '.join(sorted(map(str, found)))}.")
        return found[0]

    def _candidates(self, file_name: str) -> list[Path]:
        written = Path(file_name)
        if written.is_absolute() and (path := self._below(Path(written.anchor), written.parts[1:])):
            return [path]
        parts = _parts(file_name)
        for start in range(len(parts)):
            ending = parts[start:]
            if start and self._endings[ending] > 1:
                break  # "day/1.jpg" and "night/1.jpg" cannot both be "1.jpg".
            for folder in self._usual:
                if path := self._below(folder, ending):
                    return [path]
            if found := [path for folder in self._others if (path := self._below(folder, ending))]:
                return found
        return []

    def _below(self, path: Path, parts: tuple[str, ...]) -> Path | None:
        with suppress(OSError):  # A path from another machine may be closed to this user, or too long.
            for part in parts:
                path = path / part if (path / part).exists() else self._listing(path).get(_portable(part), path / part)
            if path.is_file():
                return path
        return None

    def _listing(self, folder: Path) -> dict[str, Path]:
        if folder not in self._listings:
            self._listings[folder] = {_portable(path.name): path for path in sorted(folder.glob("*"))}
        return self._listings[folder]


def _parts(file_name: str) -> tuple[str, ...]:
    return tuple(part for part in re.split(r"[\\/]|\?d=", file_name) if part)  # "?d=" is Label Studio's local storage.


def _portable(name: str) -> str:
    """Windows ignores case, macOS decomposes accents, and web tools write %20 for a space."""
    return unicodedata.normalize("NFC", unquote(name)).casefold()
