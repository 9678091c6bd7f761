"""How figures look. Colour never carries a meaning alone, so they also read in print."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from workbench.runtimes import RUNTIMES

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
PALETTE = ["#0072B2", "#D55E00", "#E69F00", "#CC79A7", "#56B4E9", "#009E73", "#555555"]
MARKERS = "osDvP^X"
INK, FAINT = "#222222", "#777777"
WIDTH = 8.5
MAX_LABEL = 44


def runtime_style(runtime: str, precision: str = "fp32", **more: Any) -> dict[str, Any]:
    index = list(RUNTIMES).index(runtime) if runtime in RUNTIMES else -1
    colour, hollow = PALETTE[index % len(PALETTE)], precision != "fp32"
    face, line = ("white", "--" if precision == "int8" else ":") if hollow else (colour, "-")
    marker = MARKERS[index % len(MARKERS)]
    return {"color": colour, "marker": marker, "markerfacecolor": face, "linestyle": line, **more}


def plain(text: str, most: int = MAX_LABEL) -> str:
    """A user's text for matplotlib, which would read it as mathematics between dollar signs."""
    text = " ".join(text.split())
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[-(most // 2 - 1) :]}"
    return text.replace("$", r"\$")


def new_axes(ax: Axes | None = None, height: float = 5) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(WIDTH, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="#e6e6e6", linewidth=0.6)
    ax.set_axisbelow(True)
    ax.tick_params(labelsize=9)
    return ax


def label_log_axis(axis: Axis) -> None:
    """Plain numbers, as many as fit the range. Call it once the data is drawn."""
    decades = float(np.log10(np.divide(*axis.get_view_interval()[::-1])))
    steps = (1,) if decades > 3 else (1, 2, 5) if decades > 1.3 else (1, 1.5, 2, 3, 5, 7)
    axis.set_major_locator(LogLocator(subs=steps) if decades > 0.5 else MaxNLocator(6, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.6g}"))
    axis.set_minor_formatter(NullFormatter())


def legend_beside(ax: Axes, handles: list[Any]) -> None:
    labels = [handle.get_label() for handle in handles]
    ax.legend(
        handles, labels, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=8.5, handlelength=2.6
    )


def image_bytes(figure: Figure, kind: str = "png", dpi: int = 170) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=dpi, facecolor="white")
    return buffer.getvalue()
