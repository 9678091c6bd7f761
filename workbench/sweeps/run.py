"""The sweep: export, time, profile and score, in that order, saving each row as it ends."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.analysis.frame import frame_of, load, write_csv
from workbench.models.custom import Model
from workbench.schema.results_folder import ResultsFolder
from workbench.sweeps.outcome import check_outcome
from workbench.sweeps.plan import make_plan
from workbench.sweeps.preparation import find_weights
from workbench.sweeps.rows import rows_of
from workbench.sweeps.scoring import score_rows
from workbench.sweeps.settings import Settings
from workbench.sweeps.stages import connect, export_missing, first_photo, open_data
from workbench.sweeps.timing import time_rows
from workbench.system.storage import cache_in_use
from workbench.system.validation import documented_by, validated


@documented_by(Settings)
def sweep(models: Sequence[str | Path | Model] | str | Path | Model | None = None, **parameters: Any) -> pd.DataFrame:
    """Measure every model on every runtime, and return the rows. Run it again to resume."""
    runs = run_sweep(settings := validated(Settings, {"models": models, **parameters}))
    if settings.strict:
        check_outcome(runs, settings)
    return runs


def run_sweep(settings: Settings) -> pd.DataFrame:
    folder = ResultsFolder(settings.folder)
    with cache_in_use(), contextlib.closing(connect(settings)) as machines:
        plan = make_plan(settings, machines.hosts)
        dataset = open_data(settings) if plan.scores_anything else None
        with folder.claimed():
            plan = find_weights(plan, dataset, download=True)
            folder.save_options(settings)
            rows = rows_of(export_missing(plan), folder)
            rows = time_rows(rows, settings, machines, first_photo(dataset), folder)
            records = score_rows(rows, settings, machines, dataset, folder)
            folder.drop_drafts()
            write_csv(load(folder.path), folder.path / "results.csv")
    return frame_of([(record, record.path_in(folder.path)) for record in records])
