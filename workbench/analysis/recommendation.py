"""`wb.recommend`: the verdict, with its rows as pandas objects."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from workbench.analysis.comparison import Contrast, more_images
from workbench.analysis.frame import as_frame, limits_for, rows_of
from workbench.analysis.options import Limits
from workbench.analysis.verdict import Verdict, judge
from workbench.device.schema.row import Row
from workbench.device.system.validation import documented_by


@dataclass(frozen=True)
class Recommendation:
    best: pd.Series | None  # None if nothing fits
    nearest: pd.Series | None  # what misses the limits by least, if nothing fits
    runner_up: pd.Series | None
    rivals: pd.DataFrame  # the rows whose gap to the best could be noise, with their differences and `more_images`
    more_images: int | None  # about how many would settle the AP of the best row against all its rivals
    says_ship: bool
    _verdict: Verdict

    @property
    def sentences(self) -> list[str]:
        return self._verdict.sentences

    def __repr__(self) -> str:
        return str(self._verdict)

    def _repr_html_(self) -> str:
        return self._verdict.as_html()


@documented_by(Limits)
def recommend(runs: pd.DataFrame, **limits: Any) -> Recommendation:
    """Of the rows within the limits, the fastest whose AP is within `ap_tolerance` of the highest.

    With `min_ap` alone, or without any AP, it is the fastest. A `stale` row is never recommended.
    The limits are those of the rows' folder. An argument replaces one, and None lifts it.
    """
    rows, table = rows_of(runs), as_frame(runs).reset_index(drop=True)
    verdict = judge(rows, limits_for(runs, limits))

    def line(row: Row | None) -> Any:
        """The caller's own, with any columns that they have added."""
        return next((table.iloc[place] for place, each in enumerate(rows) if each is row), None)

    contest, best = verdict.contest, verdict.best
    rivals, others = (contest.rivals(), [row for row, _ in contest.others]) if contest else ([], [])
    runner_up = rivals[0][0] if rivals else contest.pick(others) if contest and others else None
    lines = [
        (*line(row), *against, doubt, more_images(row, against) if doubt == "AP" else math.nan)
        for row, against, doubt in rivals
    ]
    columns = [*table, *Contrast._fields, "doubt", "more_images"]
    doubted = pd.DataFrame(lines, [line(row).name for row, _, _ in rivals], columns)
    needed = int(doubted.more_images.max()) if doubted.more_images.notna().any() else None
    nearest = None if best else verdict.subject
    return Recommendation(line(best), line(nearest), line(runner_up), doubted, needed, verdict.says_ship, verdict)
