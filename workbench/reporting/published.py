"""The published table that this project set out to reproduce. None of these numbers was measured by the workbench."""

import pandas as pd

from workbench.analysis.gaps import BASELINE
from workbench.reporting.tables import RATIO, side_by_side

SOURCE = (
    "The last column is someone else's measurement, from another machine: ExecuTorch's latency over ONNX Runtime's as "
    "published for Roboflow's single_artifact_benchmarking, on an Apple M4 Max, in fp32, with the official exports. "
    "Its counterpart here is executorch-stock."
)
RATIOS = {
    "rfdetr-nano": 1.50,
    "rfdetr-small": 1.46,
    "rfdetr-medium": 1.77,
    "rfdetr-large": 1.56,
    "rfdetr-xlarge": 1.46,
    "rfdetr-2xlarge": 1.29,
}


def beside_published(runs: pd.DataFrame) -> pd.DataFrame | None:
    """Our ratios for the models of the published table, and its own."""
    ours = runs[runs.model.isin(list(RATIOS)) & (runs.precision == "fp32") & (runs.threads == runs.threads.max())]
    ours = ours[ours.runtime.isin([BASELINE, "executorch", "executorch-stock"])]
    if ours.empty or RATIO not in (cells := side_by_side(ours)):
        return None
    cells = cells[["", RATIO]].rename(columns={RATIO: f"{RATIO}, measured here"})
    cells["Published, Apple M4 Max", "official exports"] = [f"{RATIOS[model]:.2f}" for model in cells["", "Model"]]
    return cells
