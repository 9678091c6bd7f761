"""Rows divided so that everything within a part can be compared."""

from dataclasses import dataclass

import pandas as pd

from workbench.analysis.frame import dataset_keys, deciding
from workbench.analysis.options import Limits
from workbench.analysis.recommendation import Recommendation, recommend
from workbench.analysis.wording import counted, folder_labels, row_label
from workbench.device.schema.row import IDENTITY, VARIANT


@dataclass(frozen=True)
class Panel:
    title: str  # empty when there is only one, of this machine
    runs: pd.DataFrame
    advice: Recommendation

    @property
    def subject(self) -> pd.Series | None:
        """The row that the report looks into: the recommended one or, if nothing fits, the nearest."""
        return self.advice.nearest if self.advice.best is None else self.advice.best

    @property
    def subject_label(self) -> str:
        return row_label(self.subject, self.measured)

    @property
    def current(self) -> pd.DataFrame:
        """Those measured that are not out of date."""
        return self.measured[~self.measured.stale.astype(bool)]

    @property
    def measured(self) -> pd.DataFrame:
        return self.runs[self.runs.status == "ok"]


def panels_of(runs: pd.DataFrame, limits: Limits) -> list[Panel]:
    """A panel for each host and dataset, and for each folder if two hold the same row. A device's are the only ones."""
    everything = runs.reset_index(drop=True)
    runs = deciding(everything)
    folders = runs.record.map(folder_labels(runs.record)) if runs.duplicated(IDENTITY).any() else ""
    keys = runs[["host", "model"]].assign(folder=folders, data=dataset_keys(runs).fillna("").where(runs.status == "ok"))
    for kin in (["host", "folder", "model"], ["host", "folder"]):  # a failed row joins its nearest relatives
        keys["data"] = keys.data.fillna(keys.groupby(kin).data.transform("first"))
    groups = list(runs.groupby([keys.host, keys.folder, keys.data.fillna("")], sort=False))
    panels = []
    for (host, folder, _), group in groups:
        data = next(filter(None, group.data), "latency only")
        parts = [host if runs.host.nunique() > 1 else "", folder, data if keys.data.nunique() > 1 else ""]
        title, advice = ", ".join(filter(None, parts)) if len(groups) > 1 else "", recommend(group, **limits.limits)
        if group.on_device.any():
            title = title if len(groups) > 1 else f"On {host}"
            advice.sentences.extend(_not_on_device(everything, host))
        panels.append(Panel(title, group, advice))
    return panels


def _not_on_device(runs: pd.DataFrame, device: str) -> list[str]:
    timed_there = (runs.host == device).groupby([runs[column] for column in VARIANT]).transform("any")
    others = runs[~timed_there & (runs.status == "ok") & ~runs.stale.astype(bool)].drop_duplicates(VARIANT)
    return [f"Left out: {counted(len(others), 'row')} not timed on {device}."] if len(others) else []
