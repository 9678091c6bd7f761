"""What stands in for measuring and writing, in the kernel that renders a report."""

import functools
import os
import pickle
from pathlib import Path
from typing import Any

import pandas as pd

import workbench
from workbench.analysis.frame import frame_of
from workbench.device.system.errors import InputError
from workbench.reporting.sections import REPORT


class ReportKernel:
    """The notebook's sweep gives the stored rows, its own report is this one, and it ships nothing."""

    def __init__(self, pickled: str, out: str) -> None:
        self._report, self._out = pickle.loads(Path(pickled).read_bytes()), os.path.relpath(out)
        self._asked: set[str] = set()
        self._scratch = Path(pickled).parent
        limits = self._report.options.limits_in_full  # The folder gets them only once the page has been made.
        vars(workbench).update(
            sweep=self._stored_sweep,
            report=lambda *_, **__: Path(self._out, "report.html"),
            ship=lambda rows, out, **_: Path(out),
            export_model=self._export_aside,
            recommend=functools.partial(workbench.recommend, **limits),
        )

    def parameters(self) -> dict[str, Any]:
        return {"results": list(map(os.path.relpath, self._report.places)), "out": self._out, REPORT: self._report}

    def _export_aside(self, model: Any, runtime: str, out: object = None, **settings: Any) -> Path:
        real = workbench.__getattr__("export_model")
        return real(model, runtime, self._scratch / "exports", **settings)

    def _stored_sweep(self, *models: Any, **settings: Any) -> pd.DataFrame:
        self._asked.add(repr((models, settings)))
        if len(self._asked) > 1:
            raise InputError("A report measures nothing, so it has rows for one sweep only. Read others with wb.load.")
        return frame_of(self._report.rows)
