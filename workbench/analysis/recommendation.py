"""Which row to ship, and how sure that is. docs/report.md gives the rule."""

import html
import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from workbench.analysis.breakdown import lacking_classes, on_smoke_set
from workbench.analysis.budget import latency_columns, limits_of, misses_of
from workbench.analysis.comparison import AP_TIE, TOO_CLOSE, Contrast, contrast
from workbench.analysis.frame import as_runs, dataset_keys, notices_of, record_of
from workbench.analysis.wording import counted, listing, rounded, row_label
from workbench.schema.notice import Kind
from workbench.schema.options import Limits
from workbench.system.errors import InputError
from workbench.system.validation import documented_by, validated

MAX_WORDS = 100
HOPELESS_IMAGES = 100_000
POWER = (1.96 + 0.84) / 1.96  # so that the larger run settles it four times in five, and not just half the time

Sentence = tuple[str, ...]  # its forms, from the fullest to the briefest


@dataclass(frozen=True)
class Recommendation:
    best: pd.Series | None  # None if nothing fits
    rivals: pd.DataFrame  # the rows that cannot be told from it, with their differences and `more_images`
    nearest: pd.Series | None  # what misses the limits by least, if nothing fits
    sentences: list[str]
    runner_up: pd.Series | None = None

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
        return f'<div class="verdict tex2jax_ignore mathjax_ignore">{paragraphs}</div>'


@documented_by(Limits)
def recommend(runs: pd.DataFrame, **limits: Any) -> Recommendation:
    """Of the rows within the limits, the fastest whose AP is within `ap_tolerance` of the highest.

    With `min_ap` alone, or without any AP, it is the fastest. A `stale` row is never recommended.
    """
    chosen = validated(Limits, limits)
    runs = as_runs(runs).query("status == 'ok'").reset_index(drop=True)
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
    return _Judge(runs[~stale], chosen, int(stale.sum())).decide()


