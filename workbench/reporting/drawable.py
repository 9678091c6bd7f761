"""A user's table, as far as a plot needs it."""

import math
from collections.abc import Iterable

import pandas as pd

from workbench.device.schema.precision import FULL
from workbench.device.schema.row import RowId
from workbench.device.system.errors import InputError

NAMES = ["model", "runtime", "host", "family", "data", "weights", "record", "measured_at", "warning_kinds"]
TEXTS = dict.fromkeys(NAMES, "") | {"precision": FULL, "status": "ok"}
NUMBERS = dict.fromkeys(["ap", "height", "width", "objects"], math.nan) | {"threads": 0} | RowId._field_defaults


def drawable(given: pd.DataFrame | pd.Series, *needed: str, intervals: Iterable[tuple[str, ...]] = ()) -> pd.DataFrame:
    """The measured rows that have the `needed` columns. Those that only name or adorn a row get neutral values."""
    table = pd.DataFrame([given] if isinstance(given, pd.Series) else given)
    table.attrs = getattr(given, "attrs", {})
    table = table.reset_index([name for name in table.index.names if name and name not in table])
    table = table.reset_index(drop=True)
    if missing := [name for name in needed if name not in table]:
        raise InputError(f"This plot needs the column `{missing[0]}`. After a join, see that it has not got a suffix.")
    for name, default in (TEXTS | NUMBERS | {"stale": False, "ringed": False}).items():
        values = table[name].astype(object).where(table[name].notna(), default) if name in table else default
        table[name] = pd.Series(values, table.index).astype(type(default))
    for value, *bounds in intervals:
        for bound in bounds:
            table[bound] = table.get(bound, table[value])
    table["family"] = table.family.where(table.family != "", table.index.astype(str))  # so no line joins strangers
    if (table := table[table.status == "ok"].dropna(subset=list(needed))).empty:
        raise InputError("No row was measured, so there is nothing to plot.")
    return table
