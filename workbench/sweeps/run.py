"""The sweep: export, time, profile and score, in that order, saving each row as it ends."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.device.schema.results_folder import ResultsFolder
from workbench.device.system.errors import stoppable
from workbench.device.system.progress import say
from workbench.device.system.storage import cache_in_use
from workbench.device.system.validation import documented_by, validated
from workbench.models.custom import Model
from workbench.sweeps import outcome
from workbench.sweeps.machines_and_data import connect, first_photo, open_data
from workbench.sweeps.row_in_progress import Pending, rows_of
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


@documented_by(Settings)
@stoppable()
def sweep(models: Sequence[str | Path | Model] | str | Path | Model | None = None, **parameters: Any) -> pd.DataFrame:
    """Measure every model on every runtime, and return the rows. Run it again to resume."""
    runs = run_sweep(settings := validated(Settings, {"models": models, **parameters}))
    if settings.strict:
        outcome.check_outcome(runs, settings)
    return runs


def run_sweep(settings: Settings) -> pd.DataFrame:
    outcome.check_folder(settings)
    folder = ResultsFolder(settings.folder)
    with cache_in_use(), contextlib.closing(connect(settings)) as machines:
        plan = make_plan(settings, machines.hosts, may_search=True)
        sides = {spec: own_side(spec, plan) for spec in plan.searches}
        dataset = open_data(settings) if plan.scores_anything else None
        plan = with_device(plan)
        with folder.claimed(), contextlib.ExitStack() as scouts:
            plan = find_weights(plan, dataset, download=True)
            outcome.begin(settings)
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
                timed = [row.record for row in rows if isinstance(row, Pending)]
                if not [search for search in searches if search.reconsider(timed)]:
                    break
            for log in (variant.search for search in searches for variant in search.finalists[:1] if variant.search):
                say(f"{log.model}: {log.stopped}")
            records = score_rows(rows, settings, machines, dataset, folder)
            folder.drop_drafts()
            records += time_on_device(records, plan, first_photo(dataset), folder)
            return outcome.finish(records, settings)


def _with_finalists(plan: Plan, searches: list[Search]) -> Plan:
    finalists = [variant for search in searches for variant in search.finalists]
    known = {variant.id for variant in finalists}  # a size may also have been asked for by name
    return replace(plan, variants=[each for each in plan.variants if each.id not in known] + finalists)
