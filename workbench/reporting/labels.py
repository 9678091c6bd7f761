"""Label points so that no two labels overlap. adjustText only tries to, and fails in a crowd."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from workbench.reporting.style import INK

NEAR_POINTS = 14  # further than this from its point, a label gets a leader line
CROWD = 8  # of labels, past which nearness no longer shows whose a label is


def label_points(ax: Axes, labels: Sequence[tuple[str, float, float]], markers: np.ndarray) -> None:
    """Give each (text, x, y) the nearest free place. `markers` (n, 2) are the data points to keep clear of."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()  # the layout must be settled before anything is measured
    point, frame = figure.dpi / 72, ax.get_window_extent()
    dots = ax.transData.transform(markers)
    taken = np.hstack([dots - 4 * point, dots + 4 * point])
    angles = np.radians([135, 45, -45, -135, 0, 180, 90, -90, 20, 160, -20, -160, 70, 110, -70, -110])
    radii = np.repeat(np.arange(8 if len(labels) <= CROWD else NEAR_POINTS + 1, 400, 5), len(angles))
    directions = np.tile(np.column_stack([np.cos(angles), np.sin(angles)]), (len(radii) // len(angles), 1))
    style: dict[str, Any] = {"fontsize": 9 if len(labels) <= 15 else 7, "color": INK, "ha": "center", "va": "center"}
    for text, x, y in labels:
        probe = ax.text(x, y, text, **style)
        half = np.array(probe.get_window_extent().size) / 2 + 1.5 * point
        probe.remove()
        offsets = directions * radii[:, None] * point + np.sign(directions.round(3)) * half
        boxes = np.hstack([offsets - half, offsets + half]) + np.tile(ax.transData.transform((x, y)), 2)
        clashes = ((boxes[:, None, :2] < taken[:, 2:]) & (boxes[:, None, 2:] > taken[:, :2])).all(axis=2).sum(axis=1)
        chosen = int(np.argmin(clashes + 1000 * _outside(boxes, frame)))
        taken = np.vstack([taken, boxes[chosen]])
        offset = offsets[chosen] / point
        if radii[chosen] > NEAR_POINTS:
            edge = tuple(directions[chosen] * radii[chosen])
            leader = {"arrowstyle": "-", "color": INK, "linewidth": 0.6, "shrinkA": 0, "shrinkB": 3}
            ax.annotate("", (x, y), edge, textcoords="offset points", arrowprops=leader, zorder=4).set_in_layout(False)
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5, "alpha": 0.8}
        ax.annotate(
            text, (x, y), tuple(offset), textcoords="offset points", bbox=backing, zorder=5, **style
        ).set_in_layout(False)


def _outside(boxes: np.ndarray, frame: Bbox) -> np.ndarray:
    return np.count_nonzero((boxes[:, :2] < frame.min) | (boxes[:, 2:] > frame.max), axis=1) > 0
