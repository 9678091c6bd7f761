"""Detections drawn on photos."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from workbench.analysis.frame import as_row, folder_of, record_of
from workbench.analysis.wording import row_label
from workbench.measure import jobs
from workbench.measure.gallery import Gallery, read_gallery
from workbench.processing.photos import ExifPolicy, pixels_of, read_photo
from workbench.reporting.style import PALETTE, WIDTH, new_axes, plain
from workbench.schema.artifact import locate
from workbench.schema.detections import BOX, Detections
from workbench.scoring.agreement import count_pairs, overlaps
from workbench.system.errors import InputError
from workbench.system.host import usable_cores, using_host
from workbench.system.storage import file_sha256, home_expanded
from workbench.system.worker import Worker

CONFIDENT = 0.5


def show(
    row: Any, photo: str | Path, ax: Axes | None = None, *, min_score: float = CONFIDENT, exif: ExifPolicy = "apply"
) -> Axes:
    """Run the row's own file, under its runtime, on a photo, and draw what it finds."""
    row = as_row(row)
    record, path = record_of(row), home_expanded(photo).absolute()
    if record.status != "ok" or record.artifact is None:
        raise InputError(f"{row.model} on {row.runtime} is {row.status}: {row.cause}")
    pixels, manifest = read_photo(path, exif), record.artifact.manifest
    photos = [jobs.PhotoFile(path, file_sha256(path), exif)]
    with using_host(alone=False), Worker() as worker:
        [found] = worker.stream(jobs.detect, locate(record.artifact), record.runtime, usable_cores(), photos)
    found = found.above(min_score)
    if manifest.classes:  # the other slots are padding or background
        found = found[np.isin(found.classes, list(manifest.classes))]
    title = f"{row.model} on {row.runtime}{'' if manifest.trained else ', untrained weights'}"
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
    ax.imshow(pixels, extent=(0, pixels.shape[1], pixels.shape[0], 0))  # boxes count from pixel corners
    ax.set_axis_off()
    ax.set_title(plain(title, 60), fontsize=10)
    for x, y, width, height, score, slot in np.asarray(found)[::-1]:
        colour = PALETTE[int(slot) % len(PALETTE)]
        ax.add_patch(Rectangle((x, y), width, height, fill=False, edgecolor=colour, linewidth=1.6))
        name = plain(f"{classes.get(int(slot), int(slot))} {score:.2f}")
        backing = {"facecolor": "white", "edgecolor": colour, "pad": 1, "alpha": 0.85}
        ax.text(max(x, 0), max(y, 0), name, fontsize=7, va="top", bbox=backing, clip_on=True)
    return ax


def gallery_of(row: Any) -> Gallery | None:
    accuracy = record_of(row).accuracy
    return read_gallery(folder_of(row), accuracy.key) if accuracy else None


def disagreements(first: Gallery, second: Gallery) -> list[int]:
    """Positions of the photos on which one has a confident detection that the other lacks, the worst first."""
    counts = []
    for one, other in zip(first.photos, second.photos, strict=True):
        ours, theirs = one.confident(CONFIDENT), other.confident(CONFIDENT)
        counts.append(len(ours) + len(theirs) - 2 * count_pairs(overlaps(ours, theirs) >= 0.5))
    return sorted((position for position, count in enumerate(counts) if count), key=lambda position: -counts[position])


def photo_figure(
    rows: pd.DataFrame, galleries: list[Gallery], position: int, min_score: float = CONFIDENT, width: float = WIDTH
) -> Figure:
    """One scored photo as each row saw it, with the true boxes dashed in white."""
    pixels = read_photo(galleries[0].photos[position].path, galleries[0].exif)
    down, across = (len(rows), 1) if width < WIDTH else (1, len(rows))
    height = min(width / across * pixels.shape[0] / pixels.shape[1], 5) + 0.4
    figure = Figure((width, height * down), layout="constrained")
    axes = figure.subplots(down, across, squeeze=False).flat
    for ax, row, gallery in zip(axes, rows.itertuples(), galleries, strict=True):
        scored = gallery.photos[position]
        for x, y, *sides, _ in scored.truth:
            ax.add_patch(Rectangle((x, y), *sides, fill=False, edgecolor="white", linestyle="--", linewidth=0.9))
        draw_boxes(ax, pixels, scored.confident(min_score), dict(enumerate(gallery.classes)), row_label(row, rows))
    return figure
