"""Where the official release, Roboflow, CVAT, Label Studio and FiftyOne put annotations and images."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from workbench.coco.formats import read_json
from workbench.errors import InputError

SPLITS = {
    "val": "val", "valid": "val", "validation": "val", "minival": "val",
    "train": "train", "training": "train",
    "test": "test", "testing": "test",
}  # fmt: skip
OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_", "labels_")
TOOL_FILE_NAMES = ("_annotations.coco", "annotations", "instances", "instances_default", "labels", "result")


def split_of(name: str) -> str | None:
    """The split that a name such as "valid", "instances_val2017.json" or "train/labels.json" speaks of last."""
    words = re.findall("[a-z]+", name.casefold())
    return next((SPLITS[word] for word in reversed(words) if word in SPLITS), None)


def find_annotations(folder: Path, split: str) -> Path | None:
    """The folder's annotation file for `split`, or else its only one."""
    found = [path for depth in range(3) for path in sorted(folder.glob("*/" * depth + "*.[jJ][sS][oO][nN]"))]
    names = {path: path.relative_to(folder).as_posix() for path in found if not path.name.startswith(OTHER_TASKS)}
    visible = [path for path, name in names.items() if not re.search(r"(^|/)(\.|__MACOSX)", name)]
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

    def __init__(self, annotations: Path, file_names: Iterable[str]) -> None:
        self.base = base = _base(annotations)
        self._listings: dict[Path, dict[str, Path]] = {}
        subset = annotations.stem.removeprefix("instances_")
        usual = [base / subset, base / "images" / subset, annotations.parent, base, base / "images", base / "data"]
        # Splits often number their photos alike, so another split's folder is never searched.
        split = split_of(f"{base.name}/{annotations.stem}")
        others = [
            folder
            for parent in (base, base / "images")
            for folder in self._listing(parent).values()
            if folder.is_dir() and split_of(folder.name) in (None, split)
        ]
        self._usual, self._others = [folder for folder in usual if folder.is_dir()], others
        paths = {_parts(name) for name in file_names}
        self._endings = Counter(parts[start:] for parts in paths for start in range(len(parts)))

    def find(self, file_name: str) -> Path:
        if Path(file_name).is_absolute() and Path(file_name).is_file():
            return Path(file_name)
        parts = _parts(file_name)
        for start in range(len(parts)):
            ending = parts[start:]
            if start and self._endings[ending] > 1:
                break  # "day/1.jpg" and "night/1.jpg" cannot both be "1.jpg".
            for folder in self._usual:
                if path := self._below(folder, ending):
                    return path
            found = {path for folder in self._others if (path := self._below(folder, ending))}
            if len(found) > 1:
                raise InputError(f"{file_name} could be {' or '.join(sorted(map(str, found)))}.")
            if found:
                return found.pop()
        raise InputError(f"{file_name} is missing from {self.base}.")

    def _below(self, path: Path, parts: tuple[str, ...]) -> Path | None:
        for part in parts:
            path = path / part if (path / part).exists() else self._listing(path).get(_portable(part), path / part)
        return path if path.is_file() else None

    def _listing(self, folder: Path) -> dict[str, Path]:
        if folder not in self._listings:
            self._listings[folder] = {_portable(path.name): path for path in sorted(folder.glob("*"))}
        return self._listings[folder]


def _parts(file_name: str) -> tuple[str, ...]:
    return tuple(part for part in re.split(r"[\\/]|\?d=", file_name) if part)  # "?d=" is Label Studio's local storage.


def _portable(name: str) -> str:
    """Windows ignores case, macOS decomposes accents, and web tools write %20 for a space."""
    return unicodedata.normalize("NFC", unquote(name)).casefold()
