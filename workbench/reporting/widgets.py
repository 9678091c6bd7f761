"""Controls for exploring results in JupyterLab. Reports hold none."""

import functools
import html
import math
from typing import Any

import ipywidgets
import pandas as pd
from matplotlib.figure import Figure

from workbench.analysis.frame import as_runs, dataset_keys, deciding
from workbench.analysis.options import Limits
from workbench.analysis.panels import panels_of
from workbench.analysis.recommendation import recommend
from workbench.analysis.stored_verdict import options_for
from workbench.analysis.wording import row_label
from workbench.device.system.errors import InputError
from workbench.device.system.validation import documented_by, validated
from workbench.reporting.main_plot import plot, plot_height
from workbench.reporting.marked_photos import View, photo_figure, worst_first
from workbench.reporting.style import WIDTH, image_bytes
from workbench.scoring.mistakes import KINDS

SCREEN_DPI = 100
ANY = "any"


@documented_by(Limits)
def explorer(runs: pd.DataFrame, **limits: Any) -> ipywidgets.Tab:
    """Move the budget, filter the rows, and step through the scored photos. It opens on the limits of the report."""
    runs = as_runs(runs).query("status == 'ok'").reset_index(drop=True)
    if runs.empty:
        raise InputError("No row was measured, so there is nothing to explore.")
    chosen = validated(Limits, options_for(runs).limits | limits)
    return ipywidgets.Tab([_budget_tab(runs, chosen), _photo_tab(runs, chosen)], titles=["Budget", "Photos"])


def _budget_tab(runs: pd.DataFrame, chosen: Limits) -> ipywidgets.VBox:
    start = chosen.max_latency_ms
    lowest, highest = min(runs.latency_ms.min(), start or math.inf), max(runs.end_to_end_ms.max(), start or 0)
    low, high = math.log10(lowest / 1.5), math.log10(highest * 1.5)
    budget = ipywidgets.FloatLogSlider(
        start or 10**high,
        min=low,
        max=high,
        step=0.005,
        description="Budget, ms",
        readout_format=".3r",
        continuous_update=False,
    )
    untouched = budget.value
    rate = ipywidgets.BoundedFloatText(chosen.min_fps or 0, max=1e9, description="Min. fps")
    end_to_end = ipywidgets.Checkbox(chosen.end_to_end, description="End to end")
    filters = {
        name: ipywidgets.SelectMultiple(
            options=values, value=deciding(runs)[name].unique().tolist(), description=name.capitalize(), rows=4
        )
        for name in ("model", "runtime", "precision", "threads", "host", "data")
        if len(values := runs[name].unique().tolist()) > 1
    }
    verdict, picture = ipywidgets.HTML(), _picture()

    def update(_: object = None) -> None:
        kept = runs
        for name, choice in filters.items():
            kept = kept[kept[name].isin(choice.value)]
        moved = None if math.isclose(budget.value, 10**high, rel_tol=0.012) else float(f"{budget.value:.3g}")
        limits: dict[str, Any] = chosen.limits | {"max_latency_ms": start if budget.value == untouched else moved}
        limits |= {"min_fps": rate.value or None, "end_to_end": end_to_end.value}
        figure = Figure((WIDTH, plot_height(runs)), layout="constrained")
        try:
            advice = recommend(kept, **limits)
            plot(kept, figure.subplots(), highlight=advice.best, **limits)
            verdict.value = advice._repr_html_()
        except InputError as error:
            verdict.value = html.escape(str(error))
        picture.value = image_bytes(figure, dpi=SCREEN_DPI)

    for control in (budget, end_to_end, rate, *filters.values()):
        control.observe(update, "value")
    update()
    return ipywidgets.VBox([_line([budget, end_to_end, rate]), _line(list(filters.values())), picture, verdict])


def _photo_tab(runs: pd.DataFrame, chosen: Limits) -> ipywidgets.Widget:
    views = {row.Index: view for row in runs.itertuples() if (view := View.of(row, row_label(row, runs)))}
    if not views:
        return ipywidgets.Label("These rows have no scored photos on this machine.")
    winners = [panel.subject.name for panel in panels_of(runs, chosen) if panel.subject is not None]
    datasets, first = dataset_keys(runs), next(index for index in [*winners, *views] if index in views)
    row = ipywidgets.Dropdown(
        options=[(view.name, index) for index, view in views.items()], value=first, description="Row"
    )
    other = ipywidgets.Dropdown(description="Against")
    position = ipywidgets.IntSlider(1, min=1, description="Photo", continuous_update=False)
    score = ipywidgets.FloatSlider(max=1, step=0.01, description="Min. score", continuous_update=False)
    kind = ipywidgets.Dropdown(options=[ANY, *KINDS], description="Kind")
    category = ipywidgets.Dropdown(description="Class")
    caption, picture, busy = ipywidgets.Label(), _picture(), []

    def choose_row(_: object = None) -> None:
        """Only a row of the same dataset can stand beside it."""
        view = views[row.value]
        busy.append(True)
        others = [
            (each.name, index)
            for index, each in views.items()
            if index != row.value and datasets[index] == datasets[row.value]
        ]
        other.options, other.value = [("no other row", -1), *others], -1
        category.options, category.value = [(ANY, ""), *((name, name) for name in view.gallery.classes)], ""
        score.min, score.value = view.gallery.lowest_score, view.threshold
        busy.clear()
        update()

    @functools.lru_cache(maxsize=1)
    def chosen_photos(own: int, against: int, lowest: float, *filters: Any) -> tuple[list[View], list[int]]:
        shown = [views[own]._replace(threshold=lowest), *([views[against]] if against >= 0 else [])]
        worst = worst_first(shown, *filters)
        faultless = [] if any(filters) else sorted(set(range(len(shown[0].gallery.photos))) - set(worst))
        return shown, worst + faultless

    def update(_: object = None) -> None:
        if busy:
            return
        filters = (None if kind.value == ANY else kind.value, category.value or None)
        shown, positions = chosen_photos(row.value, other.value, score.value, *filters)
        position.max = max(len(positions), 1)
        if not positions:
            caption.value, picture.value = "No photo has such a mistake.", b""
            return
        place = positions[position.value - 1]
        caption.value = f"{shown[0].gallery.file_names()[place]}: {position.value} of {len(positions)}, the worst first"
        picture.value = image_bytes(photo_figure(shown, place), dpi=SCREEN_DPI)

    row.observe(choose_row, "value")
    for control in (other, position, score, kind, category):
        control.observe(update, "value")
    choose_row()
    return ipywidgets.VBox([_line([row, other]), _line([position, score]), _line([kind, category]), caption, picture])


def _picture() -> ipywidgets.Image:
    return ipywidgets.Image(layout={"width": f"{WIDTH * SCREEN_DPI:.0f}px", "max_width": "100%"})


def _line(controls: list[ipywidgets.Widget]) -> ipywidgets.HBox:
    return ipywidgets.HBox(controls, layout={"flex_flow": "row wrap"})
