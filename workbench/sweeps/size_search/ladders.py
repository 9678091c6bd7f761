"""The sizes that a search may try."""

import math
import statistics
from dataclasses import replace
from typing import NamedTuple

from workbench.datasets.dataset import Dataset
from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.manifest import MAX_SIDE
from workbench.device.system.errors import InputError, SizeError
from workbench.device.system.worker import StandingWorker
from workbench.export.order import Order
from workbench.models.source import Source
from workbench.models.spec import Spec
from workbench.sweeps.given_files import free_size_export
from workbench.sweeps.plan import orders_for
from workbench.sweeps.settings import Settings

Size = tuple[int, int]
STEP = 32  # until a model says that it needs another
USUAL_SIDE = 640  # for a model that names no size of its own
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
    shaped = [
        (less, more) if aspect > 1 else (more, less) for less, more in zip(short, sides, strict=True) if less < more
    ]
    return [squares, shaped] if shaped else [squares]


class Start(NamedTuple):
    spec: Spec
    side: int  # that the model was made for
    orders: list[Order]  # at that side. Those at any other will be like them


def at_own_size(spec: Spec, settings: Settings, helper: StandingWorker) -> Start:
    """Refuses a model that takes no other."""
    try:
        orders = orders_for([replace(spec, auto=False)], settings, helper)
    except InputError:  # It may only lack a size. Any other fault shows again.
        try:
            orders = orders_for([spec.at((USUAL_SIDE, USUAL_SIDE))], settings, helper)
        except SizeError as error:
            side = USUAL_SIDE // error.step * error.step
            orders = orders_for([spec.at((side, side))], settings, helper)
    if len({order.model for order in orders}) > 1:
        raise InputError(f"@auto takes one model, and {'+'.join(spec.parts)} holds several. Name each.")
    return Start(spec, min(_own_side(order.source) for order in orders), orders)


def _own_side(source: Source | ArtifactFile | Exception) -> int:
    if isinstance(source, Exception):
        raise source
    if isinstance(source, Source):
        return max(source.size or [USUAL_SIDE])
    if source.free_size and not source.method:
        return max(source.manifest.size)
    raise InputError(
        f"{source.path.name} takes only {source.manifest.size[0]}x{source.manifest.size[1]}, so @auto "
        "has nothing to search. Give an ONNX file with a free input size, or the model that it came from. "
        f"Ultralytics exports one with\n  {free_size_export(source.path.with_suffix('.pt'))}\n"
        'and torch.onnx.export with dynamic_axes={"input": {2: "height", 3: "width"}}.'
    )


def coarse(ladder: list[Size]) -> list[Size]:
    """From the largest down, each with at most two fifths of the pixels of the one before."""
    chosen = ladder[-1:]
    for size in reversed(ladder):
        if pixels(size) <= 0.4 * pixels(chosen[-1]) and min(size) >= 96:
            chosen.append(size)
    return chosen
