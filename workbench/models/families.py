"""How well-known exports lay out their outputs, and the manifest that reads each. docs/models.md shows this table."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from workbench.processing.columns import Shape


class Family(NamedTuple):
    name: str
    outputs: tuple[str, ...]  # the first outputs' shapes, for n boxes and c classes
    manifest: tuple[str, ...]


UNDECODED = (
    "YOLOX and NanoDet export such rows undecoded, as offsets from their cells in strides, which no manifest reads. "
    "Export the model with its decoding: YOLOX has --decode_in_inference, and for NanoDet, end `forward` with it."
)
NO_DECODER_FITS = (
    "If no decoder fits, as with a grid of cells that is not decoded, leave it out. `--untrained` then times the file, "
    'and wb.Runner opens it, to be scored with a function: see "A decoder of your own" in docs/models.md.'
)
SKIP_FIRST = "If the first score is for the background, as SSD's is, put `skip` before `scores` in `columns`."
NO_DECODER_GIVEN = "This file has no decoder. Name one in its manifest, or give a function of your own as `decoder=`."
_LETTERBOX = ("resize: letterbox", "antialias: false")
_IMAGENET = ("mean: [0.485, 0.456, 0.406]", "std: [0.229, 0.224, 0.225]")


def _rows(columns: str, *more: str) -> tuple[str, ...]:
    return ("decoder: rows", f"columns: [{columns}]", *more)


FAMILIES = [
    Family(
        "YOLOv5, and YOLOv7 with --grid",
        ("1, n, 5 + c",),
        _rows("box, objectness, scores", "box_format: cxcywh", "nms: true", *_LETTERBOX),
    ),
    Family("YOLOv7 with --end2end", ("n, 7",), _rows("skip, box, class, score", *_LETTERBOX)),
    Family("YOLOv8 and later, raw", ("1, 4 + c, n",), ("decoder: yolo-raw", *_LETTERBOX)),
    Family("YOLOv8 and later, end to end", ("1, n, 6",), _rows("box, score, class", *_LETTERBOX)),
    Family("YOLO-NAS without NMS", ("1, n, 4", "1, n, c"), _rows("box, scores", "nms: true", *_LETTERBOX)),
    Family("YOLO-NAS, flat format", ("n, 7",), _rows("skip, box, score, class", *_LETTERBOX)),
    Family(
        "YOLO-NAS, batch format",
        ("1, 1", "1, n, 4", "1, n", "1, n"),
        _rows("box, score, class", "outputs: [1, 2, 3]", *_LETTERBOX),
    ),
    Family("PaddleDetection", ("n, 6",), _rows("class, score, box", "antialias: false")),
    Family("MMDeploy", ("1, n, 5", "1, n"), _rows("box, score, class", *_LETTERBOX, *_IMAGENET)),
    Family("torchvision", ("n, 4", "n", "n"), ("decoder: boxes-scores-labels", "antialias: false")),
    Family("DETR", ("1, n, 4", "1, n, 1 + c"), ("decoder: softmax", "outputs: [0, 1]", *_IMAGENET)),
    Family("DETR from transformers", ("1, n, 1 + c", "1, n, 4"), ("decoder: softmax", "outputs: [1, 0]", *_IMAGENET)),
    Family("RF-DETR", ("1, n, 4", "1, n, c"), ("decoder: sigmoid", "antialias: false", *_IMAGENET)),
]


def mask_coefficients(shapes: Sequence[Shape]) -> int:
    """The columns that a YOLO segmentation export adds to each box, one for each of its prototype masks."""
    return next((shape[1] or 0 for shape in shapes[1:] if len(shape) == 4), 0)


def suggestions(shapes: Sequence[Shape], classes: int | None, size: tuple[int, int] | None = None) -> str:
    """For a refusal: the manifests of the families whose outputs have these shapes, and the way out if none does."""
    lines = []
    for family in fitting(shapes, classes):
        lines.append(f"The outputs are shaped like those of {family.name}, which is read with:")
        lines += [f"    {line}" for line in family.manifest]
    if size and has_a_row_for_each_cell(shapes, size):
        lines.append(f"It has a row for each cell of its grids. {UNDECODED}")
    return "\n".join([*lines, NO_DECODER_FITS])


def has_a_row_for_each_cell(shapes: Sequence[Shape], size: tuple[int, int]) -> bool:
    cells = [math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in (8, 16, 32, 64)]
    return any(len(shape) == 3 and shape[1] in (cells[0], sum(cells[:3]), sum(cells)) for shape in shapes)


def fitting(shapes: Sequence[Shape], classes: int | None) -> list[Family]:
    """Those that fit this number of classes or, if none does, any number."""

    def fits(shape: Shape, pattern: str, classes: int | None) -> bool:
        if len(terms := pattern.split(", ")) != len(shape):
            return False
        sides = {term: side for term, side in zip(terms, shape, strict=True) if side is not None}
        for term, side in sides.items():
            fixed = sum(int(part) for part in term.split(" + ") if part.isdigit())
            if "c" in term:  # without a count, boxes are taken to outnumber classes
                lowest, highest = (classes, classes) if classes else (1, sides.get("n", side))
                if not any(lowest <= side - fixed - more <= highest for more in (0, masks)):
                    return False
            elif term != "n" and side not in (fixed, fixed + masks):
                return False
        return True

    masks = mask_coefficients(shapes)
    found = [
        family
        for family in FAMILIES
        if len(shapes) >= len(family.outputs)
        and all(fits(shape, pattern, classes) for shape, pattern in zip(shapes, family.outputs, strict=False))
    ]
    # Those that explain the most outputs.
    found = [family for family in found if len(family.outputs) == max(len(other.outputs) for other in found)]
    return fitting(shapes, None) if classes and not found else found
