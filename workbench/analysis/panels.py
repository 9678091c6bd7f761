"""Rows divided so that everything within a part can be compared."""

from dataclasses import dataclass

import pandas as pd

from workbench.analysis.comparison import IDENTITY
from workbench.analysis.frame import dataset_keys
from workbench.analysis.recommendation import Recommendation, recommend
from workbench.analysis.wording import data_label, folder_labels
from workbench.schema.options import Limits


@dataclass(frozen=True)
class Panel:
    title: str  # empty when there is only one
    runs: pd.DataFrame
    advice: Recommendation

    @property
    def measured(self) -> pd.DataFrame:
        return self.runs[self.runs.status == "ok"]


def panels_of(runs: pd.DataFrame, limits: Limits) -> list[Panel]:
    """A panel for each host and dataset, and for each folder if two hold the same row."""
    runs = runs.reset_index(drop=True)
    folders = runs.record.map(folder_labels(runs.record)) if runs.duplicated(IDENTITY).any() else ""
    keys = runs[["host", "model"]].assign(folder=folders, data=dataset_keys(runs).fillna("").where(runs.status == "ok"))
    for kin in (["host", "folder", "model"], ["host", "folder"]):  # a failed row joins its nearest relatives
        keys["data"] = keys.data.fillna(keys.groupby(kin).data.transform("first"))
    groups = list(runs.groupby([keys.host, keys.folder, keys.data.fillna("")], sort=False))
    panels = []
    for (host, folder, _), group in groups:
        data = next(filter(None, map(data_label, group.itertuples())), "latency only")
        parts = [host if runs.host.nunique() > 1 else "", folder, data if keys.data.nunique() > 1 else ""]
        advice = recommend(group, **limits.model_dump(include=set(Limits.model_fields)))
        panels.append(Panel(", ".join(filter(None, parts)) if len(groups) > 1 else "", group, advice))
    return panels