class _Judge:
    def __init__(self, runs: pd.DataFrame, chosen: Limits, stale: int) -> None:
        self.scored = bool(runs.ap.notna().any())
        self.runs = runs[runs.ap.notna()] if self.scored else runs
        self.stale, self.unscored = stale, len(runs) - len(self.runs)
        self.chosen, self.limits = chosen, limits_of(chosen)
        self.latency = latency_columns(chosen.end_to_end)[0]
        self.by_speed = not self.scored or [limit.column for limit in self.limits] == ["ap"]
        self.misses = misses_of(self.runs, self.limits)
        self.fitting = self.runs[self.misses.sum(axis=1) == 0]

    def decide(self) -> Recommendation:
        if self.fitting.empty:
            nearest = self.runs.loc[self.misses.clip(upper=1e9).sum(axis=1).idxmin()]
            return Recommendation(None, self.fitting, nearest, _fitted(self._nothing_fits(nearest) + self._left_out()))
        best = self._pick(self.fitting)
        rivals = self._rivals(best)
        runner_up = self._runner_up(best, rivals)
        sentences = [self._choice(best), *self._figures(best)]
        if runner_up is not None:
            sentences += [self._against(runner_up, best, rivals), *self._the_rest(runner_up, rivals)]
        sentences += self._caveats(best) + self._left_out()
        return Recommendation(best, rivals, None, _fitted(sentences), runner_up)

    def _leaders(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Those among which latency decides."""
        return rows if self.by_speed else rows[(rows.ap.max() - rows.ap).round(9) <= self.chosen.ap_tolerance]

    def _pick(self, rows: pd.DataFrame) -> pd.Series:
        return rows.loc[self._leaders(rows)[self.latency].idxmin()]

    def _rivals(self, best: pd.Series) -> pd.DataFrame:
        """The rows that are not measurably behind in what they lost by, which is their `doubt`."""
        rivals, leaders = {}, self._leaders(self.fitting).index
        for index, row in self.fitting.drop(index=best.name).iterrows():
            against = contrast(row, best, self.chosen.end_to_end)
            if index in leaders and against.latency_verdict != "slower":
                rivals[index] = dict(row) | against._asdict() | {"doubt": "latency", "more_images": math.nan}
            elif index not in leaders and against.ap_verdict != "worse":
                rivals[index] = (
                    dict(row) | against._asdict() | {"doubt": "AP", "more_images": _more_images(row, against)}
                )
        if not rivals:
            return self.fitting.iloc[:0].assign(doubt="", more_images=math.nan)
        return pd.DataFrame.from_dict(rivals, orient="index").sort_values("latency_ratio")

    def _runner_up(self, best: pd.Series, rivals: pd.DataFrame) -> pd.Series | None:
        """The fastest rival or, without any, what the rule would pick next."""
        if len(rivals):
            return self.fitting.loc[rivals.index[0]]
        return self._pick(self.fitting.drop(index=best.name)) if len(self.fitting) > 1 else None

    def _choice(self, best: pd.Series) -> Sentence:
        pools = [f"with {listing(map(str, self.limits))}", "that fit"] if self.limits else ["measured"]
        if len(self.fitting) == 1:
            rules = [f"it is the only row {pool.replace('that fit', 'that fits')}" for pool in pools]
        else:
            merit = "" if self.by_speed else f" within {self.chosen.ap_tolerance:g} AP of the most accurate"
            rules = [f"of {len(self.fitting)} rows {pool}, it is the fastest{merit}" for pool in pools]
        if not self.scored:
            opening = f"{self._name(best)} leads on speed alone"
        elif on_smoke_set(record_of(best).accuracy):
            opening = f"{self._name(best)} leads the smoke test"
        else:
            opening = f"Ship {self._name(best)}"
        return tuple(f"{opening}: {rule}." for rule in rules)

    def _figures(self, row: pd.Series) -> list[Sentence]:
        value, low, high = (rounded(row[column]) for column in latency_columns(self.chosen.end_to_end))
        speed = f"It takes {value} ms{' end to end' if self.chosen.end_to_end else ''} (95% interval {low}–{high})"
        if not self.scored or not (accuracy := record_of(row).accuracy):
            why = "the weights are untrained" if (self.runs.weights == "untrained").all() else "it has no AP"
            return [(f"{speed}.",), (f"Accuracy is untested, because {why}: this cannot choose a model.",)]
        scores = f"{speed} and scores {row.ap:.1f} AP ({row.ap_low:.1f}–{row.ap_high:.1f}) on {row.data}."
        sentences: list[Sentence] = [(scores,), *_lacking(row)]
        if threshold := accuracy.threshold:
            use, rough = f"Use a threshold of {threshold.value:.7g}", ", a rough guess" if threshold.doubt else ""
            few = f"{rough} from so few photos" if rough else ""
            sentences.append((f"{use} (F1 {threshold.f1:.2f}){few}.", f"Threshold: {threshold.value:.7g}{rough}."))
        if on_smoke_set(accuracy):
            sentences.append(
                ("The smoke set cannot choose a model: give your own photos as --data.", "Use real --data.")
            )
        return sentences

    def _against(self, row: pd.Series, best: pd.Series, rivals: pd.DataFrame) -> Sentence:
        against, name = contrast(row, best, self.chosen.end_to_end), self._name(row)
        figures = f"takes {against.latency_ratio:.2f} times as long"
        if self.scored and abs(against.ap_difference) < 0.05:
            figures += " at the same AP"
        elif self.scored:
            low, high = against.ap_difference_low, against.ap_difference_high
            figures += f" and scores {against.ap_difference:+.1f} AP ({low:+.1f} to {high:+.1f})"
        if row.name not in rivals.index:
            behind = "slower" if row.name in self._leaders(self.fitting).index else "less accurate"
            brief = f"The runner-up, {name}, is measurably {behind}"
            return f"{brief}: it {figures}.", f"{brief}."
        doubt, needed = rivals.loc[row.name, ["doubt", "more_images"]]
        close = f"Its {doubt} cannot be told from that of {name}, the runner-up, which {figures}."
        if doubt == "latency" and against.latency_verdict != TOO_CLOSE:  # the medians and the paired rounds disagree
            close = f"The runner-up, {name}, may be faster: round by round, it {figures}."
        amount = f"About {needed:,.0f}" if needed < HOPELESS_IMAGES else "Not even 100,000"
        settled = f"{close} {amount} more images would settle it." if pd.notna(needed) else close
        return settled, close, f"Runner-up, not ruled out: {name}."

    def _the_rest(self, runner_up: pd.Series, rivals: pd.DataFrame) -> list[Sentence]:
        if close := len(rivals.drop(index=runner_up.name, errors="ignore")):
            return [(f"{counted(close, 'more row')} cannot be ruled out.", "")]
        if len(self.fitting) < 3:
            return []
        behind = "slower" if self.by_speed else "slower or less accurate"
        return [(f"Every other row{' that fits' if self.limits else ''} is measurably {behind}.", "")]

    def _caveats(self, best: pd.Series) -> list[Sentence]:
        caveats: list[Sentence] = []
        if doubtful := [str(limit) for limit in self.limits if limit.in_doubt(best)]:
            caveats.append((f"It is not sure to have {listing(doubtful)}.", "It may miss a limit."))
        narrowly = [
            self._name(row)
            for index, row in self.runs.drop(index=self.fitting.index).iterrows()
            if all(limit.in_doubt(row) for limit in self.limits if self.misses.loc[index, limit.column])
            and self._pick(self.runs.loc[[*self.fitting.index, index]]).name == index
        ]
        if narrowly:
            caveats.append((f"{listing(narrowly, 2)} would win, and may fit.", "A better row may fit."))
        if self.chosen.end_to_end and (record := record_of(best)).scored_on and "--photo" not in record.command:
            caveats.append(("It was timed on a small drawing: give bench.py a --photo.", "Time a real --photo."))
        if warnings := [text for kind, text in notices_of(best) if kind != Kind.LACKING_CLASSES]:  # said above
            caveats.append((f"Take care: {' '.join(warnings)}", f"It has {counted(len(warnings), 'warning')}."))
        return caveats

    def _left_out(self) -> list[Sentence]:
        kinds = {"out of date": self.stale, "without an AP": self.unscored}
        left_out = listing(f"{counted(count, 'row')} {kind}" for kind, count in kinds.items() if count)
        brief = f"{self.stale} out of date." if self.stale else ""
        return [(f"Left out: {left_out}.", brief)] if left_out else []

    def _nothing_fits(self, nearest: pd.Series) -> list[Sentence]:
        shortfalls = [
            f"{limit.what} of {rounded(nearest[limit.column])}{limit.unit}"
            if pd.notna(nearest[limit.column])
            else "no AP"
            for limit in self.limits
            if self.misses.loc[nearest.name, limit.column]
        ]
        return [
            (f"Nothing fits: no row has {listing(map(str, self.limits))}.", "Nothing fits."),
            (f"The nearest is {self._name(nearest)}, with {listing(shortfalls)}.",),
            *_lacking(nearest),
        ]

    def _name(self, row: pd.Series) -> str:
        return row_label(row, self.runs)


def _lacking(row: pd.Series) -> list[Sentence]:
    lacking, cost = lacking_classes(accuracy) if (accuracy := record_of(row).accuracy) else ([], 0)
    classes = counted(len(lacking), "class", "classes")
    full = f"The model lacks {classes} of the data ({listing(lacking, 6)}), which costs {cost:.1f} AP."
    return [(full, f"Lacking {listing(lacking, 2)} costs {cost:.1f} AP.")] if lacking else []


def _fitted(sentences: list[Sentence]) -> list[str]:
    """Starts from each one's briefest form, and takes turns to lengthen them while MAX_WORDS allows."""
    chosen = [forms[-1] for forms in sentences]
    for step in range(2, max(map(len, sentences)) + 1):
        for index, forms in enumerate(sentences):
            longer = [*chosen[:index], *forms[-step:][:1], *chosen[index + 1 :]]
            if len(" ".join(longer).split()) <= MAX_WORDS:
                chosen = longer
    return list(filter(None, chosen))


def _more_images(row: pd.Series, against: Contrast) -> float:
    """The interval shrinks with the root of the count. If the difference is as measured, it must come to clear zero."""
    if abs(difference := against.ap_difference) <= AP_TIE:  # never called a difference, on however many
        return math.nan
    reach = abs((against.ap_difference_high if difference < 0 else against.ap_difference_low) - difference)
    return float(f"{max(10, row.images * ((POWER * reach / difference) ** 2 - 1)):.2g}")
