"""The commands that a report prints. It gets shared, so they name as little of this machine as they can."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.analysis.frame import folder_of, record_of
from workbench.analysis.options import Limits, ReportOptions, stored_options
from workbench.analysis.wording import folder_labels
from workbench.device.schema.row import RowId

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
    stored = stored_options(folder_of(runs.iloc[0]))
    return shlex.join(
        ["workbench", "report", *_folders(runs).values(), *_flags(options, stored, ReportOptions.model_fields)]
    )


def ship_command(row: pd.Series, runs: pd.DataFrame, options: ReportOptions) -> str:
    """It names the row, so that no later report or sweep can lead it to another."""
    flags = [word for name, value in RowId.of(row)._asdict().items() for word in _flag(name, str(value))]
    flags += _flags(options, stored_options(folder_of(row)), Limits.model_fields)
    return shlex.join(["workbench", "ship", _folders(runs)[folder_of(row)], *flags, "--out", "deploy"])


def is_within_reach(row: pd.Series) -> bool:
    """Whether the commands lead to its folder from the one in which the report was made."""
    return _path_to(folder_of(row), record_of(row).command) is not None


def shareable(text: str) -> str:
    """With paths from the working folder on, or else from `~`."""
    for folder, short in ((_started_in(), ""), (Path.home(), f"~{os.sep}")):
        if folder.parent != folder:
            text = re.sub(rf"(?<![\w.~/\\-]){re.escape(f'{folder}{os.sep}')}", short.replace("\\", r"\\"), text)
    return text


def _started_in() -> Path:
    return Path(os.environ.get(STARTED_IN) or Path.cwd())


def _folders(runs: pd.DataFrame) -> dict[Path, str]:
    """Each results folder as the commands name it."""
    labels, names = folder_labels(runs.record), {}
    for row in runs.itertuples():
        name = _path_to(folder_of(row), record_of(row).command) or labels[row.record]
        names[folder_of(row)] = f"./{name}" if name.startswith("-") else name
    return names


def _path_to(folder: Path, command: str) -> str | None:
    """From the working folder or from `~`. None if that would show a whole path which the page does not already."""
    if not Path(short := shareable(str(folder))).is_absolute() or short in command:
        return short
    shared = [parent for parent in (folder, *folder.parents[:-1]) if _started_in().is_relative_to(parent)]
    return os.path.relpath(folder, _started_in()) if shared else None


def _flag(name: str, value: str) -> list[str]:
    return [f"--{name}={value}"] if value.startswith("-") else [f"--{name}", value]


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
