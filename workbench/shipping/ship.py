"""`wb.ship`."""

from pathlib import Path

import pandas as pd

from workbench.analysis import stored_verdict
from workbench.analysis.class_thresholds import Target
from workbench.analysis.frame import as_runs, folder_of, rows_of
from workbench.analysis.options import Limits
from workbench.analysis.stored_verdict import StoredVerdict
from workbench.analysis.wording import row_label
from workbench.device.schema.row import RowId
from workbench.device.system.errors import InputError, stoppable
from workbench.device.system.progress import say
from workbench.device.system.storage import home_expanded, read_checked
from workbench.device.system.validation import validated
from workbench.shipping.writing import write_shipment
from workbench.system.written import Written


@stoppable()
def ship(
    rows: pd.Series | pd.DataFrame,
    out: str | Path,
    *,
    min_precision: float | None = None,
    min_recall: float | None = None,
) -> Path:
    """Write a folder that runs these rows on a device, and return its path.

    rows: One row, such as `recommend(runs).best`, or a DataFrame of several, of which the first is the default.
    out: A new or empty folder, or one that `ship` wrote before. Files that you added to it stay.
    min_precision, min_recall: One of them, from 0 to 1, gives each class the threshold at which it reaches that.
    """
    if rows is None or (runs := as_runs(rows)).empty:
        raise InputError("There is no row to ship.")
    aim = Target.of(validated(Limits, {"min_precision": min_precision, "min_recall": min_recall}))
    write_shipment(rows_of(runs), target := home_expanded(out), aim)
    _say_if_not_the_verdict(runs.iloc[0])
    return Written.at(target, "A folder that runs on a device", target / "README.md")


def _say_if_not_the_verdict(row: pd.Series) -> None:
    verdict = read_checked(StoredVerdict, folder_of(row) / stored_verdict.FILE)
    if (best := verdict and verdict.decision and verdict.decision.best) and RowId.of(best) != RowId.of(row):
        both = pd.DataFrame([RowId.of(best), RowId.of(row)])
        say(f"This is another row than the report's: {row_label(row, both)}, where it names {row_label(best, both)}.")
