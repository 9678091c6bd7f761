"""What in a dataset would distort any model's AP. Each finding has a count and an example."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from workbench.datasets.annotations import CLASS, CROWD, Split
from workbench.device.schema.notice import Kind, Notice
from workbench.device.system.errors import InputError
from workbench.device.system.storage import file_sha256

SERIOUS = 0.05  # of the boxes or photos. Fewer move AP by less than its own noise
MANY_CROWDS = 0.15  # of the objects. COCO has about 0.01
HEAD_BYTES = 4096
# What reading does to a photo's colours, and whether that is seldom what was meant.
CHANGES = {
    "fourth band": (
        "have a fourth band that is tagged as alpha, and are laid over white by it. If it is infrared or depth, save "
        "them with three bands",
        True,
    ),
    "dropped band": ("have a further band, which is left out", False),
    "transparency": ("have transparency, which is laid over white", False),
    "few bits": (
        "keep levels of at most 14 bits in 16, as 12-bit cameras write them, and come out nearly black. Scale them to "
        "the full range, or to 8 bits",
        True,
    ),
}


def _notice(count: int, total: int, text: str, serious: bool = True) -> Notice:
    kind = Kind.DOUBTFUL_DATA if serious and count >= SERIOUS * total else Kind.UNSURE_AP
    return Notice(kind, f"{count:,} of the {total:,} {text}.")


def of_boxes(truths: Sequence[np.ndarray], names: Sequence[str]) -> Iterator[Notice]:
    """`names` are those of the photos."""
    total = sum(map(len, truths))
    repeats = [len(rows) - len({*map(tuple, rows[:, : CLASS + 1].round().tolist())}) for rows in truths]
    if any(repeats):
        worst = names[repeats.index(max(repeats))]
        text = f"boxes are listed twice, as in {worst}, and no model can find a repeat. Remove them"
        yield _notice(sum(repeats), total, text)
    crowds = [int((rows[:, CROWD] == 1).sum()) for rows in truths]
    if sum(crowds) > MANY_CROWDS * total:
        text = f"objects are marked as crowds, as in {names[crowds.index(max(crowds))]}, so missing them costs no AP. "
        yield _notice(sum(crowds), total, text + "Some tools mark every mask so: set `iscrowd` to 0 on single objects")


def of_reading(changes: Sequence[str], names: Sequence[str]) -> Iterator[Notice]:
    for change, (what, serious) in CHANGES.items():
        if count := changes.count(change):
            yield _notice(count, len(names), f"photos, such as {names[changes.index(change)]}, {what}", serious)


def of_leaks(photos: dict[Path, str], train: Split) -> Iterator[Notice]:
    """`photos` has the hash of each scored one. Only a training photo that begins as one of them is read in full."""
    by_size, leaked = defaultdict(list), dict[Path, Path]()
    for path in photos:
        by_size[path.stat().st_size].append(path)
    heads = {_head(path) for path in photos}
    for other in _photos_of(train):
        with contextlib.suppress(OSError):
            if (twins := by_size.get(other.stat().st_size)) and _head(other) in heads:
                sha256 = file_sha256(other)
                leaked |= {path: other for path in twins if photos[path] == sha256}
    if leaked:
        path, other = next(iter(leaked.items()))
        text = f"scored photos are also in the train split, such as {path.name}, which is {other.name} there. "
        yield _notice(len(leaked), len(photos), text + "That flatters a model that was trained on it: remove them")


def _head(path: Path) -> int:
    with path.open("rb") as file:
        return hash(file.read(HEAD_BYTES))


def _photos_of(split: Split) -> list[Path]:
    """As many as can be found. The train split is not what was asked for, so its faults stop nothing."""
    found = []
    with contextlib.suppress(InputError):
        if split.list_photos:
            return split.list_photos()
        annotations = split.read()
        for entry in annotations.images:
            with contextlib.suppress(InputError):
                found.append(annotations.find_photo(entry.file_name))
    return found
