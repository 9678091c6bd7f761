"""The user's limits, as tests on rows."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from workbench.schema.options import Limits


@dataclass(frozen=True)
class Limit:
    column: str
    value: float
    what: str
    unit: str
    interval: tuple[str, str] | None = None

    def miss(self, runs: pd.DataFrame) -> pd.Series:
        """By what share of the limit each row misses it. Infinite where the row has no such number."""
        excess = (self.value - runs[self.column]) if self.column == "ap" else (runs[self.column] - self.value)
        return (excess / (self.value or 1)).clip(lower=0).fillna(math.inf)

    def in_doubt(self, row: Any) -> bool:
        return self.interval is not None and row[self.interval[0]] < self.value < row[self.interval[1]]

    def __str__(self) -> str:
        return f"{self.what} of at {'least' if self.column == 'ap' else 'most'} {self.value:g}{self.unit}"


def latency_columns(end_to_end: bool) -> tuple[str, str, str]:
    stem = "end_to_end" if end_to_end else "latency"
    return f"{stem}_ms", f"{stem}_low", f"{stem}_high"


def limits_of(chosen: Limits) -> list[Limit]:
    latency, *interval = latency_columns(chosen.end_to_end)
    kind = "end-to-end latency" if chosen.end_to_end else "latency"
    p90 = ("end_to_end_p90_ms", None) if chosen.end_to_end else ("p90_ms", ("p90_low", "p90_high"))
    candidates: list[tuple[Any, ...]] = [
        (latency, chosen.max_latency_ms, f"a median {kind}", " ms", interval),
        (p90[0], chosen.max_p90_ms, f"a p90 {kind}", " ms", p90[1]),
        ("peak_memory_mb", chosen.max_memory_mb, "a peak memory", " MB"),
        ("size_mb", chosen.max_size_mb, "a file size", " MB"),
        ("ap", chosen.min_ap, "an AP", "", ("ap_low", "ap_high")),
    ]
    return [Limit(*limit) for limit in candidates if limit[1] is not None]


def misses_of(runs: pd.DataFrame, limits: list[Limit]) -> pd.DataFrame:
    """A column for each limit, with zero where the row meets it."""
    return pd.DataFrame({limit.column: limit.miss(runs) for limit in limits}, index=runs.index)
