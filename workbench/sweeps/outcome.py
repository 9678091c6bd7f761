"""Whether a finished sweep counts as a success, for whatever runs it unattended."""

import pandas as pd

from workbench.analysis.panels import panels_of
from workbench.sweeps.settings import Settings
from workbench.system.errors import SweepError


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
