"""Rows and numbers as they read in a sentence."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.device.schema.precision import FULL


def rounded(value: float) -> str:
    """Three significant digits, and never an exponent."""
    digits = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{digits}f}"


def told_apart(value: float, other: float) -> str:
    """As `rounded`, with as many more digits as it takes to show on which side of `other` it lies."""
    fewest = len(rounded(value).partition(".")[2])
    enough = (digits for digits in range(fewest, 12) if (round(value, digits) - other) * (value - other) > 0)
    return f"{value:,.{next(enough, fewest)}f}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listing(items: Iterable[str], most: int = 8) -> str:
    items = list(items)
    if len(items) > most:
        items[most - 1 :] = [f"{len(items) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def row_label(row: Any, among: pd.DataFrame) -> str:
    """Names only what tells the row from the others."""
    details = []
    if row.precision != FULL or among.precision.nunique() > 1:
        details.append(row.precision)
    if among.threads.nunique() > 1:
        details.append(counted(row.threads, "thread"))
    if among.host.nunique() > 1:
        details.append(row.host)
    if "record" in among:
        # A record's file is named after its row, so a namesake lies in another folder.
        namesakes = {record for record in among.record if record and record.endswith(Path(row.record).name)}
        if len(namesakes) > 1 and row.record in namesakes:
            details.append(folder_labels(namesakes)[row.record])
    name = " on ".join(filter(None, [row.model, row.runtime]))
    return f"{name} ({', '.join(details)})" if details else name


def folder_labels(records: Iterable[str]) -> dict[str, str]:
    """For each record's path, as much of the end of its results folder as tells the folders apart."""
    folders = {record: Path(record).parents[1].parts for record in records}
    distinct, depth = set(folders.values()), 1
    while len({parts[-depth:] for parts in distinct}) < len(distinct):
        depth += 1
    return {record: Path(*parts[-depth:]).as_posix() for record, parts in folders.items()}


def span(values: Iterable[float], spec: str = ".2f") -> str:
    """The lowest to the highest, or one number if they read the same."""
    values = list(values)
    return " to ".join(dict.fromkeys(format(value, spec) for value in (min(values), max(values))))
