"""The verdict in words: what to ship, what that gains and costs, and the one doubt that matters most."""

from collections.abc import Iterator

import pandas as pd

from workbench.analysis import class_thresholds
from workbench.analysis.breakdown import lacking_classes, on_smoke_set
from workbench.analysis.budget import Limit, latency_columns
from workbench.analysis.comparison import AP_TIE, TOO_CLOSE, Contrast, contrast, plain_choices
from workbench.analysis.frame import notices_of, record_of
from workbench.analysis.rule import Contest
from workbench.analysis.wording import counted, listing, rounded, row_label, told_apart
from workbench.device.schema import latency
from workbench.device.schema.notice import Kind

TOO_NOISY = (
    0.25  # Half a latency's interval, as a share of it. Less is too much only where it could change the verdict.
)
QUIETER = "Raise --time-budget, or run it with a new --out on a quiet machine."
PLAIN = "the same model in fp32 on ONNX Runtime"


class Wording:
    def __init__(self, contest: Contest, best: pd.Series) -> None:
        self.contest, self.best = contest, best
        self.accuracy = record_of(best).accuracy if contest.scored else None
        self.challengers = contest.challengers(best)
        self.objections = list(self._objections())

    @property
    def says_ship(self) -> bool:
        return self.accuracy is not None and not on_smoke_set(self.accuracy) and not self.objections

    def sentences(self) -> list[str]:
        doubt = None if self.objections else next(self._doubts(), None)
        gains = [self._figures(), self._against_plain(), self._threshold(), lacking(self.best)]
        return list(
            filter(None, [*self.objections, self._choice(), *gains, doubt, self._flattery(), self._cannot_choose()])
        )

    def _objections(self) -> Iterator[str]:
        """What bars a "Ship", each with what to do."""
        if barring := [notice.text for notice in notices_of(self.best) if notice.bars_shipping]:
            yield f"The AP is in doubt. {barring[0]}"
        value, low, high = self.best[list(latency_columns(self.contest.end_to_end))]
        near_limit = any(limit.on_speed and limit.is_near(self.best) for limit in self.contest.limits)
        lowest_ratio = self.challengers["faster"][1].ratio_low if "faster" in self.challengers else 1
        allowed = latency.WIDE if near_limit or lowest_ratio < 1 - latency.WIDE else TOO_NOISY
        if (high - low) / 2 / value > allowed:
            yield f"The timing is too noisy to decide. {QUIETER}"

    def _choice(self) -> str:
        contest, name = self.contest, self._name(self.best)
        pool = f"with {listing(map(str, contest.limits))}" if contest.limits else "measured"
        merit = "" if contest.by_speed else f" within {contest.tolerance:g} AP of the most accurate"
        rule = f"of {len(contest.fitting)} rows {pool}, it is the fastest{merit}"
        if len(contest.fitting) == 1:
            rule = f"it is the only row {pool}"
        if self.accuracy is None:
            return f"{name} leads on speed alone: {rule}."
        if on_smoke_set(self.accuracy):
            return f"{name} leads the smoke test: {rule}."
        return f"Ship {name}: {rule}." if self.says_ship else f"So far, {name} leads: {rule}."

    def _figures(self) -> str:
        row, end_to_end = self.best, self.contest.end_to_end
        value, low, high = (rounded(row[column]) for column in latency_columns(end_to_end))
        speed = f"It takes {value} ms{' end to end' if end_to_end else ''} (95% interval {low}–{high})"
        speed += f", or {rounded(1000 / row.end_to_end_ms)} frames a second"
        speed += "" if end_to_end else " with pre- and post-processing"
        if self.accuracy is None:
            return f"{speed}."
        return f"{speed}, and scores {row.ap:.1f} AP ({row.ap_low:.1f}–{row.ap_high:.1f}) on {row.data}."

    def _against_plain(self) -> str:
        plain = plain_choices(self.contest.runs).get(self.best.name)
        if plain is None:
            return ""
        against = contrast(self.best, plain, self.contest.end_to_end)
        ratio = against.latency_ratio
        speed = f"{1 / ratio:.2f} times as fast as" if ratio < 1 else f"{ratio:.2f} times as slow as"
        speed = "about as fast as" if against.latency_verdict == TOO_CLOSE else speed
        if self.accuracy is None:
            return f"That is {speed} {PLAIN}."
        if abs(against.ap_difference) < AP_TIE / 2:
            return f"That is {speed} {PLAIN}, at the same AP."
        return f"That is {speed} {PLAIN}, and {_ap_gap(against)}."

    def _threshold(self) -> str:
        if not (threshold := self.accuracy and self.accuracy.threshold):
            return ""
        if (target := self.contest.target) and self.accuracy and self.accuracy.class_curves:
            doubts = class_thresholds.doubts(class_thresholds.class_thresholds(self.accuracy, target), most=2)
            return f"Each class gets its own threshold, for {target}{f': {doubts}' if doubts else '.'}"
        rough = ", a rough guess from so few photos" if threshold.doubt else ""
        return f"Use a threshold of {threshold.value:.7g} (F1 {threshold.f1:.2f}){rough}."

    def _doubts(self) -> Iterator[str]:
        """Those that matter most come first."""
        contest, best, record = self.contest, self.best, record_of(self.best)
        for limit in contest.limits:
            if limit.is_near(best):
                yield f"It may not have {limit}: with {figure(limit, best)}, that is a near miss."
        if contest.end_to_end and record.scored_on and not record.on_device and "--photo" not in record.command:
            yield "It was timed on a small drawing: give bench.py a --photo."
        yield from (notice.text for notice in notices_of(best, Kind.OVER_BUDGET, Kind.UNSURE_AP))
        for row in contest.near_misses()[:1]:
            figures = listing(f"{limit.what} of {figure(limit, row)}" for limit in contest.missed(row))
            yield f"{self._name(row)} would win, and is a near miss, with {figures}."
        for way, (row, against) in self.challengers.items():
            yield f"{self._name(row)} might be better: {self._challenge(way, against)}"
        yield from (notice.text for notice in notices_of(best, Kind.UNSURE_TIMING, Kind.SLOW, Kind.OTHER))

    def _challenge(self, way: str, against: Contrast) -> str:
        time = f"takes {against.latency_ratio:.2f} times as long"
        if way == "faster":
            return f"it {time} ({against.ratio_low:.2f} to {against.ratio_high:.2f}), which is too close to call."
        reach = "may be within" if way == "cheaper" else "may be ahead by more than"
        return f"it {time}, is {_ap_gap(against)}, and {reach} the tolerance. More photos would tell."

    def _flattery(self) -> str:
        if not (search := record_of(self.best).search) or search.flattery < AP_TIE:
            return ""
        return (
            f"Choosing among {len(search.tried)} sizes on these photos flatters its AP by about {search.flattery:.1f}."
        )

    def _cannot_choose(self) -> str:
        if self.accuracy is None:
            why = "the weights are untrained" if (self.contest.runs.weights == "untrained").all() else "it has no AP"
            return f"Accuracy is untested, because {why}: this cannot choose a model."
        return "The smoke set cannot choose a model: give your own photos as --data." * on_smoke_set(self.accuracy)

    def _name(self, row: pd.Series) -> str:
        return row_label(row, self.contest.runs)


