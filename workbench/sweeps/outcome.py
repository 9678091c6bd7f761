"""What a sweep leaves in its folder beside the records, and whether it counts as a failure."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd

from workbench.analysis.folder import OPTIONS, RECORDS, note, notes_of, write_output
from workbench.analysis.frame import csv_of, frame_of, load_rows
from workbench.analysis.standing import with_standing
from workbench.analysis.verdict import verdicts_of
from workbench.device.schema.row import Row
from workbench.device.system.errors import SweepError
from workbench.sweeps.settings import Settings


def begin(settings: Settings) -> None:
    """Once the input is known to be good, and before the long work."""
    folder = settings.folder
    commands = notes_of(folder).commands | {settings.command(): settings.whole_command()}
    write_output(folder, OPTIONS, json.dumps(settings.given))
    note(folder, began=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S"), commands=commands, sources=[])


def finish(rows: Sequence[Row], settings: Settings) -> pd.DataFrame:
    """Once this sweep's rows are saved."""
    everything, _ = load_rows([settings.folder])
    write_output(settings.folder, "results.csv", csv_of(everything))
    return frame_of(with_standing(rows))


def say_of_earlier_rows(own: int, settings: Settings) -> None:
    if earlier := len(list(settings.folder.glob(RECORDS))) - own:
        print(f"{settings.folder} also holds {earlier} row(s) of earlier sweeps, which the verdict includes.")


def check_outcome(runs: pd.DataFrame, settings: Settings, *, any_failure: bool = False) -> None:
    """Raise if every row failed. With `strict`, also if any did, or if the verdict on their folder does not pass."""
    failed = runs[runs.status == "failed"]
    if len(failed) and (any_failure or settings.strict or not (runs.status == "ok").any()):
        first = failed.iloc[0]
        cause = " ".join(first.cause.split())
        raise SweepError(f"{len(failed)} of {len(runs)} rows failed, such as {first.model} on {first.runtime}: {cause}")
    if settings.strict:
        rows, _ = load_rows([Path(record).parents[1] for record in runs.record])
        for verdict in verdicts_of(rows, settings):
            if not verdict.passes:
                raise SweepError(f"{verdict.title} {verdict}".strip())
