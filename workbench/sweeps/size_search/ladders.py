"""The sizes that a search may try."""

import math
import statistics
from dataclasses import replace

from workbench.datasets.dataset import Dataset
from workbench.device.schema.manifest import MAX_SIDE
from workbench.device.system.errors import InputError, SizeError
from workbench.models.source import Source
from workbench.models.spec import Spec
from workbench.sweeps.given_files import free_size_export
from workbench.sweeps.planned_variant import Failure, Ready
from workbench.sweeps.step1_plan import Plan, make_plan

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


def own_side(spec: Spec, plan: Plan) -> int:
    """The side that the model was made for. Refuses one that takes no other."""

    def state_of(spec: Spec) -> object:
        asked = {"models": [str(spec)], "runtimes": ["onnxruntime", "executorch"], "precisions": ["fp32"]}
        variants = make_plan(plan.settings.model_copy(update=asked), plan.hosts).variants
        if len({variant.model for variant in variants}) > 1:
            raise InputError(f"@auto takes one model, and {'+'.join(spec.parts)} holds several. Name each.")
        return next(
            (v.state for v in variants if v.runtime.name != "onnxruntime" and isinstance(v.state, Ready)),
            variants[0].state,
        )

    try:
        state = state_of(replace(spec, auto=False))
    except InputError:  # It may only lack a size. Any other fault shows again.
        try:
            state = state_of(spec.at((USUAL_SIDE, USUAL_SIDE)))
        except SizeError:
            return USUAL_SIDE
    match state:
        case Failure(error) if isinstance(error, InputError):
            raise error
        case Ready(artifact) if artifact.free_size and not artifact.method:
            return max(artifact.manifest.size)
        case Ready(artifact):
            raise InputError(
                f"{artifact.path.name} takes only {artifact.manifest.size[0]}x{artifact.manifest.size[1]}, so @auto "
                "has nothing to search. Give an ONNX file with a free input size, or the model that it came from. "
                f"Ultralytics exports one with\n  {free_size_export(artifact.path.with_suffix('.pt'))}\n"
                'and torch.onnx.export with dynamic_axes={"input": {2: "height", 3: "width"}}.'
            )
        case Source(size=size) if size:
            return max(size)
    return USUAL_SIDE


def coarse(ladder: list[Size]) -> list[Size]:
    """From the largest down, each with at most two fifths of the pixels of the one before."""
    chosen = ladder[-1:]
    for size in reversed(ladder):
        if pixels(size) <= 0.4 * pixels(chosen[-1]) and min(size) >= 96:
            chosen.append(size)
    return chosen
