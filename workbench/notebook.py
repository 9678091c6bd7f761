"""Between a notebook's parameter cell and the package."""

import contextlib
import itertools
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd
import psutil

from workbench.analysis.stored_verdict import options_in_force
from workbench.reporting.commands import STARTED_IN
from workbench.reporting.rendering import assignments, report
from workbench.schema.options import ReportOptions
from workbench.sweeps.run import check_outcome, with_earlier_rows
from workbench.sweeps.settings import Settings, as_list, read_preset
from workbench.system.errors import unknown
from workbench.system.storage import home_expanded
from workbench.system.validation import read_yaml, validated


def read_parameters(namespace: dict[str, Any], extra: Collection[str] = ()) -> tuple[Settings, list[str]]:
    """The settings among a notebook's variables, and the folders in its `results`.

    Papermill only warns about a misspelt parameter, so the cells that begin with `# Parameters` are checked here.
    """
    known = [*Settings.model_fields, "results", "notebook", *extra]
    for name in _parameter_names(namespace.get("In", [])):
        if name not in known:
            raise unknown("parameter", name, known)
    given = {name: namespace[name] for name in Settings.model_fields if name in namespace}
    for preset in _papermill_presets():
        # Only what the file really supplied, and `-p` did not override, is relative to the file.
        written, rebased = read_yaml(preset), read_preset(preset, ignore=known[len(Settings.model_fields) :])
        for name in written.keys() & given.keys() & {"models", "data", "calibration", "out"}:
            if as_list(given[name]) == as_list(written[name]):
                given[name] = rebased[name]
    stored = [str(folder) for folder in as_list(namespace.get("results") or [])]
    if stored and STARTED_IN not in os.environ:  # a report hands its kernel every limit itself
        unset = [
            name for name, field in Settings.model_fields.items() if given.get(name, field.default) is field.default
        ]
        given |= {
            name: value for name, value in options_in_force(home_expanded(stored[0])).given.items() if name in unset
        }
    return validated(Settings, given), stored


def conclude(runs: pd.DataFrame, settings: Settings, stored: list[str], notebook: str | Path | None = None) -> None:
    """Write the report with these settings' limits. Only then raise, if the sweep counts as a failure."""
    if not stored:
        with_earlier_rows(runs, settings)
    if settings.out or not stored:
        options = settings.model_dump(include=set(ReportOptions.model_fields))
        print("Report:", report(*stored or [str(settings.folder)], out=settings.folder, notebook=notebook, **options))
    check_outcome(runs, settings)


def _parameter_names(history: list[str]) -> list[str]:
    """Those of the last parameter cell to run and, if that was Papermill's, of the notebook's own before it."""
    cells = [assignments(cell).keys() for cell in history if cell.startswith("# Parameters")]
    before, last = [{}.keys(), {}.keys(), *cells][-2:]
    # The history does not tell cells apart. One that sets most of the same settings is the same cell, corrected.
    settings = before & Settings.model_fields.keys()
    return [*last] if 2 * len(settings & last) >= len(settings) else [*before, *last]


def _papermill_presets() -> list[Path]:
    """The files given to `papermill -f`, which tells the notebook their contents but not their place."""
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        words = parent.cmdline()
        if any(Path(word).stem == "papermill" for word in words[:3]):
            named = [path for flag, path in itertools.pairwise(words) if flag in ("-f", "--parameters_file")]
            files = [Path(parent.cwd(), path) for path in named]
            return [Path(os.path.relpath(file)) for file in files if file.is_file()]
    return []
