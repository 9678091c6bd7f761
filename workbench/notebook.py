"""Between a notebook's parameters and the package."""

import contextlib
import itertools
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
from IPython.display import display

import workbench
from workbench.analysis.comparison import BASELINE
from workbench.analysis.frame import find_row, load, named
from workbench.analysis.options import TARGETS, ReportOptions
from workbench.analysis.panels import panels_of
from workbench.analysis.stored_verdict import options_in_force
from workbench.device.schema.row import VARIANT
from workbench.device.system.errors import InputError
from workbench.device.system.progress import in_notebook
from workbench.device.system.storage import home_expanded
from workbench.device.system.validation import validated
from workbench.models.spec import parse_spec
from workbench.reporting.commands import STARTED_IN
from workbench.reporting.parameter_cells import parameters_in
from workbench.sweeps.given_files import program_files
from workbench.sweeps.outcome import check_outcome, with_earlier_rows
from workbench.sweeps.settings import Settings, as_list, read_preset
from workbench.system.yaml_text import read_yaml

BY_HAND_USES = {"runtimes", "threads", "convolution", "exif", "time_limit", "time_budget", "out"}
BY_HAND_USES |= {"data", "images", "seed", "class_map", "max_detections"}
EXPLAIN_USES = Settings.model_fields.keys() - {"models", "runtimes", "precisions", "photos", "device", *TARGETS}


def read_parameters(
    namespace: dict[str, Any], extra: Collection[str] = (), used: Collection[str] = Settings.model_fields
) -> tuple[Settings, list[str]]:
    """The settings in a notebook's parameter cell, and the folders in its `results`.

    extra: The notebook's own parameters.
    used: The settings that the notebook has a use for. Any other is refused.
    """
    known = [*Settings.model_fields, "results", "notebook", *extra]
    parameters = parameters_in(namespace, known)
    given = {name: value for name, value in parameters.items() if name in Settings.model_fields}
    for preset in _papermill_presets():
        # Only what the file really supplied, and `-p` did not override, is relative to the file.
        written, rebased = read_yaml(preset), read_preset(preset, ignore=known[len(Settings.model_fields) :])
        for name in written.keys() & given.keys() & {"models", "data", "calibration", "out"}:
            if as_list(given[name]) == as_list(written[name]):
                given[name] = rebased[name]
    stored = [str(folder) for folder in as_list(parameters.get("results") or [])]
    if stored and STARTED_IN not in os.environ:  # a report hands its kernel every limit itself
        unset = [
            name for name, field in Settings.model_fields.items() if given.get(name, field.default) is field.default
        ]
        given |= {
            name: value for name, value in options_in_force(home_expanded(stored[0])).given.items() if name in unset
        }
    settings = validated(Settings, given)
    for name in settings.model_fields_set & parameters.keys() - {*used} if STARTED_IN not in os.environ else []:
        if getattr(settings, name) != Settings.model_fields[name].default:
            raise InputError(f"This notebook has no use for `{name}`. Take it out, or use sweep.ipynb.")
    return settings, stored


def own_parameters(namespace: dict[str, Any], *names: str) -> list[Any]:
    """The values of a notebook's `extra` parameters. One that its parameter cell does not set is None."""
    parameters = parameters_in(namespace, [*Settings.model_fields, "results", "notebook", *names])
    return [parameters.get(name) for name in names]


def row_to_explain(
    settings: Settings, stored: list[str], model: str | None, runtime: str | None, precision: str | None
) -> pd.Series:
    """The winner among the rows with these names. Without `stored` folders, they are measured first."""
    if stored:
        runs = load(stored)
    else:
        model = model or "rfdetr-nano"
        runtime = runtime or ("executorch" if program_files(parse_spec(model)) else "executorch-stock")
        asked = {"models": [model], "runtimes": [BASELINE, runtime], "precisions": precision}
        runs, model = workbench.sweep(**dict(settings) | asked), None
    runs = runs[runs.threads.isin(settings.threads)] if settings.threads else runs
    runs = named(runs, {"model": model, "runtime": runtime, "precision": precision})
    if (row := panels_of(runs, settings)[0].subject) is None:
        return runs.iloc[0]  # which failed, and says why
    # A device is not profiled, so its row is explained as it ran here.
    return find_row(runs[~runs.on_device], *row[VARIANT]) if row.on_device else row


def conclude(runs: pd.DataFrame, settings: Settings, stored: list[str], notebook: str | Path | None = None) -> None:
    """Write the report with these settings' limits. Only then raise, if the sweep counts as a failure."""
    if STARTED_IN in os.environ:  # This is the report.
        return
    if not stored:
        with_earlier_rows(runs, settings)
    if settings.out or notebook or not stored:
        folders, out = (stored, settings.out) if stored else ([str(settings.folder)], None)
        options = settings.model_dump(include=set(ReportOptions.model_fields))
        written = workbench.report(*folders, out=out, notebook=notebook, **options)
        display(written) if in_notebook() else print("Report:", written)
    else:
        print("No report was written. Set `out` to a folder for one.")
    check_outcome(runs, settings)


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
