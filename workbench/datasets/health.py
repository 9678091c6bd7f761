"""What in a dataset would distort any model's AP. Each finding has a count and an example."""

from collections.abc import Iterator, Sequence

import numpy as np

from workbench.datasets.annotations import CLASS, CROWD
from workbench.device.schema.notice import Kind, Notice

SERIOUS = 0.05  # of the boxes or photos. Fewer move AP by less than its own noise
MANY_CROWDS = 0.15  # of the objects. COCO has about 0.01
MANY_STRAYS = 0.2  # of the labelled photos. Those that are left are scored rightly, but may not stand for the whole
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


def counted_notice(count: int, total: int, text: str, serious: bool = True) -> Notice:
    kind = Kind.DOUBTFUL_DATA if serious and count >= SERIOUS * total else Kind.UNSURE_AP
    return Notice(kind, f"{count:,} of the {total:,} {text}.")


def of_boxes(truths: Sequence[np.ndarray], names: Sequence[str]) -> Iterator[Notice]:
    """`names` are those of the photos."""
    total = sum(map(len, truths))
    repeats = [len(rows) - len({*map(tuple, rows[:, : CLASS + 1].round().tolist())}) for rows in truths]
    if any(repeats):
        worst = names[repeats.index(max(repeats))]
        text = f"boxes are listed twice, as in {worst}, and no model can find a repeat. Remove them"
        yield counted_notice(sum(repeats), total, text)
    crowds = [int((rows[:, CROWD] == 1).sum()) for rows in truths]
    if sum(crowds) > MANY_CROWDS * total:
        text = f"objects are marked as crowds, as in {names[crowds.index(max(crowds))]}, so missing them costs no AP. "
        text += "Some tools mark every mask so: set `iscrowd` to 0 on single objects"
        yield counted_notice(sum(crowds), total, text)


def of_reading(changes: Sequence[str], names: Sequence[str]) -> Iterator[Notice]:
    for change, (what, serious) in CHANGES.items():
        if count := changes.count(change):
            yield counted_notice(count, len(names), f"photos, such as {names[changes.index(change)]}, {what}", serious)


def of_lost_labels(strays: Sequence[str], bare: Sequence[str], photos: int) -> list[Notice]:
    """`strays` are the labels that name no photo, and `bare` the photos that have no labels."""
    if len(strays) > len(bare) and len(strays) >= MANY_STRAYS * (photos + len(strays)):
        text = f"labelled photos are missing, such as that of {strays[0]}. Add them, or remove their labels"
        return [counted_notice(len(strays), photos - len(bare) + len(strays), text)]
    if not (strays and bare):
        return []
    text = f"photos seem to have lost their labels: {bare[0]} has none, and {strays[0]} belongs to no photo. "
    text += "Every find there counts as a false alarm, so make the names agree"
    return [counted_notice(min(len(strays), len(bare)), photos, text)]
