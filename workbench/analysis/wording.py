"""Rows and numbers as they read in a sentence."""

import math
from collections.abc import Iterable
from typing import Any

import pandas as pd


def rounded(value: float) -> str:
    """Three significant digits, and never an exponent."""
    digits = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{digits}f}"


def row_label(row: Any, among: pd.DataFrame) -> str:
    """Names only what tells the row from the others."""
    details = [row.precision] * (row.precision != "fp32" or among.precision.nunique() > 1)
    details += [threads_label(row.threads)] * (among.threads.nunique() > 1)
    details += [row.host] * (among.host.nunique() > 1)
    return f"{row.model} on {row.runtime}" + (f" ({', '.join(details)})" if details else "")


def threads_label(threads: int) -> str:
    return f"{threads} thread{'s' * int(threads != 1)}"


def listing(items: Iterable[str], most: int = 8) -> str:
    items = list(items)
    if len(items) > most:
        items[most - 1 :] = [f"{len(items) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