def nothing_fits(contest: Contest, nearest: pd.Series) -> list[str]:
    missed = contest.missed(nearest)
    shortfalls = [
        f"{limit.what} of {figure(limit, nearest)}" if pd.notna(nearest[limit.column]) else "no AP" for limit in missed
    ]
    near = " That is a near miss." if all(limit.is_near(nearest) for limit in missed) else ""
    sentences = [
        f"Nothing fits: no row has {listing(map(str, contest.limits))}.",
        f"The nearest is {row_label(nearest, contest.runs)}, with {listing(shortfalls)}.{near}",
        *(f"Its AP is in doubt. {notice.text}" for notice in notices_of(nearest) if notice.bars_shipping),
        lacking(nearest),
    ]
    return list(filter(None, sentences))


def figure(limit: Limit, row: pd.Series) -> str:
    """The row's own value, with enough digits to show its side of the limit."""
    text = f"{told_apart(limit.measured(row), limit.value)}{limit.unit}"
    if not limit.is_near(row):
        return text
    return f"{text} ({'–'.join(told_apart(bound, limit.value) for bound in limit.bounds(row))})"


def lacking(row: pd.Series) -> str:
    names, cost = lacking_classes(accuracy) if (accuracy := record_of(row).accuracy) else ([], 0)
    classes = counted(len(names), "class", "classes")
    return f"The model lacks {classes} of the data ({listing(names, 3)}), which costs {cost:.1f} AP." if names else ""


def _ap_gap(against: Contrast) -> str:
    low, high = against.ap_difference_low, against.ap_difference_high
    side = "more" if against.ap_difference > 0 else "less"
    return f"{abs(against.ap_difference):.1f} AP {side} accurate ({low:+z.1f} to {high:+z.1f})"
