"""Detections drawn on photos."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from workbench.analysis.frame import record_of
from workbench.device.detector import detect
from workbench.device.schema.artifact import locate
from workbench.device.system.errors import InputError
from workbench.device.system.hardware import usable_cores
from workbench.device.system.host import using_host
from workbench.device.system.storage import file_sha256, home_expanded
from workbench.device.system.worker import Worker
from workbench.processing.boxes import BOX, Detections
from workbench.processing.photos import ExifPolicy, PhotoFile, pixels_of, read_photo
from workbench.reporting.labels import label_boxes
from workbench.reporting.style import PALETTE, new_axes, plain, show_photo

CONFIDENT = 0.5
MOST_LABELS = 60  # More have no room on a photo. The surest detections get them.


def show(
    row: Any, photo: str | Path, ax: Axes | None = None, *, min_score: float = CONFIDENT, exif: ExifPolicy = "apply"
) -> Axes:
    """Run the row's own file, under its runtime, on a photo, and draw what it finds."""
    record, path = record_of(row), home_expanded(photo).absolute()
    if record.status != "ok" or record.artifact is None:
        raise InputError(f"{record.model} on {record.runtime} is {record.status}: {record.cause}")
    pixels, manifest = read_photo(path, exif), record.artifact.manifest
    photos = [PhotoFile(path, file_sha256(path), exif)]
    with using_host(alone=False), Worker() as worker:
        [found] = worker.stream(detect, locate(record.artifact), record.runtime, usable_cores(), photos)
    found = found.as_shipped().above(min_score)
    if manifest.classes:  # the other slots are padding or background
        found = found[np.isin(found.classes, list(manifest.classes))]
    title = (
        f"{record.model} on {record.runtime} ({record.precision}){'' if manifest.trained else ', untrained weights'}"
    )
    return draw_boxes(new_axes(ax), pixels, found, manifest.classes, title)


def draw(
    photo: str | Path | np.ndarray,
    found: pd.DataFrame,
    ax: Axes | None = None,
    *,
    title: str = "",
    exif: ExifPolicy = "apply",
) -> Axes:
    """Boxes on a photo, from a table such as `Runner.detect` gives: category, score, x, y, width and height."""
    if missing := [name for name in ("category", "score", *BOX) if name not in found]:
        raise InputError(f"Drawing needs the column `{missing[0]}`.")
    slots, names = pd.factorize(found.category, sort=True)
    boxes = Detections(found[BOX].to_numpy(float), found.score.to_numpy(float), slots)
    return draw_boxes(new_axes(ax), pixels_of(photo, exif), boxes, dict(enumerate(names)), title)


def draw_boxes(ax: Axes, pixels: np.ndarray, found: Detections, classes: Mapping[int, str], title: str) -> Axes:
    show_photo(ax, pixels, title)
    labels = []
    for x, y, width, height, score, slot in np.asarray(found[np.argsort(-found.scores, kind="stable")]):
        colour = PALETTE[int(slot) % len(PALETTE)]
        ax.add_patch(Rectangle((x, y), width, height, fill=False, edgecolor=colour, linewidth=1.6))
        labels.append((plain(f"{classes.get(int(slot), int(slot))} {score:.2f}"), (x, y)))
    label_boxes(ax, labels[:MOST_LABELS])
    return ax
