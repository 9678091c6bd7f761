"""What any size would cost on any runtime and precision, from the few rows that were timed."""

from collections.abc import Mapping, Sequence

import pandas as pd

from workbench.sweeps.size_search.ladders import Size, distance, pixels
from workbench.sweeps.size_search.scout import PLAIN, Candidate, Costs, Option

# Of the plain row's latency, until an option has been timed. Low, so that no size is ruled out too soon.
HOPED_FOR = {"int8": 0.4, "bf16": 0.55}
HOPED_FOR_IN_FLOAT = 0.85
SURPRISE = 1.15  # how far a timing may differ from its forecast without doubt
TIMES = ["latency_ms", "p90_ms", "processing_ms"]


class Forecast:
    def __init__(self, options: Sequence[Option]) -> None:
        self.options = list(options)
        self._plain: dict[Size, pd.Series] = {}
        self._ratios: dict[Option, dict[Size, pd.Series]] = {}
        self.drafted: dict[Option, pd.Series] = {}  # ratios that stand until a real file has been timed
        self._corrected = False

    def learn(self, timed: Mapping[Candidate, Costs]) -> None:
        """From rows that took turns with the plain row of their size."""
        costs = {row: pd.Series(dict(each)) for row, each in timed.items()}
        if not self._corrected:
            self._learn_plain({size: each for (size, option), each in costs.items() if option == PLAIN})
        for (size, option), each in costs.items():
            if (size, PLAIN) in costs:
                self._ratios.setdefault(option, {})[size] = each / costs[size, PLAIN]

    def learn_from_drafts(self, timed: Mapping[Candidate, Costs]) -> None:
        costs = {row: pd.Series(dict(each)) for row, each in timed.items()}
        self.drafted = {
            option: each / costs[size, PLAIN] for (size, option), each in costs.items() if (size, PLAIN) in costs
        }
        self.options = [option for option in self.options if option in self.drafted] or self.options

    def correct(self, timed: Mapping[Candidate, Costs]) -> None:
        """By a full timing. Its rows are then forecast exactly, and brief timings add only ratios."""
        costs = {row: pd.Series(dict(each)) for row, each in timed.items()}
        errors = [each / (self._plain_at(size) * self._ratio(option, size)) for (size, option), each in costs.items()]
        self._plain = {size: each * pd.DataFrame(errors).median() for size, each in self._plain.items()}
        for (size, option), each in costs.items():
            self._ratios.setdefault(option, {})[size] = each / self._plain_at(size)
        self._corrected = True

    def _learn_plain(self, plain: dict[Size, pd.Series]) -> None:
        # A slow spell of the machine must not rule a size out, so of two timings that disagree the faster is believed.
        if self._plain and plain:
            speed = min(SURPRISE * each.latency_ms / self._plain_at(size).latency_ms for size, each in plain.items())
            for each in self._plain.values():
                each[TIMES] *= min(1, speed)
            plain = {size: each.clip(upper=SURPRISE * self._plain_at(size)) for size, each in plain.items()}
        self._plain |= plain

    def rows(self, size: Size, slack: float = 1, options: Sequence[Option] = ()) -> pd.DataFrame:
        """A line for each option, fastest first, with the columns that limits read. `slack` stretches the times."""
        plain, options = self._plain_at(size), options or self.options
        rows = pd.DataFrame([plain * self._ratio(option, size) for option in options])
        rows[TIMES] *= slack
        rows["end_to_end_ms"] = rows.latency_ms + rows.processing_ms
        rows["end_to_end_p90_ms"] = rows.p90_ms + rows.processing_ms
        return rows.assign(option=pd.Series(options, dtype=object)).sort_values("end_to_end_ms", kind="stable")

    def _plain_at(self, size: Size) -> pd.Series:
        """Every cost is about linear in the number of pixels, between and beyond the sizes that were timed."""
        if size in self._plain:
            return self._plain[size]
        near, *others = sorted(self._plain, key=lambda other: distance(size, other))
        far = next((other for other in others if distance(near, other) > 0.4), None)
        if far is None:  # the machine's noise would decide the slope
            return self._plain[near] * pixels(size) / pixels(near)
        slope = ((self._plain[far] - self._plain[near]) / (pixels(far) - pixels(near))).clip(lower=0)
        least = self._plain[near] * min(1, pixels(size) / pixels(near))
        return (self._plain[near] + slope * (pixels(size) - pixels(near))).clip(lower=least)

    def _ratio(self, option: Option, size: Size) -> pd.Series | float:
        if timed := self._ratios.get(option):
            return timed[min(timed, key=lambda other: distance(size, other))]
        if option in self.drafted:
            return self.drafted[option]
        hope = HOPED_FOR.get(option.precision, HOPED_FOR_IN_FLOAT)
        times = {"latency_ms": hope, "p90_ms": hope, "processing_ms": HOPED_FOR_IN_FLOAT}
        return pd.Series(times).reindex(list(Costs.model_fields), fill_value=hope / 2)
