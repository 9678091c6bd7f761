"""Which input size?"""

import functools
import math

import numpy as np
from matplotlib.axes import Axes

from workbench.analysis.budget import limits_of
from workbench.analysis.frame import record_of
from workbench.analysis.options import ReportOptions
from workbench.analysis.panels import Panel
from workbench.analysis.wording import counted
from workbench.device.schema.row import SizeSearch
from workbench.models.spec import size_label
from workbench.reporting.commands import shareable
from workbench.reporting.labels import label_points
from workbench.reporting.markup import Parts, plot_html, tag
from workbench.reporting.style import INK, PALETTE, add_legend, label_log_axis, new_axes


def searches(panel: Panel, options: ReportOptions) -> Parts:
    records = sorted(map(record_of, panel.current.itertuples()), key=lambda record: record.measured_at)
    latest = {record.search.model: record.search for record in records if record.search}
    for search in latest.values():
        yield tag("p", f"{shareable(search.model)} scored {counted(len(search.tried), 'size')}. {search.stopped}")
        if search.tried:
            caption = "AP in fp32."
            if len({each.images for each in search.tried}) > 1:
                caption += " A hollow size was clearly worse, and was dropped after fewer photos."
            yield plot_html(functools.partial(_plot_ap, search), caption)
        if search.tried and not any(record.scored_on for record in records):  # It forecast no device's times.
            caption = "On the fastest runtime and precision, as forecast from a few short timings."
            yield plot_html(functools.partial(_plot_latency, search, options), caption)
    record = None if panel.subject is None else record_of(panel.subject)
    if record and record.accuracy and record.artifact and record.artifact.free_size and not record.search:
        model = record.model.partition("@")[0]
        yield tag(
            "p",
            f"{model} takes other input sizes, which often matter more than the runtime. To search them, give it with "
            "@auto in place of a size, and a budget such as --min-fps 30.",
        )


def _plot_ap(search: SizeSearch, ax: Axes) -> None:
    _plot(search, [each.ap for each in search.tried], new_axes(ax, 3.2), "AP in fp32", [])


def _plot_latency(search: SizeSearch, options: ReportOptions, ax: Axes) -> None:
    new_axes(ax, 3.2).set_yscale("log")
    budgets = [
        1000 / limit.value if limit.per_second else limit.value
        for limit in limits_of(options)
        if limit.column in ("latency_ms", "end_to_end_ms")
    ]
    lines = [ax.axhline(min(budgets), color=INK, linestyle="-.", linewidth=1, label="budget")] if budgets else []
    _plot(
        search,
        [each.ms for each in search.tried],
        ax,
        "End to end (ms)" if options.end_to_end else "Latency (ms)",
        lines,
    )


def _plot(search: SizeSearch, values: list[float], ax: Axes, name: str, handles: list) -> None:
    most = max(each.images for each in search.tried)
    sides = [math.sqrt(math.prod(each.size)) for each in search.tried]
    for label, marker, colour, square in [
        ("square", "s", PALETTE[6], True),
        ("the photos' shape", "D", PALETTE[3], False),
    ]:
        own = [place for place, each in enumerate(search.tried) if (each.size[0] == each.size[1]) == square]
        if own:
            handles += ax.plot(
                [sides[at] for at in own],
                [values[at] for at in own],
                marker=marker,
                color=colour,
                linewidth=0.9,
                label=label,
            )
        for at in (at for at in own if search.tried[at].images < most):
            ax.plot(sides[at], values[at], marker, color=colour, markerfacecolor="white")
    if finalists := [
        (side, value) for side, value, each in zip(sides, values, search.tried, strict=True) if each.finalist
    ]:
        ring = {"markersize": 14, "markerfacecolor": "none", "color": INK, "label": "finalist"}
        handles += ax.plot(*zip(*finalists, strict=True), "o", **ring)  # type: ignore[arg-type]
    ax.set(xscale="log", xlabel="Input size (side of a square of as many pixels)", ylabel=name)
    ax.margins(0.1, 0.2)
    for axis in [ax.xaxis, *[ax.yaxis] * (ax.get_yscale() == "log")]:
        label_log_axis(axis)
    add_legend(ax, handles)
    labels = [
        (size_label(each.size), side, value) for each, side, value in zip(search.tried, sides, values, strict=True)
    ]
    label_points(ax, labels, np.column_stack([sides, values]))
