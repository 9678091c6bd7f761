"""The figures behind the main one. Each takes `ax=None` and returns the Axes."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from workbench.analysis.frame import record_of
from workbench.analysis.wording import rounded, row_label
from workbench.reporting.labels import label_points
from workbench.reporting.style import FAINT, INK, label_log_axis, legend_beside, new_axes, plain, runtime_style
from workbench.schema import latency

CLASSES_SHOWN = 24


def plot_distributions(runs: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Every timed call of every row."""
    ax = new_axes(ax, 1.1 + 0.24 * len(runs))
    jitter = np.random.default_rng(0)
    for place, row in enumerate(runs.itertuples()):
        calls = latency.samples(record_of(row).timing.processes).ravel()  # type: ignore[union-attr]
        colour = runtime_style(row.runtime)["color"]
        ax.scatter(calls, place + jitter.uniform(-0.25, 0.25, len(calls)), 7, colour, alpha=0.45, linewidths=0)
    places = range(len(runs))
    handles = ax.plot(runs.latency_ms, places, "|", color=INK, markersize=13, markeredgewidth=1.6, label="median")
    handles += ax.plot(runs.p90_ms, places, "3", color=INK, markersize=8, label="p90")
    ax.set(xscale="log", xlabel="Latency of single calls (ms, log scale)", ylim=(len(runs) - 0.4, -0.6))
    ax.set_yticks(places, [plain(row_label(row, runs), 60) for row in runs.itertuples()], fontsize=8.5)
    label_log_axis(ax.xaxis)
    legend_beside(ax, list(handles))
    return ax


def plot_thread_scaling(runs: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Latency at each thread count, with 95% intervals."""
    ax = new_axes(ax, 3.8 + 0.08 * runs.model.nunique())
    handles = {}
    for (_, runtime, precision), line in runs.sort_values("threads").groupby(["model", "runtime", "precision"]):
        style = runtime_style(runtime, precision, markersize=5, linewidth=1.1)
        spread = [line.latency_ms - line.latency_low, line.latency_high - line.latency_ms]
        ax.errorbar(line.threads, line.latency_ms, spread, elinewidth=0.8, **style)
        name = runtime + f", {precision}" * (precision != "fp32")
        handles[name] = Line2D([], [], label=name, **style)
    ax.set(xscale="log", yscale="log", xlabel="Threads", ylabel="Latency, median (ms, log scale)")
    counts = sorted(runs.threads.unique())
    ax.set_xticks(counts, list(map(str, counts)))
    ax.set_xticks([], minor=True)
    ax.margins(x=0.25)
    label_log_axis(ax.yaxis)
    legend_beside(ax, list(handles.values()))
    ends = runs.sort_values("threads", kind="stable").drop_duplicates("model")
    labels = [(plain(row.model, 30), row.threads, row.latency_ms) for row in ends.itertuples()]
    label_points(ax, labels, runs[["threads", "latency_ms"]].to_numpy())
    return ax


def plot_classes(runs: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """AP by class for a few rows: all classes or, of many, those on which the rows differ most."""
    by_class = pd.DataFrame(
        {row_label(row, runs): record_of(row).accuracy.by_class for row in runs.itertuples()}  # type: ignore[union-attr]
    )
    spread = by_class.max(axis=1) - by_class.min(axis=1) if len(runs) > 1 else -by_class.iloc[:, 0]
    shown = by_class.loc[spread.nlargest(CLASSES_SHOWN).index].sort_values(by_class.columns[0], ascending=False)
    ax = new_axes(ax, max(2.2, 1.2 + 0.2 * len(shown)))
    places = np.arange(len(shown))
    ax.hlines(places, shown.min(axis=1), shown.max(axis=1), color=FAINT, linewidth=0.6)
    handles: list[Any] = []
    # Shapes in grey, because the colours mean runtimes everywhere else.
    for name, marker, face in zip(shown, "osD^", (INK, "#aaaaaa", "none", "none"), strict=False):
        shape: dict[str, Any] = {"color": INK, "markerfacecolor": face, "markersize": 5.5, "markeredgewidth": 0.8}
        handles += ax.plot(shown[name], places, marker, label=plain(name), **shape)
    ax.set(xlabel="AP of the class (%)", xlim=(-2, 102), ylim=(len(shown) - 0.4, -0.6))
    ax.set_yticks(places, [plain(name, 30) for name in shown.index], fontsize=8.5)
    if len(shown) < len(by_class):
        which = "on which these rows differ most" if len(runs) > 1 else "with the lowest AP"
        ax.set_title(f"The {len(shown)} of {len(by_class)} classes {which}", loc="left", fontsize=10)
    legend_beside(ax, handles)
    return ax


def plot_groups(groups: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Milliseconds in each group of operators, with a bar for each runtime in the columns."""
    ax = new_axes(ax, 1.4 + 0.17 * groups.size)
    places, thickness = np.arange(len(groups)), 0.8 / groups.shape[1]
    handles = []
    for index, runtime in enumerate(groups):
        look = {
            "color": runtime_style(runtime)["color"],
            "hatch": ["", "///", "...", "xx"][index % 4],
            "edgecolor": "white",
        }
        bars = ax.barh(places - 0.4 + (index + 0.5) * thickness, groups[runtime], thickness, label=runtime, **look)
        ax.bar_label(bars, fmt=rounded, padding=2, fontsize=8)
        handles.append(bars)
    ax.set(xlabel="Time in one call (ms)", ylim=(len(groups) - 0.5, -0.5))
    ax.set_yticks(places, groups.index)
    ax.grid(False, axis="y")
    ax.margins(x=0.08)
    legend_beside(ax, handles)
    return ax
