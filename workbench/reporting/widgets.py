"""Controls for exploring results in JupyterLab. Reports hold none."""

import html
import math
from typing import Any

import ipywidgets
import pandas as pd
from matplotlib.figure import Figure

from workbench.analysis.frame import as_runs
from workbench.analysis.recommendation import recommend
from workbench.analysis.stored_verdict import options_for
from workbench.analysis.wording import row_label
from workbench.measure.gallery import LOWEST_SCORE
from workbench.reporting.drawing import CONFIDENT, gallery_of, photo_figure
from workbench.reporting.main_plot import plot, plot_height
from workbench.reporting.style import WIDTH, image_bytes
from workbench.schema.options import Limits
from workbench.system.errors import InputError
from workbench.system.validation import documented_by, validated

SCREEN_DPI = 100


@documented_by(Limits)
def explorer(runs: pd.DataFrame, **limits: Any) -> ipywidgets.Tab:
    """Move the budget, filter the rows, and step through the scored photos. It opens on the limits of the report."""
    runs = as_runs(runs).query("status == 'ok'").reset_index(drop=True)
    if runs.empty:
        raise InputError("No row was measured, so there is nothing to explore.")
    chosen = validated(Limits, options_for(runs).limits | limits)
    return ipywidgets.Tab([_budget_tab(runs, chosen), _photo_tab(runs)], titles=["Budget", "Photos"])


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
        name: ipywidgets.SelectMultiple(options=values, value=values, description=name.capitalize(), rows=4)
        for name in ("model", "runtime", "precision", "threads", "host", "data")
        if len(values := runs[name].unique().tolist()) > 1
    }
    verdict, picture = ipywidgets.HTML(), _picture()

    def update(_: object = None) -> None:
        kept = runs
        for name, choice in filters.items():
            kept = kept[kept[name].isin(choice.value)]
        moved = None if math.isclose(budget.value, 10**high, rel_tol=0.012) else float(f"{budget.value:.3g}")
        limits = chosen.limits | {"max_latency_ms": start if budget.value == untouched else moved}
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


def _photo_tab(runs: pd.DataFrame) -> ipywidgets.Widget:
    galleries = {row.Index: gallery for row in runs.itertuples() if (gallery := gallery_of(row))}
    if not galleries:
        return ipywidgets.Label("These rows have no scored photos on this machine.")
    options = [(row_label(runs.loc[index], runs), index) for index in galleries]
    left = ipywidgets.Dropdown(options=options, description="Left")
    right = ipywidgets.Dropdown(options=options, value=options[-1][1], description="Right")
    count = min(len(gallery.photos) for gallery in galleries.values())
    position = ipywidgets.IntSlider(1, min=1, max=count, description="Photo", continuous_update=False)
    score = ipywidgets.FloatSlider(
        CONFIDENT, min=LOWEST_SCORE, max=1, step=0.05, description="Min. score", continuous_update=False
    )
    picture = _picture()

    def update(_: object = None) -> None:
        chosen = [left.value, right.value]
        figure = photo_figure(runs.loc[chosen], [galleries[index] for index in chosen], position.value - 1, score.value)
        picture.value = image_bytes(figure, dpi=SCREEN_DPI)

    for control in (left, right, position, score):
        control.observe(update, "value")
    update()
    return ipywidgets.VBox([_line([left, right]), _line([position, score]), picture])


def _picture() -> ipywidgets.Image:
    return ipywidgets.Image(layout={"width": f"{WIDTH * SCREEN_DPI:.0f}px", "max_width": "100%"})


def _line(controls: list[ipywidgets.Widget]) -> ipywidgets.HBox:
    return ipywidgets.HBox(controls, layout={"flex_flow": "row wrap"})
