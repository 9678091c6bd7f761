"""The user's limits, as tests on rows."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from workbench.analysis.options import Limits


@dataclass(frozen=True)
class Limit:
    column: str
    value: float
    what: str
    unit: str
    interval: tuple[str, str] | None = None
    at_least: bool = False
    per_second: bool = False  # the limit is on how many of the column's milliseconds fit in a second

    def measured(self, rows: Any, column: str | None = None) -> Any:
        values = rows[column or self.column]
        return 1000 / values if self.per_second else values

    def miss(self, runs: pd.DataFrame) -> pd.Series:
        """By what share of the limit each row misses it. Infinite where the row has no such number."""
        excess = (self.measured(runs) - self.value) * (-1 if self.at_least else 1)
        return (excess / (self.value or 1)).clip(lower=0).fillna(math.inf)

    def bounds(self, row: pd.Series) -> list[float]:
        return sorted(self.measured(row, column) for column in self.interval or (self.column, self.column))

    def is_near(self, row: pd.Series) -> bool:
        """Whether it lies inside the row's interval."""
        low, high = self.bounds(row)
        return bool(low < self.value < high)

    @property
    def on_speed(self) -> bool:
        return self.column.endswith("_ms")

    def __str__(self) -> str:
        return f"{self.what} of at {'least' if self.at_least else 'most'} {self.value:.15g}{self.unit}"


def latency_columns(end_to_end: bool) -> tuple[str, str, str]:
    stem = "end_to_end" if end_to_end else "latency"
    return f"{stem}_ms", f"{stem}_low", f"{stem}_high"


def limits_of(chosen: Limits) -> list[Limit]:
    latency, *interval = latency_columns(chosen.end_to_end)
    kind = "end-to-end latency" if chosen.end_to_end else "latency"
    p90 = ("end_to_end_p90_ms", None) if chosen.end_to_end else ("p90_ms", ("p90_low", "p90_high"))
    candidates: list[tuple[Any, ...]] = [
        (latency, chosen.max_latency_ms, f"a median {kind}", " ms", interval),
        (latency, chosen.min_fps, "a rate", " frames a second", interval, True, True),
        (p90[0], chosen.max_p90_ms, f"a p90 {kind}", " ms", p90[1]),
        ("peak_memory_mb", chosen.max_memory_mb, "a peak memory", " MB"),
        ("size_mb", chosen.max_size_mb, "a file size", " MB"),
        ("ap", chosen.min_ap, "an AP", "", ("ap_low", "ap_high"), True),
    ]
    return [Limit(*limit) for limit in candidates if limit[1] is not None]


def misses_of(runs: pd.DataFrame, limits: list[Limit]) -> pd.DataFrame:
    """A column for each limit, in their order, with zero where the row meets it."""
    return pd.DataFrame({number: limit.miss(runs) for number, limit in enumerate(limits)}, index=runs.index)


def fits(runs: pd.DataFrame, chosen: Limits) -> pd.Series:
    return misses_of(runs, limits_of(chosen)).sum(axis=1) == 0
