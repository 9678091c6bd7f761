"""Latency against AP or, where there is no AP, against input size."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from workbench.analysis.budget import latency_columns
from workbench.analysis.frame import dataset_keys
from workbench.analysis.wording import counted
from workbench.reporting.drawable import drawable
from workbench.reporting.labels import label_points
from workbench.reporting.style import INK, add_legend, label_log_axis, new_axes, plain, runtime_style, set_title
from workbench.schema.precision import FULL
from workbench.system.errors import InputError

AP = ("ap", "ap_low", "ap_high")


def plot(
    runs: pd.DataFrame,
    ax: Axes | None = None,
    *,
    end_to_end: bool = False,
    max_latency_ms: float | None = None,
    min_ap: float | None = None,
    highlight: pd.Series | None = None,
    title: str | None = None,
) -> Axes:
    """Latency against AP, with a line for each family and runtime, the Pareto front, and any limits.

    runs: Any table with `latency_ms` and `ap`. Names and 95% intervals are drawn where it has their columns.
    ax: Where to draw. The default is a new figure.
    end_to_end: Count pre- and post-processing in the latency.
    max_latency_ms, min_ap: Limits, drawn as lines.
    highlight: A row to ring, such as `wb.recommend(runs).best`.
    """
    latency = latency_columns(end_to_end)
    runs = drawable(runs, latency[0], intervals=(latency, AP))
    scored = bool(runs.ap.notna().any())
    if not scored and runs[["height", "width"]].isna().all(axis=None):
        raise InputError("This plot needs values in the column `ap` or, without any, in `height` and `width`.")
    named = runs.data[runs.ap.notna() & (runs.data != "")]
    try:
        datasets = dataset_keys(runs) if (runs[["record", "measured_at"]] != "").all(axis=None) else named
    except (InputError, OSError):  # The table has outlived its records.
        datasets = named
    if datasets.nunique() > 1:
        raise InputError("These rows were scored on different data, so they cannot share an axis. Pick one `data`.")
    ax = new_axes(ax, plot_height(runs))
    latency_label = f"{'End-to-end' if end_to_end else 'Inference'} latency, median (ms, log scale)"
    if scored:
        left_out, runs = int(runs.ap.isna().sum()), runs[runs.ap.notna()]
        x, y = latency, AP
        ax.set(xscale="log", xlabel=latency_label, ylabel="AP (%, IoU 0.50 to 0.95)")
        subject = [f"AP on {data}" for data in named.head(1)]
        subject += [f"Not shown: {counted(left_out, 'row')} without AP"] if left_out else []
    else:
        runs = runs.assign(side=np.sqrt(runs.height * runs.width))
        x, y = ("side",) * 3, latency
        ax.set(yscale="log", xlabel="Input size (pixels on a side)", ylabel=latency_label)
        subject = ["Latency only: untrained weights" if (runs.weights == "untrained").all() else "Latency only"]
    set_title(ax, title, *subject)

    handles = _draw_series(ax, runs, x, y)
    if len(stale := runs[runs.stale]):
        handles += ax.plot(stale[x[0]], stale[y[0]], "x", color=INK, markersize=11, label="out of date", zorder=4)
    if scored and runs.host.nunique() == 1 and len(runs) - len(stale) > 1:
        front = pareto_front(runs[~runs.stale], latency[0])
        shape: dict[str, Any] = {"color": "#c8c8c8", "linewidth": 5, "zorder": 1, "solid_capstyle": "round"}
        shape |= {"marker": "o", "markersize": 11, "markeredgewidth": 0}
        handles += ax.step(front[x[0]], front.ap, where="post", label="Pareto front", **shape)
    limit: dict[str, Any] = {"color": INK, "linewidth": 1}
    if max_latency_ms:
        draw = ax.axvline if scored else ax.axhline
        handles.append(draw(max_latency_ms, label=f"budget, {max_latency_ms:g} ms", linestyle="-.", **limit))
    if min_ap is not None and scored:
        handles.append(ax.axhline(min_ap, label=f"minimum AP, {min_ap:g}", linestyle=":", **limit))
    if highlight is not None and scored and pd.notna(highlight.ap):
        ring: dict[str, Any] = {"markersize": 15, "markerfacecolor": "none", "markeredgewidth": 1.3, "color": INK}
        handles += ax.plot(highlight[x[0]], highlight.ap, "o", label="recommended", zorder=4, **ring)
    ax.margins(0.1, 0.08)
    ax.autoscale_view()
    label_log_axis(ax.xaxis if scored else ax.yaxis)
    if handles := [handle for handle in handles if handle.get_label()]:
        add_legend(ax, handles)

    # A model's rows lie side by side, so one label serves them all: on the fastest, or on the top one.
    anchors = runs.sort_values(latency[0], ascending=scored)
    level = (anchors.ap / max(np.ptp(ax.get_ylim()) / 12, 1e-9)) if scored else anchors.side * 0
    apart = (level - level.groupby(anchors.model).transform("first")).abs().astype(int)
    anchors = anchors[~pd.concat([anchors.model, apart], axis=1).duplicated().to_numpy()]
    labels = [(plain(row.model, 30), row[x[0]], row[y[0]]) for _, row in anchors.iterrows() if row.model]
    label_points(ax, labels, runs[[x[0], y[0]]].to_numpy())
    return ax


def plot_height(runs: pd.DataFrame) -> float:
    series = len(runs.drop_duplicates(["runtime", "precision", "threads", "host"]))
    return float(np.clip(max(3.6 + 0.1 * runs.model.nunique(), 1.6 + 0.22 * series), 4.8, 12))


def pareto_front(runs: pd.DataFrame, latency: str = "latency_ms") -> pd.DataFrame:
    """The rows that are more accurate than every faster one, at the precision at which AP is shown."""
    ordered = runs.sort_values([latency, "ap"], ascending=[True, False])
    return ordered[ordered.ap > ordered.ap.cummax().shift(fill_value=-1) + 0.05]


def _draw_series(ax: Axes, runs: pd.DataFrame, x: tuple[str, ...], y: tuple[str, ...]) -> list[Any]:
    handles: list[Any] = []
    settings = runs[["host", "threads"]].drop_duplicates().sort_values(["host", "threads"], ascending=[True, False])
    ranks = {tuple(setting): rank for rank, setting in enumerate(settings.to_numpy())}
    for (runtime, precision, host, threads), series in runs.groupby(
        ["runtime", "precision", "host", "threads"], sort=False
    ):
        fade = ranks[host, threads] / len(ranks)
        style = runtime_style(runtime, precision, markersize=6.5 - 4 * fade, linewidth=1.3 - fade)
        for _, line in series.sort_values(x[0]).groupby("family"):
            ax.plot(line[x[0]], line[y[0]], zorder=3, **style)
        xerr, yerr = ([(series[v] - series[low]).abs(), (series[high] - series[v]).abs()] for v, low, high in (x, y))
        ax.errorbar(series[x[0]], series[y[0]], yerr, xerr, "none", ecolor=style["color"], elinewidth=0.8, alpha=0.45)
        details = [runtime, "" if precision == FULL else precision]
        details += [counted(threads, "thread")] if runs.threads.nunique() > 1 else []
        details += [host] if runs.host.nunique() > 1 else []
        handles.append(Line2D([], [], label=plain(", ".join(filter(None, details)), 50), **style))
    return handles
