"""`wb.ship`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.analysis.class_thresholds import Target
from workbench.analysis.frame import folders_behind, limits_for, rows_of
from workbench.analysis.options import Limits, limits_of
from workbench.analysis.rule import fits
from workbench.analysis.verdict_text import shortfalls
from workbench.analysis.wording import row_label
from workbench.device.schema.row import Row
from workbench.device.system.errors import InputError, stoppable
from workbench.device.system.progress import say
from workbench.device.system.storage import home_expanded
from workbench.device.system.validation import documented_by
from workbench.shipping.selection import ANYWAY, say_if_not_the_reports
from workbench.shipping.writing import measured_file, write_shipment
from workbench.system.written import Written


@documented_by(Limits)
@stoppable()
def ship(rows: pd.Series | pd.DataFrame, out: str | Path, *, anyway: bool = False, **limits: Any) -> Path:
    """Write a folder that runs these rows on a device, and return its path.

    The limits and thresholds are those of the rows' folder. An argument replaces one, and None lifts it.

    rows: One row, such as `recommend(runs).best`, or a DataFrame of several, of which the first is the default.
    out: A new or empty folder, or one that `ship` wrote before. Files that you added to it stay.
    anyway: Ship a row although its AP is in doubt, or it misses a limit.
    """
    if rows is None or not (chosen := rows_of(rows)):
        raise InputError("There is no row to ship. If nothing fits, `recommend(runs).nearest` misses by least.")
    written = ship_rows(chosen, home_expanded(out), limits_for(rows, limits), anyway)
    say_if_not_the_reports(chosen[0], folders_behind(rows)[0])
    return written


def ship_rows(rows: Sequence[Row], out: Path, limits: Limits, anyway: bool) -> Path:
    """Every way to ship ends here."""
    for row in rows:
        if objection := _objection(row, row_label(row, rows), limits):
            measured_file(row)  # What `anyway` cannot mend is said first.
            if not anyway:
                raise InputError(f"{objection} {ANYWAY}")
            say(f"Take care. {objection}")
    write_shipment(rows, out, Target.of(limits))
    return Written.at(out, "A folder that runs on a device", out / "README.md")


def _objection(row: Row, name: str, limits: Limits) -> str:
    if row.ap_doubt:
        return f"The AP of {name} is in doubt. {row.ap_doubt}"
    if not fits(row, limits):
        missed = "".join(f" It should have {limit}." for limit in limits_of(limits) if limit.miss(row))
        return f"{name} does not fit, with {shortfalls(row, limits_of(limits))}.{missed}"
    return ""
