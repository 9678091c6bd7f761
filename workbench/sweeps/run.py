"""The sweep: make, score and time its rows, and save them."""

import pandas as pd

from workbench.analysis.folder import check_is_ours
from workbench.analysis.standing import with_standing
from workbench.analysis.verdict import verdicts_of
from workbench.device.schema.notice import Kind, Notice
from workbench.device.schema.precision import FULL
from workbench.device.schema.results_folder import ResultsFolder
from workbench.device.schema.row import Row
from workbench.device.system.progress import progress, say
from workbench.device.timing.machines import ROW_ERRORS
from workbench.measure.time import Watch, profile
from workbench.sweeps import outcome
from workbench.sweeps.lab import Lab, connected, open_data
from workbench.sweeps.on_device import reach_device, time_on_device
from workbench.sweeps.plan import left_out, plan
from workbench.sweeps.settings import Settings
from workbench.sweeps.size_search.search import search_sizes


def run_sweep(settings: Settings, when_decided: Watch | None = None, watch: Watch | None = None) -> pd.DataFrame:
    """`when_decided` gets the saved rows as soon as the verdict is known, which is before they are profiled."""
    check_is_ours(settings.folder)
    folder = ResultsFolder(settings.folder)
    with connected(settings) as (machines, helper):
        # Whatever can be refused is refused first.
        orders, starts, foreseen = plan(settings, machines.hosts, helper)
        dataset = open_data(settings) if any(order.gets_ap for order in foreseen) else None
        device = reach_device(settings, machines.hosts)
        with folder.claimed():
            target = device.host if device else None
            lab = Lab(settings, machines, helper, foreseen, dataset, folder=folder.path, device=target, watch=watch)
            outcome.begin(settings)
            for reason in left_out(foreseen, settings):
                say(reason)

            rows = lab.make(orders)
            rows += [row for start in starts for row in search_sizes(start, lab)]
            rows = list({row.id: row for row in rows}.values())  # A size may also have been asked for by name.
            rows = lab.time(lab.score(rows))
            rows = [folder.save(row.having(position=position)) for position, row in enumerate(rows)]
            if device:
                rows += time_on_device(rows, device, lab, folder)
            if when_decided:
                when_decided(rows)
            if settings.profile:
                rows = _with_profiles(rows, lab, folder)
            return outcome.finish(rows, settings)


def _with_profiles(rows: list[Row], lab: Lab, folder: ResultsFolder) -> list[Row]:
    """The report shows the winner's model in fp32, and `explain` can profile any other. A budget asks for all."""
    winners = {verdict.subject.model for verdict in verdicts_of(with_standing(rows), lab.settings) if verdict.subject}
    shown = [row for row in rows if lab.settings.time_budget or (row.model in winners and row.precision == FULL)]
    lacking = [row for row in shown if row.ok and row.profile is None and not row.on_device]
    rows = list(rows)
    for row in progress(lacking, "Profiling", unit="row") if lacking else []:
        try:
            row = profile(row, lab.machines, lab.timed_photo, lab.time_limit)
        except ROW_ERRORS as error:  # the row's numbers stand without it
            row = row.having(notices=[*row.notices, Notice(Kind.OTHER, f"Profiling failed: {error}")])
        rows[row.position] = folder.save(row)
    return rows
