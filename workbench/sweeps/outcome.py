"""What a finished sweep leaves in its folder, and whether it counts as a success for whatever runs it unattended."""

import pandas as pd

from workbench.analysis.frame import load
from workbench.analysis.panels import panels_of
from workbench.sweeps.settings import Settings
from workbench.system.errors import SweepError


def with_earlier_rows(runs: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    """All that the report will judge, which is said if it is more than this sweep's rows."""
    if earlier := len(everything := load(settings.folder)) - len(runs):
        print(f"{settings.folder} also holds {earlier} row(s) of earlier sweeps, which the report includes.")
    return everything


def check_outcome(runs: pd.DataFrame, settings: Settings, *, any_failure: bool = False) -> None:
    """Raise if every row failed. With `strict`, also if any did, or if nothing fits the limits."""
    failed = runs[runs.status == "failed"]
    if len(failed) and (any_failure or settings.strict or not (runs.status == "ok").any()):
        first = failed.iloc[0]
        cause = " ".join(first.cause.split())
        raise SweepError(f"{len(failed)} of {len(runs)} rows failed, such as {first.model} on {first.runtime}: {cause}")
    for panel in panels_of(runs, settings) if settings.strict else []:
        if panel.advice.best is None:
            raise SweepError(" ".join(filter(None, [panel.title, str(panel.advice)])))
