"""`wb.recommend`: which row to ship, and how sure that is."""

import html
from dataclasses import dataclass
from typing import Any

import pandas as pd

from workbench.analysis.frame import as_runs, dataset_keys, deciding
from workbench.analysis.options import Limits
from workbench.analysis.rule import Contest
from workbench.analysis.verdict_text import Wording, nothing_fits
from workbench.analysis.wording import counted, listing
from workbench.device.system.errors import InputError
from workbench.device.system.validation import documented_by, validated


@dataclass(frozen=True)
class Recommendation:
    best: pd.Series | None  # None if nothing fits
    rivals: pd.DataFrame  # the rows whose gap to it could be noise, with their differences and `more_images`
    nearest: pd.Series | None  # what misses the limits by least, if nothing fits
    sentences: list[str]
    runner_up: pd.Series | None = None
    says_ship: bool = False  # whether the evidence bears shipping `best`
    ap_tolerance: float | None = None  # as it was applied

    @property
    def more_images(self) -> int | None:
        """About how many more images would settle the AP of the best row against all its rivals."""
        needed = self.rivals.more_images.dropna() if len(self.rivals) else []
        return int(max(needed)) if len(needed) else None

    def __repr__(self) -> str:
        return " ".join(self.sentences)

    def _repr_html_(self) -> str:
        first, *rest = map(html.escape, self.sentences)
        paragraphs = f"<p><strong>{first}</strong></p>\n<p>{' '.join(rest)}</p>"
        look = "verdict" if self.says_ship else "verdict doubted"
        return f'<div class="{look} tex2jax_ignore mathjax_ignore">{paragraphs}</div>'


@documented_by(Limits)
def recommend(runs: pd.DataFrame, **limits: Any) -> Recommendation:
    """Of the rows within the limits, the fastest whose AP is within `ap_tolerance` of the highest.

    With `min_ap` alone, or without any AP, it is the fastest. A `stale` row is never recommended.
    """
    chosen = validated(Limits, limits)
    runs = deciding(as_runs(runs)).query("status == 'ok'").reset_index(drop=True)
    if runs.empty:
        return Recommendation(None, runs, None, ["No row was measured, so there is nothing to recommend."])
    if (stale := runs.stale.astype(bool)).all():
        sentence = "Every row is out of date, because its model has changed since. Run the sweep again."
        return Recommendation(None, runs.iloc[:0], None, [sentence])
    if runs[~stale].host.nunique() > 1:
        raise InputError(f"These rows come from several hosts. Pick one of {runs.host.unique().tolist()} first.")
    if dataset_keys(runs[~stale]).nunique() > 1:
        raise InputError(
            "These rows were scored on different data, or with different `max_detections`, "
            "so their APs cannot be ranked. Pick one."
        )
    contest = Contest(runs[~stale], chosen)
    counts = {"out of date": int(stale.sum()), "without an AP": int((~stale).sum()) - len(contest.runs)}
    left_out = listing(f"{counted(count, 'row')} {kind}" for kind, count in counts.items() if count)
    last = [f"Left out: {left_out}."] if left_out else []
    if contest.fitting.empty:
        return Recommendation(
            None, contest.fitting, nearest := contest.nearest(), nothing_fits(contest, nearest) + last
        )
    best = contest.pick(contest.fitting)
    rivals, others, wording = contest.rivals(best), contest.fitting.drop(index=best.name), Wording(contest, best)
    runner_up = others.loc[rivals.index[0]] if len(rivals) else contest.pick(others) if len(others) else None
    sentences = wording.sentences() + last
    return Recommendation(best, rivals, None, sentences, runner_up, wording.says_ship, contest.tolerance)
