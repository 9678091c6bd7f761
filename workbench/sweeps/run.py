"""The sweep: export, time, profile and score, in that order, saving each row as it ends."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.analysis.frame import frame_of, load, write_csv
from workbench.analysis.panels import panels_of
from workbench.models.custom import Model
from workbench.schema.results_folder import ResultsFolder
from workbench.sweeps.machines_and_data import connect, first_photo, open_data
from workbench.sweeps.row_in_progress import Row, rows_of
from workbench.sweeps.settings import Settings
from workbench.sweeps.size_search.ladders import own_side
from workbench.sweeps.size_search.scout import Scout
from workbench.sweeps.size_search.search import Search, search_sizes
from workbench.sweeps.step1_plan import Plan, make_plan
from workbench.sweeps.step2_recipes import find_weights
from workbench.sweeps.step3_export import make_files
from workbench.sweeps.step4_timing import time_rows
from workbench.sweeps.step5_scoring import score_rows
from workbench.sweeps.step6_device import time_on_device, with_device
from workbench.system.errors import SweepError, stoppable
from workbench.system.progress import say
from workbench.system.storage import cache_in_use
from workbench.system.validation import documented_by, validated


@documented_by(Settings)
@stoppable()
def sweep(models: Sequence[str | Path | Model] | str | Path | Model | None = None, **parameters: Any) -> pd.DataFrame:
    """Measure every model on every runtime, and return the rows. Run it again to resume."""
    runs = run_sweep(settings := validated(Settings, {"models": models, **parameters}))
    if settings.strict:
        check_outcome(runs, settings)
    return runs


def run_sweep(settings: Settings) -> pd.DataFrame:
    folder = ResultsFolder(settings.folder)
    with cache_in_use(), contextlib.closing(connect(settings)) as machines:
        plan = make_plan(settings, machines.hosts, may_search=True)
        sides = {spec: own_side(spec, plan) for spec in plan.searches}
        dataset = open_data(settings) if plan.scores_anything else None
        plan = with_device(plan)
        with folder.claimed(), contextlib.ExitStack() as scouts:
            plan = find_weights(plan, dataset, download=True)
            folder.save_options(settings)
            plan = make_files(plan, dataset)
            searches = []
            for spec, side in sides.items():
                assert dataset is not None
                scout = scouts.enter_context(contextlib.closing(Scout(spec, plan, dataset, machines, folder)))
                searches.append(search_sizes(scout, side))
            for reason in _with_finalists(plan, searches).left_out:
                say(reason)
            while True:
                rows = rows_of(_with_finalists(plan, searches), folder)
                rows = time_rows(rows, settings, machines, first_photo(dataset), folder)
                timed = [row.record for row in rows if isinstance(row, Row)]
                if not [search for search in searches if search.reconsider(timed)]:
                    break
            for log in (variant.search for search in searches for variant in search.finalists[:1] if variant.search):
                say(f"{log.model}: {log.stopped}")
            records = score_rows(rows, settings, machines, dataset, folder)
            folder.drop_drafts()
            records += time_on_device(records, plan, first_photo(dataset), folder)
            write_csv(load(folder.path), folder.path / "results.csv")
    return frame_of([(record, record.path_in(folder.path)) for record in records])


def _with_finalists(plan: Plan, searches: list[Search]) -> Plan:
    finalists = [variant for search in searches for variant in search.finalists]
    known = {variant.id for variant in finalists}  # a size may also have been asked for by name
    return replace(plan, variants=[each for each in plan.variants if each.id not in known] + finalists)


def with_earlier_rows(runs: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    """All that the report will judge, which is said if it is more than this sweep's rows."""
    if earlier := len(everything := load(settings.folder)) - len(runs):
        print(f"{settings.folder} also holds {earlier} row(s) of earlier sweeps, which the report includes.")
    return everything


def check_outcome(runs: pd.DataFrame, settings: Settings, *, any_failure: bool = False) -> None:
    """Raise if every row failed. With `strict`, also if any did, or if nothing fits the limits."""
    failed = runs[runs.status == "failed"]
    if len(failed) and (any_failure or settings.strict or not (runs.status == "ok").any()):
        first = failed.iloc[0]
        cause = " ".join(first.cause.split())
        raise SweepError(f"{len(failed)} of {len(runs)} rows failed, such as {first.model} on {first.runtime}: {cause}")
    for panel in panels_of(runs, settings) if settings.strict else []:
        if panel.advice.best is None:
            raise SweepError(" ".join(filter(None, [panel.title, str(panel.advice)])))
