"""`verdict.json`: a report's decision, for a CI job to read and for `ship` to follow. docs/report.md has its fields."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import BaseModel

from workbench.analysis.frame import folder_of
from workbench.analysis.options import ReportOptions, stored_options
from workbench.analysis.panels import Panel
from workbench.device.schema.row import RowId
from workbench.device.system.errors import InputError
from workbench.device.system.storage import file_sha256, key_of, read_checked

FILE = "verdict.json"


class ChosenRow(BaseModel):
    model: str
    runtime: str
    precision: str
    threads: int
    host: str
    artifact_sha256: str
    measured_at: str
    latency_ms: float
    end_to_end_ms: float
    fps: float
    ap: float | None
    threshold: float | None

    @classmethod
    def of(cls, row: pd.Series) -> "ChosenRow":
        values = dict(row) | RowId.of(row)._asdict() | {"fps": 1000 / row.end_to_end_ms}
        return cls.model_validate({name: None if pd.isna(values[name]) else values[name] for name in cls.model_fields})


class Decision(BaseModel):
    """On the rows of one host and dataset."""

    title: str
    ship: bool  # whether the verdict says "Ship"
    best: ChosenRow | None
    ap_tolerance: float | None
    text: str


class StoredVerdict(BaseModel):
    format: int = 1
    verdicts: list[Decision]
    limits: dict[str, Any]
    results: list[str]  # the folders of records, from this file's own
    state: str  # a digest of them

    @classmethod
    def of(cls, panels: Sequence[Panel], options: ReportOptions, results: Sequence[Path], out: Path) -> "StoredVerdict":
        decisions = [
            Decision(
                title=panel.title,
                ship=panel.advice.says_ship,
                best=None if panel.advice.best is None else ChosenRow.of(panel.advice.best),
                ap_tolerance=panel.advice.ap_tolerance,
                text=str(panel.advice),
            )
            for panel in panels
        ]
        folders = [Path(os.path.relpath(folder, out)).as_posix() for folder in results]
        return cls(verdicts=decisions, limits=options.given, results=folders, state=_state_of(results))

    @classmethod
    def beside(cls, folder: Path) -> "StoredVerdict | None":
        if (verdict := read_checked(cls, folder / FILE)) is None and (folder / FILE).exists():
            raise InputError(f"{folder / FILE} is damaged. This writes it again: workbench report {folder}")
        return verdict

    @property
    def decision(self) -> Decision | None:
        """The one to follow, unless the report has several."""
        return self.verdicts[0] if len(self.verdicts) == 1 else None

    def folders(self, folder: Path) -> list[Path]:
        return [(folder / name).resolve() for name in self.results]

    def is_current(self, folder: Path) -> bool:
        return self.state == _state_of(self.folders(folder))


def options_in_force(folder: Path) -> ReportOptions:
    """Those of the folder's report or, if a sweep came after it or there is none, of its sweep."""
    verdict = StoredVerdict.beside(folder)
    current = verdict and verdict.is_current(folder)
    return ReportOptions.model_validate(verdict.limits) if verdict and current else stored_options(folder)


def options_for(runs: pd.DataFrame) -> ReportOptions:
    return options_in_force(folder_of(runs.iloc[0]))


def _state_of(folders: Sequence[Path]) -> str:
    files = [
        file for folder in folders for file in sorted([*folder.glob("records/*.json"), *folder.glob("options.json")])
    ]
    return key_of([file_sha256(file) for file in files if file.is_file()])
