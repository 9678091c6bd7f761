"""Latency against AP or, where there is no AP, against input size."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from workbench.analysis.budget import latency_columns
from workbench.analysis.frame import as_runs, dataset_keys
from workbench.analysis.wording import counted
from workbench.reporting.labels import label_points
from workbench.reporting.style import INK, label_log_axis, legend_beside, new_axes, plain, runtime_style
from workbench.system.errors import InputError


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
    """One line for each family and runtime, with 95% intervals, the Pareto front, and any limits."""
    runs = as_runs(runs).query("status == 'ok'").reset_index(drop=True)
    if runs.empty:
        raise InputError("No row was measured, so there is nothing to plot.")
    if dataset_keys(runs).nunique() > 1:
        raise InputError("These rows were scored on different data, so they cannot share an axis. Pick one `data`.")
    ax = new_axes(ax, plot_height(runs))
    latency = latency_columns(end_to_end)
    latency_label = f"{'End-to-end' if end_to_end else 'Inference'} latency, median (ms, log scale)"
    if scored := bool(runs.ap.notna().any()):
        left_out, runs = int(runs.ap.isna().sum()), runs[runs.ap.notna()]
        x, y = latency, ("ap", "ap_low", "ap_high")
        ax.set(xscale="log", xlabel=latency_label, ylabel="AP (%, IoU 0.50 to 0.95)")
        subject = f"AP on {runs.data.iloc[0]}" + f"; {left_out} rows without AP are not shown" * bool(left_out)
    else:
        runs = runs.assign(side=np.sqrt(runs.height * runs.width))
        x, y = ("side",) * 3, latency
        ax.set(yscale="log", xlabel="Input size (pixels on a side)", ylabel=latency_label)
        subject = "Latency only: " + ("untrained weights" if (runs.weights == "untrained").all() else "AP is undefined")
    ax.set_title("\n".join(plain(line, 90) for line in (title, subject) if line), loc="left", fontsize=10)

    handles = _draw_series(ax, runs, x, y)
    if scored and runs.host.nunique() == 1 and len(runs) > 1:
        front = pareto_front(runs, latency[0])
        shape: dict[str, Any] = {"color": "#c8c8c8", "linewidth": 5, "zorder": 1, "solid_capstyle": "round"}
        shape |= {"marker": "o", "markersize": 11, "markeredgewidth": 0}
        handles += ax.step(front[x[0]], front.ap, where="post", label="Pareto front", **shape)
    limit: dict[str, Any] = {"color": INK, "linewidth": 1}
    if max_latency_ms:
        draw = ax.axvline if scored else ax.axhline
        handles.append(draw(max_latency_ms, label=f"budget, {max_latency_ms:g} ms", linestyle="-.", **limit))
    if min_ap is not None and scored:
        handles.append(ax.axhline(min_ap, label=f"minimum AP, {min_ap:g}", linestyle=":", **limit))
    if highlight is not None and scored:
        ring: dict[str, Any] = {"markersize": 15, "markerfacecolor": "none", "markeredgewidth": 1.3, "color": INK}
        handles += ax.plot(highlight[x[0]], highlight.ap, "o", label="recommended", zorder=4, **ring)
    ax.margins(0.1, 0.08)
    ax.autoscale_view()
    label_log_axis(ax.xaxis if scored else ax.yaxis)
    legend_beside(ax, handles)

    # A model's rows lie side by side, so one label serves them all: on the fastest, or on the top one.
    anchors = runs.sort_values(latency[0], ascending=scored)
    level = (anchors.ap / max(np.ptp(ax.get_ylim()) / 12, 1e-9)) if scored else anchors.side * 0
    apart = (level - level.groupby(anchors.model).transform("first")).abs().astype(int)
    anchors = anchors[~pd.concat([anchors.model, apart], axis=1).duplicated().to_numpy()]
    labels = [(plain(row.model, 30), row[x[0]], row[y[0]]) for _, row in anchors.iterrows()]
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
        details = [precision] * (precision != "fp32") + [counted(threads, "thread")] * (runs.threads.nunique() > 1)
        details += [plain(host, 24)] * (runs.host.nunique() > 1)
        handles.append(Line2D([], [], label=", ".join([runtime, *details]), **style))
    return handles
