"""The rule that picks a row, and the rows that might have won in its place. docs/report.md describes it."""

import math
from typing import Any

import pandas as pd

from workbench.analysis.budget import Limit, latency_columns, limits_of, misses_of
from workbench.analysis.class_thresholds import Target
from workbench.analysis.comparison import AP_TIE, Contrast, contrast
from workbench.analysis.frame import record_of
from workbench.analysis.options import Limits
from workbench.device.schema import latency

DEFAULT_TOLERANCE = 1.0  # About the noise in a paired difference of AP on a hundred photos.
CONTENDERS = 20  # the rows with the lowest medians, which are then compared pair by pair
POWER = (1.96 + 0.84) / 1.96  # so that a larger run settles a doubt four times in five, and not just half the time


class Contest:
    """Measured, current rows of one host and dataset, under some limits."""

    def __init__(self, runs: pd.DataFrame, chosen: Limits) -> None:
        self.scored = bool(runs.ap.notna().any())
        self.runs = runs[runs.ap.notna()] if self.scored else runs
        self.target = Target.of(chosen)
        self.end_to_end, self.limits = chosen.end_to_end, limits_of(chosen)
        self.by_speed = not self.scored or [limit.column for limit in self.limits] == ["ap"]
        self.tolerance = default_tolerance(runs) if chosen.ap_tolerance is None else chosen.ap_tolerance
        self.misses = misses_of(self.runs, self.limits)
        self.fitting = self.runs[self.misses.sum(axis=1) == 0]

    def leaders(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Those among which latency decides."""
        return rows if self.by_speed else rows[(rows.ap.max() - rows.ap).round(9) <= self.tolerance]

    def pick(self, rows: pd.DataFrame) -> pd.Series:
        """The leader that is faster than each other one, round by round. If none is, the one that comes closest."""
        leaders = self.leaders(rows).sort_values(latency_columns(self.end_to_end)[0], kind="stable").head(CONTENDERS)
        timings: dict[Any, Any] = {row.Index: record_of(row).timing for row in leaders.itertuples()}

        def worst_ratio(index: Any) -> float:
            return max(latency.plain_ratio(timings[index], other, self.end_to_end) for other in timings.values())

        return rows.loc[min(timings, key=worst_ratio)]

    def nearest(self) -> pd.Series:
        """The row that misses the limits by the smallest share."""
        return self.runs.loc[self.misses.clip(upper=1e9).sum(axis=1).idxmin()]

    def missed(self, row: pd.Series) -> list[Limit]:
        return [limit for limit, miss in zip(self.limits, self.misses.loc[row.name], strict=True) if miss]

    def near_misses(self) -> list[pd.Series]:
        """The rows that would win, but miss a limit by less than their interval. The most accurate first."""
        outside = self.runs.drop(index=self.fitting.index).sort_values("ap", ascending=False, kind="stable")
        return [
            row
            for index, row in outside.iterrows()
            if all(limit.is_near(row) for limit in self.missed(row))
            and self.pick(self.runs.loc[[*self.fitting.index, index]]).name == index
        ]

    def rivals(self, best: pd.Series) -> pd.DataFrame:
        """The rows whose gap to the winner could be noise, fastest first. `doubt` says which gap."""
        rivals, leaders = {}, self.leaders(self.fitting).index
        for index, row in self.fitting.drop(index=best.name).iterrows():
            against = contrast(row, best, self.end_to_end)
            line = dict(row) | against._asdict()
            if index in leaders and against.latency_verdict != "slower":
                rivals[index] = line | {"doubt": "latency", "more_images": math.nan}
            elif index not in leaders and against.ap_verdict != "worse":
                rivals[index] = line | {"doubt": "AP", "more_images": _more_images(row, against)}
        if not rivals:
            return self.fitting.iloc[:0].assign(doubt="", more_images=math.nan)
        return pd.DataFrame.from_dict(rivals, orient="index").sort_values("latency_ratio")

    def challengers(self, best: pd.Series) -> dict[str, tuple[pd.Series, Contrast]]:
        """For each way in which the rule could have gone otherwise, the strongest row, set against the winner."""
        found: dict[str, list[tuple[float, pd.Series, Contrast]]] = {"cheaper": [], "better": [], "faster": []}
        leaders = self.leaders(self.fitting)
        for index, row in self.fitting.drop(index=best.name).iterrows():
            against = contrast(row, best, self.end_to_end)
            if index not in leaders.index:
                top = leaders.loc[leaders.ap.idxmax()]
                if against.latency_verdict == "faster" and contrast(row, top).ap_difference_high >= -self.tolerance:
                    found["cheaper"].append((against.latency_ratio, row, against))
            elif against.latency_verdict != "slower":
                found["faster"].append((against.ratio_low, row, against))
            elif not self.by_speed and against.ap_difference > AP_TIE and against.ap_difference_high > self.tolerance:
                found["better"].append((-against.ap_difference, row, against))
        return {way: min(rows, key=lambda each: each[0])[1:] for way, rows in found.items() if rows}


def default_tolerance(runs: pd.DataFrame) -> float:
    """Never less than int8 was allowed to lose. Older records have that only in an int8 file's notes."""
    records = [record_of(row) for row in runs.itertuples()]
    budgets = [
        each.max_ap_loss or (each.artifact and each.artifact.manifest.export.get("max_ap_loss")) for each in records
    ]
    return max([DEFAULT_TOLERANCE, *(budget for budget in budgets if isinstance(budget, int | float))])


def _more_images(row: pd.Series, against: Contrast) -> float:
    """The interval shrinks with the root of the count. If the difference is as measured, it must come to clear zero."""
    if abs(difference := against.ap_difference) <= AP_TIE:  # never called a difference, on however many
        return math.nan
    reach = abs((against.ap_difference_high if difference < 0 else against.ap_difference_low) - difference)
    return float(f"{max(10, row.images * ((POWER * reach / difference) ** 2 - 1)):.2g}")
