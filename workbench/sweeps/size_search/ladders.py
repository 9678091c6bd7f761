"""The sizes that a search may try."""

import math
import statistics

from workbench.datasets.dataset import Dataset
from workbench.device.schema.manifest import MAX_SIDE
from workbench.sweeps.plan import USUAL_SIDE

Size = tuple[int, int]
STEP = 32  # until a model says that it needs another
GROWTH = 1.1  # the least from one side to the next


def pixels(size: Size) -> int:
    return size[0] * size[1]


def distance(one: Size, other: Size) -> float:
    return abs(math.log(pixels(one) / pixels(other)))


def ladders(own_side: int, step: int, dataset: Dataset | None) -> list[list[Size]]:
    """Squares and, unless the photos are square, sizes of their shape. Both go up to twice the model's own side."""
    reach = 1 if dataset and dataset.smoke_set else 2  # A smoke test is not worth the slowest sizes.
    sides = [step]
    while (side := math.ceil(sides[-1] * GROWTH / step) * step) <= min(MAX_SIDE, reach * max(own_side, USUAL_SIDE)):
        sides.append(side)
    if own_side % step == 0:
        sides = sorted({*sides, own_side})
    squares = [(side, side) for side in sides]
    aspect = statistics.median(photo.width / photo.height for photo in dataset.photos) if dataset else 1
    short = [max(1, round(side / max(aspect, 1 / aspect) / step)) * step for side in sides]
    wide = [(less, more) for less, more in zip(short, sides, strict=True) if less < more]
    shaped = wide if aspect > 1 else [(more, less) for less, more in wide]
    return [squares, shaped] if shaped else [squares]


def coarse(ladder: list[Size]) -> list[Size]:
    """From the largest down, each with at most two fifths of the pixels of the one before."""
    chosen = ladder[-1:]
    for size in reversed(ladder):
        if pixels(size) <= 0.4 * pixels(chosen[-1]) and min(size) >= 96:
            chosen.append(size)
    return chosen
