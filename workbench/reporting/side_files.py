"""The files beside the report."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from workbench.analysis.frame import write_csv
from workbench.analysis.options import ReportOptions
from workbench.analysis.panels import Panel
from workbench.device.system.storage import replacing, write_text
from workbench.reporting import tables
from workbench.reporting.main_plot import plot, plot_height
from workbench.reporting.style import WIDTH, image_bytes
from workbench.system.markdown import markdown_text


def save_files(runs: pd.DataFrame, panels: list[Panel], options: ReportOptions, folder: Path) -> None:
    """The CSV, the table as Markdown, and the main plot as PNG and SVG."""
    write_csv(runs, folder / "results.csv")
    blocks = []
    for panel in panels:
        cells = tables.side_by_side(panel.runs, options.end_to_end)
        words = [f"{panel.title or panel.runs.host.iloc[0]}. {panel.advice}", tables.table_legend(cells)]
        blocks += [markdown_text(words[0]), tables.markdown(cells), markdown_text(words[1])]
    write_text(folder / "table.md", "\n\n".join(blocks) + "\n")
    figure = _main_figure(panels, options)
    for kind in ("png", "svg"):
        if figure is None:
            (folder / f"plot.{kind}").unlink(missing_ok=True)
            continue
        with replacing(folder / f"plot.{kind}") as scratch:
            scratch.write_bytes(image_bytes(figure, kind))


def _main_figure(panels: list[Panel], options: ReportOptions) -> Figure | None:
    if not (panels := [panel for panel in panels if not panel.measured.empty]):
        return None
    heights = [plot_height(panel.measured) for panel in panels]
    figure = Figure((WIDTH, sum(heights)), layout="constrained")
    # Subfigures are laid out apart, so a later panel cannot move the labels of an earlier one.
    for part, panel in zip(
        figure.subfigures(len(panels), squeeze=False, height_ratios=heights).flat, panels, strict=True
    ):
        plot(panel.measured, part.subplots(), highlight=panel.advice.best, title=panel.title, **options.limits)
    return figure
