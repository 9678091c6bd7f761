"""The sections of the report, which notebooks/sweep.ipynb shows in turn. One without data shows nothing."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import pandas as pd
from IPython.display import HTML, display

from workbench.analysis.options import ReportOptions
from workbench.analysis.panels import Panel, panels_of
from workbench.reporting.answers import caveats, choice, hosts, precisions, provenance, sizes, speed, weakness
from workbench.reporting.markup import Parts, tag
from workbench.reporting.side_files import save_files

NO_LIMITS = ReportOptions.model_validate({})


def _show(heading: str, body: str) -> None:
    if body:
        display(HTML(f'<div class="section tex2jax_ignore mathjax_ignore">{tag("h2", heading)}{body}</div>'))


def _for_each_panel(
    heading: str, answer: Callable[[Panel, ReportOptions], Parts], *, desk: bool = False
) -> Callable[["Report"], None]:
    """With `desk`, also for the machine that prepared a device's rows."""

    def section(report: "Report") -> None:
        answers = [(panel.title, "".join(answer(panel, report.options))) for panel in report.panels]
        answers += [(panel.title, "".join(answer(panel, NO_LIMITS))) for panel in report.desk_panels if desk]
        _show(heading, "".join(tag("h3", title) + body for title, body in answers if body))

    return section


class Report:
    latest: ClassVar["Report | None"] = None  # whose verdict a rendered notebook stores

    def __init__(self, runs: pd.DataFrame, options: ReportOptions) -> None:
        self.runs, self.options = runs, options
        self.panels = panels_of(runs, options)
        desk = runs[~runs.on_device] if runs.on_device.any() else runs[:0]
        self.desk_panels = [
            replace(panel, title=f"For comparison, on {panel.runs.host.iloc[0]}")
            for panel in (panels_of(desk, NO_LIMITS) if len(desk) else [])
        ]
        Report.latest = self

    verdict = _for_each_panel("What do I ship?", choice.verdict)
    main_plot = _for_each_panel("", choice.main_plot)
    _tables = _for_each_panel("", choice.main_table)
    sizes = _for_each_panel("Which input size?", sizes.searches)
    threshold = _for_each_panel("Which confidence threshold?", choice.threshold)
    precision = _for_each_panel("What does lower precision cost and gain?", precisions.trade)
    untried = _for_each_panel("What could be faster still?", precisions.worth_trying)
    profile = _for_each_panel("Why is one runtime slower?", speed.gaps, desk=True)
    published = _for_each_panel("Beside the published table", speed.published)
    _mistakes = _for_each_panel("Which mistakes cost most?", weakness.mistakes)
    _weak_spots = _for_each_panel("Where is it weak?", weakness.weak_spots)
    photos = _for_each_panel("Which photos fail?", weakness.worst_photos)
    costs = _for_each_panel("What else takes time?", speed.costs)
    thread_scaling = _for_each_panel("Do more threads help?", speed.thread_scaling)
    distributions = _for_each_panel("How steady is the latency?", speed.distributions)

    # These two show several, so that a notebook of an earlier release gets the newer ones too.
    def table(self) -> None:
        self._tables()
        self.sizes()
        _show("How do the hosts compare?", "".join(hosts.between_hosts(self.runs, self.options)))

    def accuracy(self) -> None:
        self._mistakes()
        self._weak_spots()

    def provenance(self) -> None:
        _show("How do I repeat this?", "".join(provenance.repeat(self.runs, self.options)))

    def problems(self) -> None:
        _show("Caveats", "".join(caveats.caveats(self.runs)))

    def save_beside(self, folder: Path) -> None:
        save_files(self.runs, self.panels, self.options, folder)
