"""Which row to ship, and how sure that is."""

import html
import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from workbench.analysis.comparison import AP_TIE, TOO_CLOSE, Contrast, contrast
from workbench.analysis.frame import as_runs, dataset_keys
from workbench.analysis.wording import listing, rounded, row_label
from workbench.schema.options import Limits
from workbench.system.errors import InputError
from workbench.system.validation import validated

NAMED_RIVALS = 3
HOPELESS_IMAGES = 100_000
POWER = (1.96 + 0.84) / 1.96  # so that the larger run settles it four times in five, and not just half the time


@dataclass(frozen=True)
class Recommendation:
    best: pd.Series | None  # None if nothing fits
    rivals: pd.DataFrame  # the rows that cannot be told from it, with their differences and `more_images`
    nearest: pd.Series | None  # what misses the limits by least, if nothing fits
    sentences: list[str]

    @property
    def more_images(self) -> int | None:
        """About how many more images would settle the AP of the best row against all its rivals."""
        needed = self.rivals.more_images.dropna() if len(self.rivals) else []
        return int(max(needed)) if len(needed) else None

    def __repr__(self) -> str:
        return " ".join(self.sentences)

    def _repr_html_(self) -> str:
        first, *rest = map(html.escape, self.sentences)
        paragraphs = "".join(f"<p>{sentence}</p>" for sentence in rest)
        return f'<div class="verdict tex2jax_ignore mathjax_ignore"><p><strong>{first}</strong></p>{paragraphs}</div>'


@dataclass(frozen=True)
class _Limit:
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


def recommend(runs: pd.DataFrame, **limits: Any) -> Recommendation:
    """The most accurate row within the limits. With `min_ap` alone, or without any AP, the fastest.

    Limits: max_latency_ms (median), max_p90_ms, max_memory_mb, max_size_mb and min_ap. With `end_to_end=True` the
    latencies include pre- and post-processing.
    """
    chosen = validated(Limits, limits)
    runs = as_runs(runs).query("status == 'ok'").reset_index(drop=True)
    if runs.empty:
        return Recommendation(None, runs, None, ["No row was measured, so there is nothing to recommend."])
    if runs.host.nunique() > 1:
        raise InputError(f"These rows come from several hosts. Pick one of {runs.host.unique().tolist()} first.")
    if dataset_keys(runs).nunique() > 1:
        raise InputError("These rows were scored on different data, so their APs cannot be ranked. Pick one `data`.")
    return _Judge(runs, chosen).decide()


