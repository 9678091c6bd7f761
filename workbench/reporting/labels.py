"""Label points so that no two labels overlap. adjustText only tries to, and fails in a crowd."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from workbench.reporting.style import INK, lay_out

NEAR_POINTS = 14  # further than this from its point, a label gets a leader line
FAR_POINTS = 60  # a longer line is as hard to follow as one that crosses a marker
MARKER_POINTS = 9.5  # the room that a marker needs
NONE = np.empty((0, 2))


def spread_markers(ax: Axes, points: np.ndarray) -> np.ndarray:
    """(n, 2) places in which no marker hides another: each point's own, or the nearest free one. The first stays."""
    lay_out(ax)
    room, frame = MARKER_POINTS * ax.figure.dpi / 72, ax.get_window_extent()
    # Sideways comes first, and to the point's own side of its neighbour, so that no order of AP or latency changes.
    grid = np.array([(across, up) for across in np.arange(0, 12, 0.25) for up in np.arange(-12, 12, 0.5)])
    offsets, taken = room * grid[np.argsort(np.hypot(grid[:, 0], 4 * grid[:, 1]), kind="stable")], np.empty((0, 2))
    dots = ax.transData.transform(points)
    for number, dot in enumerate(dots):
        neighbour = min(dots[:number], key=lambda other: np.hypot(*(other - dot)), default=dot)
        places = dot + offsets * (-1 if dot[0] < neighbour[0] else 1, 1)
        clashes = (np.linalg.norm(places[:, None] - taken, axis=2) < room).sum(axis=1)
        taken = np.vstack([taken, places[np.argmin(clashes + _outside(np.hstack([places, places]), frame))]])
    return ax.transData.inverted().transform(taken)


def label_points(
    ax: Axes,
    labels: Sequence[tuple[str, float, float]],
    markers: np.ndarray,
    keep_clear: np.ndarray = NONE,
    fontsize: int = 9,
) -> None:
    """Give each (text, x, y) the nearest free place. `markers` and `keep_clear` are (n, 2) points not to cover."""
    lay_out(ax)
    point, frame = ax.figure.dpi / 72, ax.get_window_extent()
    dots = ax.transData.transform(markers)
    ends = ax.transData.transform(keep_clear)
    taken = np.vstack([_around(dots, 5 * point), _around(ends, 2 * point)])
    angles = np.radians([135, 45, -45, -135, 0, 180, 90, -90, 20, 160, -20, -160, 70, 110, -70, -110])
    radii = np.repeat(np.array([7, *range(NEAR_POINTS + 1, 400, 5)]), len(angles))
    directions = np.tile(np.column_stack([np.cos(angles), np.sin(angles)]), (len(radii) // len(angles), 1))
    size = fontsize if len(labels) <= 15 else 7
    style: dict[str, Any] = {"fontsize": size, "color": INK, "ha": "center", "va": "center"}
    for text, x, y in labels:
        probe = ax.text(x, y, text, **style)
        half = np.array(probe.get_window_extent().size) / 2 + 1.5 * point
        probe.remove()
        offsets = directions * radii[:, None] * point + np.sign(directions.round(3)) * half
        boxes = _around(ax.transData.transform((x, y)) + offsets, half)
        clashes = ((boxes[:, None, :2] < taken[:, 2:]) & (boxes[:, None, 2:] > taken[:, :2])).all(axis=2).sum(axis=1)
        # Without a leader line, a label must lie clearly nearer to its own marker than to any other.
        near, within_reach = boxes[radii <= NEAR_POINTS, None], radii <= FAR_POINTS
        gaps = np.linalg.norm(np.maximum(np.maximum(near[..., :2] - dots, dots - near[..., 2:]), 0), axis=2)
        misleads, crosses = np.zeros(len(boxes)), np.ones(len(boxes))
        misleads[radii <= NEAR_POINTS] = (gaps < NEAR_POINTS * point).sum(axis=1) > 1
        crosses[within_reach] = _crossings(ax, (x, y), (directions * radii[:, None] * point)[within_reach], taken)
        chosen = int(np.argmin(clashes + misleads + crosses / 2 + 1000 * _outside(boxes, frame)))
        taken = np.vstack([taken, boxes[chosen]])
        offset = offsets[chosen] / point
        if radii[chosen] > NEAR_POINTS:
            edge = tuple(directions[chosen] * radii[chosen])
            leader = {"arrowstyle": "-", "color": INK, "linewidth": 0.6, "shrinkA": 0, "shrinkB": 4}
            ax.annotate("", (x, y), edge, textcoords="offset points", arrowprops=leader, zorder=4).set_in_layout(False)
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5, "alpha": 0.8}
        ax.annotate(
            text, (x, y), tuple(offset), textcoords="offset points", bbox=backing, zorder=5, **style
        ).set_in_layout(False)


def label_boxes(ax: Axes, labels: Sequence[tuple[str, Sequence[float]]]) -> None:
    """On a photo: each (text, box) beside the box's top left corner. Call it once all else is drawn."""
    (_, width), (height, _) = ax.get_xlim(), ax.get_ylim()
    corners = np.clip(np.reshape([box[:2] for _, box in labels], (-1, 2)), 0, (width, height))
    label_points(ax, [(text, x, y) for (text, _), (x, y) in zip(labels, corners, strict=True)], corners, fontsize=7)


def _crossings(ax: Axes, start: tuple[float, float], reaches: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """Whether a leader line of each reach would run over another marker or label."""
    origin = ax.transData.transform(start)
    others = taken[~((taken[:, :2] <= origin) & (origin <= taken[:, 2:])).all(axis=1)]
    along = origin + reaches[:, None, None] * np.linspace(0.2, 1, 6)[:, None, None]
    return ((others[:, :2] < along) & (along < others[:, 2:])).all(axis=3).any(axis=(1, 2))


def _around(centres: np.ndarray, half: Any) -> np.ndarray:
    """(n, 4) boxes."""
    return np.hstack([centres - half, centres + half])


def _outside(boxes: np.ndarray, frame: Bbox) -> np.ndarray:
    return np.count_nonzero((boxes[:, :2] < frame.min) | (boxes[:, 2:] > frame.max), axis=1) > 0
