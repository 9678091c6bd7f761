"""What stands in for measuring and writing, in the kernel that renders a report."""

import os
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

import workbench
from workbench.analysis.frame import load
from workbench.analysis.options import ReportOptions
from workbench.analysis.stored_verdict import StoredVerdict
from workbench.device.system.errors import InputError
from workbench.device.system.validation import validated
from workbench.reporting.sections import Report


class ReportKernel:
    """The notebook's sweep gives the stored rows, its own report is this one, and it ships nothing."""

    def __init__(self, folders: list[str], page: str) -> None:
        self._folders, self._page = list(map(Path, folders)), Path(page)
        self._asked: set[str] = set()
        self._exports = tempfile.TemporaryDirectory()
        vars(workbench).update(
            sweep=self._stored_sweep,
            report=lambda *_, **__: Path(os.path.relpath(page)),
            ship=lambda rows, out, **_: Path(out),
            export_model=self._export_aside,
        )

    def note_options(self, namespace: dict[str, Any]) -> None:
        """Right after the parameters, before any other cell can use their names."""
        self._options = validated(ReportOptions, {name: namespace.get(name) for name in ReportOptions.model_fields})

    def verdict(self) -> str:
        report = Report.latest or Report(load(self._folders), self._options)
        return StoredVerdict.of(report.panels, report.options, self._folders, self._page.parent).model_dump_json(
            indent=2
        )

    def _export_aside(self, model: Any, runtime: str, out: object = None, **settings: Any) -> Path:
        return workbench.__getattr__("export_model")(  # the real one
            model, runtime, self._exports.name, **settings
        )

    def _stored_sweep(self, *models: Any, **settings: Any) -> pd.DataFrame:
        self._asked.add(repr((models, settings)))
        if len(self._asked) > 1:
            raise InputError("A report measures nothing, so it has rows for one sweep only. Read others with wb.load.")
        return load(self._folders)
