"""What a sweep leaves in its folder beside the records, and whether it counts as a failure."""

from collections.abc import Sequence

import pandas as pd

from workbench.analysis.frame import frame_of, load, write_csv
from workbench.analysis.options import save_options
from workbench.analysis.panels import panels_of
from workbench.analysis.standing import with_standing
from workbench.device.schema.row import Row
from workbench.device.system.errors import InputError, SweepError
from workbench.sweeps.settings import Settings


def check_folder(settings: Settings) -> None:
    """Before anything is written."""
    if settings.folder.is_file():
        raise InputError(f"Cannot write results to {settings.folder}: File exists.")


def begin(settings: Settings) -> None:
    """Once the input is known to be good, and before the long work."""
    save_options(settings.folder, settings)


def finish(rows: Sequence[Row], settings: Settings) -> pd.DataFrame:
    """Once this sweep's rows are saved."""
    write_csv(load(settings.folder), settings.folder / "results.csv")
    return frame_of(with_standing(rows))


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