class _Judge:
    def __init__(self, runs: pd.DataFrame, chosen: Limits) -> None:
        self.scored = bool(runs.ap.notna().any())
        self.unscored = int(runs.ap.isna().sum()) * self.scored
        self.runs = runs[runs.ap.notna()] if self.scored else runs
        self.end_to_end = chosen.end_to_end
        self.latency, *interval = latency_columns(chosen.end_to_end)
        self.kind = "end-to-end latency" if chosen.end_to_end else "latency"
        p90 = ("end_to_end_p90_ms", None) if chosen.end_to_end else ("p90_ms", ("p90_low", "p90_high"))
        candidates: list[tuple[Any, ...]] = [
            (self.latency, chosen.max_latency_ms, f"a median {self.kind}", " ms", interval),
            (p90[0], chosen.max_p90_ms, f"a p90 {self.kind}", " ms", p90[1]),
            ("peak_memory_mb", chosen.max_memory_mb, "a peak memory", " MB"),
            ("size_mb", chosen.max_size_mb, "a file size", " MB"),
            ("ap", chosen.min_ap, "an AP", "", ("ap_low", "ap_high")),
        ]
        self.limits = [_Limit(*limit) for limit in candidates if limit[1] is not None]
        self.by_speed = not self.scored or [limit.column for limit in self.limits] == ["ap"]

    def decide(self) -> Recommendation:
        misses = pd.DataFrame({limit.column: limit.miss(self.runs) for limit in self.limits}, index=self.runs.index)
        fitting = self.runs[misses.sum(axis=1) == 0]
        if fitting.empty:
            nearest = self.runs.loc[misses.clip(upper=1e9).sum(axis=1).idxmin()]
            return Recommendation(None, fitting, nearest, self._nothing_fits(nearest, misses.loc[nearest.name]))
        leaders = fitting if self.by_speed else fitting[fitting.ap >= fitting.ap.max() - AP_TIE]
        best = fitting.loc[leaders[self.latency].idxmin()]
        rivals = self._rivals(best, fitting.drop(index=best.name))
        sentences = [*self._choice(best, len(fitting)), *self._doubts(rivals)]
        if rivals.empty and len(fitting) > 1:
            merit = "slower" if self.by_speed else "less accurate or, at the same AP, slower"
            sentences.append(f"The other rows{' within the limits' * bool(self.limits)} are all measurably {merit}.")
        return Recommendation(best, rivals, None, sentences + self._caveats(best, misses))

    def _rivals(self, best: pd.Series, others: pd.DataFrame) -> pd.DataFrame:
        rivals = {}
        for index, row in others.iterrows():
            against = contrast(row, best, self.end_to_end)
            tied = self.by_speed or abs(against.ap_difference) <= AP_TIE  # so latency decides, and images do not
            if (against.latency_verdict if tied else against.ap_verdict) == TOO_CLOSE:
                rivals[index] = (
                    dict(row) | against._asdict() | {"more_images": math.nan if tied else _more_images(row, against)}
                )
        if not rivals:
            return others.iloc[:0].assign(more_images=math.nan)
        return pd.DataFrame.from_dict(rivals, orient="index").sort_values("latency_ratio")

    def _choice(self, best: pd.Series, fitting: int) -> list[str]:
        merit = "fastest" if self.by_speed else "most accurate"
        pool = f"with {listing(map(str, self.limits))}" if self.limits else "measured"
        standing = f"the {merit} of the {fitting} rows {pool}" if fitting > 1 else f"the only row {pool}"
        if self.scored:
            return [f"Ship {self._name(best)}: it is {standing}.", self._figures(best)]
        why = "the weights are untrained" if (self.runs.weights == "untrained").all() else "AP is undefined here"
        return [
            f"{self._name(best)} is {standing}.",
            f"{self._figures(best)} Accuracy is untested, because {why}: this says nothing of which model to ship.",
        ]

    def _figures(self, row: pd.Series) -> str:
        value, low, high = (rounded(row[column]) for column in latency_columns(self.end_to_end))
        speed = f"Its median {self.kind} is {value} ms (95% interval {low} to {high})"
        if pd.isna(row.ap):
            return f"{speed}."
        return f"{speed}, and its AP is {row.ap:.1f} ({row.ap_low:.1f} to {row.ap_high:.1f}) on {row.data}."

    def _doubts(self, rivals: pd.DataFrame) -> list[str]:
        sentences = []
        if len(in_speed := rivals[rivals.more_images.isna()]):
            names = listing(f"{self._name(row)}" for _, row in in_speed.iterrows())
            same = "" if self.by_speed else ", at the same AP"
            sentences.append(f"Its latency cannot be told from that of {names}{same}.")
        # The same weights on another runtime would only repeat the sentence, so the fastest speaks for them.
        in_ap = rivals.dropna(subset="more_images").drop_duplicates(["model", "precision"])
        for _, row in in_ap.head(NAMED_RIVALS).iterrows():
            needed = f"About {row.more_images:,.0f}" if row.more_images < HOPELESS_IMAGES else "Not even 100,000"
            sentences.append(
                f"Its AP cannot be told from that of {self._name(row)}, which takes {row.latency_ratio:.2f} times as "
                f"long and scores {row.ap_difference:+.1f} ({row.ap_difference_low:+.1f} to "
                f"{row.ap_difference_high:+.1f}). {needed} more images would settle it."
            )
        if len(rest := in_ap.iloc[NAMED_RIVALS:]):
            sentences.append(f"Nor can it be told from {listing(self._name(row) for _, row in rest.iterrows())}.")
        return sentences

    def _caveats(self, best: pd.Series, misses: pd.DataFrame) -> list[str]:
        caveats = [
            f"It is not sure to have {limit}: its interval spans that." for limit in self.limits if limit.in_doubt(best)
        ]
        ahead = self.runs[self.latency] < best[self.latency] if self.by_speed else self.runs.ap > best.ap + AP_TIE
        narrowly = [
            self._name(row)
            for index, row in self.runs[ahead].iterrows()
            if all(limit.in_doubt(row) for limit in self.limits if misses.loc[index, limit.column])
        ]
        if narrowly:
            caveats.append(f"{listing(narrowly)} would do better, and may fit: the miss is within the interval.")
        if best.warnings:
            caveats.append("Take care: " + best.warnings.replace("\n", " "))
        if self.unscored:
            caveats.append(f"Rows without an AP ({self.unscored}) were left out.")
        return caveats

    def _nothing_fits(self, nearest: pd.Series, misses: pd.Series) -> list[str]:
        shortfalls = [
            f"{limit.what} of {rounded(nearest[limit.column])}{limit.unit}"
            if pd.notna(nearest[limit.column])
            else "no AP"
            for limit in self.limits
            if misses[limit.column]
        ]
        return [
            f"Nothing fits: no row has {listing(map(str, self.limits))}.",
            f"The nearest is {self._name(nearest)}, with {listing(shortfalls)}.",
        ]

    def _name(self, row: pd.Series) -> str:
        return row_label(row, self.runs)


def _more_images(row: pd.Series, against: Contrast) -> float:
    """The interval shrinks with the root of the count. If the difference is as measured, it must come to clear zero."""
    difference = against.ap_difference
    reach = abs((against.ap_difference_high if difference < 0 else against.ap_difference_low) - difference)
    return float(f"{max(10, row.images * ((POWER * reach / difference) ** 2 - 1)):.2g}")
