"""The commands that a report prints. It gets shared, so they name as little of this machine as they can."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.analysis.frame import folder_of
from workbench.analysis.wording import folder_labels
from workbench.runtimes import RUNTIMES
from workbench.schema.options import Limits, ReportOptions
from workbench.schema.results_folder import ResultsFolder
from workbench.schema.row_id import IDENTITY

STARTED_IN = "WORKBENCH_STARTED_IN"  # tells a rendering kernel the folder in which the user stands


def run_command(recorded: str, options: ReportOptions) -> str:
    """A record's command, with the report's limits in place of those that it had."""
    if not recorded.startswith("workbench run"):
        return shareable(recorded)
    words, kept = iter(shlex.split(recorded)), []
    for word in words:
        field = ReportOptions.model_fields.get(word[2:].replace("-", "_")) if word.startswith("--") else None
        if field is None:
            kept.append(shareable(word))
        elif field.annotation is not bool:
            next(words, None)
    return shlex.join(kept + _flags(options, ReportOptions.model_validate({}), ReportOptions.model_fields))


def report_command(runs: pd.DataFrame, options: ReportOptions) -> str:
    stored = ResultsFolder(folder_of(runs.iloc[0])).options()
    return shlex.join(["workbench", "report", *_folders(runs), *_flags(options, stored, ReportOptions.model_fields)])


def ship_command(row: pd.Series, runs: pd.DataFrame, options: ReportOptions) -> str:
    """The limits lead to the row if `runs` are all that its folder holds. Otherwise it is also named."""
    folder = folder_of(row)
    flags = _flags(options, ResultsFolder(folder).options(), Limits.model_fields)
    has_file = runs.runtime.map(lambda runtime: bool(RUNTIMES[runtime].format.inspector))  # `ship` judges only these
    if set(runs.record[has_file]) != set(map(str, (folder / "records").glob("[!.]*.json"))):
        flags += [word for name in IDENTITY for word in (f"--{name}", str(row[name]))]
    return shlex.join(["workbench", "ship", *_folders(pd.DataFrame([row])), *flags, "--out", "deploy"])


def shareable(text: str) -> str:
    """With paths from the working folder on, or else from `~`."""
    for folder, short in ((_started_in(), ""), (Path.home(), f"~{os.sep}")):
        if folder.parent != folder:
            text = re.sub(rf"(?<![\w.~/\\-]){re.escape(f'{folder}{os.sep}')}", short.replace("\\", r"\\"), text)
    return text


def _started_in() -> Path:
    return Path(os.environ.get(STARTED_IN) or Path.cwd())


def _folders(runs: pd.DataFrame) -> list[str]:
    """Each results folder as seen from the working folder or from `~`. One that lies elsewhere keeps only its name."""
    names = {}
    for record, label in folder_labels(runs.record).items():
        folder = Path(record).parents[1]
        short = "." if folder == _started_in() else shareable(str(folder))
        names[folder] = label if Path(short).is_absolute() else short
    return [f"./{name}" if name.startswith("-") else name for name in names.values()]


def _flags(options: Any, stored: ReportOptions, names: Iterable[str]) -> list[str]:
    """Those that are set, and those that must undo what the folder has stored."""
    words: list[str] = []
    for name in names:
        value, flag = getattr(options, name), name.replace("_", "-")
        if value == ReportOptions.model_fields[name].default == getattr(stored, name):
            continue
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", "none" if value is None else f"{value:.15g}"]
    return words
