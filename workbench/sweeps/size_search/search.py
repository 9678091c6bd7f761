"""The search itself: which sizes to make in earnest, and on which runtimes and precisions.

The most accurate size that is forecast to fit is made and briefly timed. If that changes the forecast, the search
goes on. The sweep's full timing of the finalists has the last word, and can send it round again.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.analysis.budget import fits, latency_columns, limits_of
from workbench.analysis.options import Limits
from workbench.analysis.rule import DEFAULT_TOLERANCE
from workbench.analysis.wording import counted, listing, span
from workbench.device.schema.row import Row, SizeSearch, TriedSize
from workbench.device.system.errors import SizeError
from workbench.device.system.progress import say
from workbench.models.spec import size_label
from workbench.sweeps.planned_variant import Variant
from workbench.sweeps.size_search.forecast import Forecast
from workbench.sweeps.size_search.ladders import STEP, USUAL_SIDE, Size, coarse, ladders, pixels
from workbench.sweeps.size_search.race import Race
from workbench.sweeps.size_search.scout import PLAIN, Candidate, Option, Scout

ROUNDS = 4  # of making and briefly timing rows
SECOND_THOUGHTS = 2  # after a full timing
NEAR_BEST = 1.15  # Once the options have been timed, only those within this of the fastest are made.
SLOW_MS = 50  # A slower model takes minutes to quantise, so drafts first show whether that is worth it.
MODEST_GAIN = 1.3  # what the fastest option is taken to gain, until they have been timed
# Short timings can be off, so the full timing decides among finalists on both sides of a limit.
MARGIN = 1.15  # A size is ruled out only if it misses by more than this,
FORECAST_MARGIN = 1.08  # or by this before it is made, which is dear. The forecast errs on the fast side already.
ROOM = 1.05  # One that fits by less gets a smaller one beside it. After a surprise, MARGIN takes its place.
WORTH_A_ROUND = 0.5  # in AP: what another size must gain, for all to be timed again
WORTH_QUANTISING = 1.0  # and for a slow model to be quantised again. Two int8 files differ by about this by chance.
USEFUL = 0.5  # of the best AP: where the front begins
FRONT_SIZES = 5


def search_sizes(scout: Scout, own_side: int) -> "Search":
    step = STEP
    while True:
        try:
            (search := Search(scout, own_side, step)).run()
            return search
        except SizeError as error:
            if error.step == step:
                raise
            step = error.step


class Search:
    def __init__(self, scout: Scout, own_side: int, step: int) -> None:
        settings = scout.plan.settings
        self._scout, self._own_side, self._ladders = scout, own_side, ladders(own_side, step, scout.dataset)
        self._usual_squares = [size for size in self._ladders[0] if size[0] <= max(own_side, USUAL_SIDE)]
        self._asked = list(itertools.starmap(Option, itertools.product(settings.runtimes, settings.precisions)))
        self._forecast = Forecast(self._asked)
        # With other machines to time on, this one's costs decide nothing.
        self._elsewhere = bool(settings.device) or len(scout.plan.hosts) > 1
        self._limits = Limits.model_validate({} if self._elsewhere else settings.limits | {"min_ap": None})
        usual = max(DEFAULT_TOLERANCE, settings.max_ap_loss)
        self._tolerance = usual if settings.ap_tolerance is None else settings.ap_tolerance
        self._race = Race(scout, self._tolerance)
        self._made: dict[Size, float] = {}  # with how far the forecast of each may be off
        self._failed: dict[Option, Size] = {}
        self._room = ROOM
        self._rows: list[Candidate] = []
        self._second_thoughts = SECOND_THOUGHTS if limits_of(self._limits) else 0
        self.finalists: list[Variant] = []

    def run(self) -> None:
        # Two sizes give the line from which all others are forecast.
        up_to_own = [size for size in self._usual_squares if size[0] <= self._own_side]
        first, *others = dict.fromkeys([*coarse(up_to_own), *reversed(coarse(self._usual_squares))])
        self._scout.make(rows := [(size, PLAIN) for size in [first, *others[:1]]])
        if costs := self._scout.costs(rows):
            self._forecast.learn(costs)
            self._draft()
            self._settle()
            while self.reconsider():  # which follows the turns that an earlier run took in this folder
                pass
        else:  # as ordinary rows, they fail and say why
            self._scout.make(rows := [(first, option) for option in self._asked])
            self.finalists = [self._scout.variants[row] for row in rows if row in self._scout.variants]

    def reconsider(self, timed: Sequence[Row] = ()) -> bool:
        """Whether the finalists' full timing showed that others are needed, which are then chosen."""
        if not (self._second_thoughts and (costs := self._scout.full_costs(self._rows, timed))):
            return False
        self._forecast.correct(costs)
        self._made |= {size: 1 for size, _ in costs}
        ranked, finalists = self._explore(), {size for size, _ in costs if not self._lacks_rows(size)}
        fitting = [size for size in ranked if self._fitting(size)]
        if held := [size for size in fitting if size in finalists]:
            overturned = self._race.lead(fitting[0], held[0]) > max(self._tolerance, WORTH_A_ROUND)
        else:
            overturned = not finalists.issuperset(self._choose(ranked))
        if overturned:
            say(f"{self._scout.spec}: the full timing differs from the forecast, so the search goes on.")
            self._second_thoughts -= 1
            self._room = MARGIN
            self._settle()
        return overturned

    def _draft(self) -> None:
        if self._elsewhere or not any(option.calibrated for option in self._asked):
            return
        for size in self._choose(self._explore())[:1]:
            if self._forecast.rows(size, options=[PLAIN]).latency_ms.item() > SLOW_MS:
                say(f"{self._scout.spec}: timing drafts at {size_label(size)} px, to learn what is worth quantising.")
                rows = [(size, option) for option in dict.fromkeys([PLAIN, *self._asked])]
                self._forecast.learn_from_drafts(self._scout.costs(rows, drafts=True))

    def _settle(self) -> None:
        chosen = self._choose(self._explore())
        for _ in range(ROUNDS):
            if not (new := [size for size in chosen if self._lacks_rows(size)]):
                break
            self._make(new)
            chosen = self._choose(self._explore())
        sizes = [size for size in chosen if size in self._made] or list(self._made)[-1:]
        self._rows = self._worth_timing(sizes)
        log = self._log(sizes)
        variants = {variant.id: variant for variant in map(self._scout.variants.__getitem__, self._rows)}
        self.finalists = [replace(variant, search=log) for variant in variants.values()]

    def _fitting(self, size: Size, slack: float = 1, options: Sequence[Option] = ()) -> list[Option]:
        """Fastest first."""
        rows = self._forecast.rows(size, slack, options)
        return rows.option[fits(rows, self._limits)].tolist() if size not in self._race.broken else []

    def _may_fit(self, size: Size) -> bool:
        return bool(self._fitting(size, 1 / self._made.get(size, FORECAST_MARGIN)))

    def _fastest(self, size: Size) -> list[Option]:
        """The fastest option and those near it, of those that fit if any does."""
        rows = self._forecast.rows(size, options=self._fitting(size))
        return rows.option[rows.latency_ms <= NEAR_BEST * rows.latency_ms.min()].tolist()

    def _lacks_rows(self, size: Size) -> bool:
        """Also true if those that were made have turned out slower than another option would be."""
        return size not in self._made or all((size, each) not in self._scout.variants for each in self._fastest(size))

    def _needs_a_fallback(self, size: Size) -> bool:
        """Known only once real files have been timed. It is then made in the same round, on another core."""
        return bool(self._made) and not self._fitting(size, self._room)

    def _explore(self) -> list[Size]:
        """The sizes that may fit and have been scored, the best first."""
        ladders = [[size for size in ladder if self._may_fit(size)] for ladder in self._ladders]
        if not self._made:
            modest = [[size for size in ladder if self._is_modest(size)] for ladder in ladders]
            ladders = modest if any(modest) else ladders
        largest = [size for ladder in ladders for size in ladder[-1:]]
        first = coarse([size for size in self._usual_squares if size in ladders[0]]) or largest
        ranked = self._race.climb(ladders, [size for size in first if not self._race.covers(size, ladders)])
        if ranked and self._made and not self._fitting(ranked[0]):  # It must not hide the best of those that do fit.
            self._race.climb([[size for size in ladder if self._fitting(size)] for ladder in ladders], [])
            ranked = self._race.climb(ladders, [])
        if ranked and self._needs_a_fallback(ranked[0]):
            own = next(ladder for ladder in ladders if ranked[0] in ladder)
            ranked = self._race.climb(ladders, [size for size in own if self._fitting(size, self._room)][-1:])
        return [size for size in ranked if not self._gains_too_little(size)]

    def _gains_too_little(self, size: Size) -> bool:
        """Whether it would take minutes to make, and a smaller size that is made and fits is nearly as good."""
        if size in self._made or not self._forecast.drafted or self._scout.plan.settings.min_ap:  # any gain may count
            return False
        if not all(option.calibrated for option in self._fitting(size, 1 / FORECAST_MARGIN)):
            return False
        smaller = [other for other in self._made if other in self._race.photos and pixels(other) < pixels(size)]
        return any(self._fitting(other) and self._race.lead(size, other) <= WORTH_QUANTISING for other in smaller)

    def _is_modest(self, size: Size) -> bool:
        """Large sizes are dear to score and to quantise, so they wait until a real file has shown its gain."""
        drafted = [PLAIN, *self._forecast.drafted]  # They get no margin, being the best case already.
        return bool(self._fitting(size, 1 / MODEST_GAIN, [PLAIN]) or self._fitting(size, 1, drafted))

    def _choose(self, ranked: list[Size]) -> list[Size]:
        """The sizes that should be finalists, if the forecast holds. The most accurate comes first."""
        if not ranked:  # The smallest is the nearest.
            return [size for size in self._ladders[0] if size not in self._race.broken][:1]
        best, ap, photos = ranked[0], self._race.ap, self._race.photos
        front: list[Size] = []  # each more accurate than all smaller ones
        for size in sorted(ranked, key=pixels):
            if size == best or (best not in front and (not front or ap(size) > ap(front[-1]))):
                front.append(size)
        as_good = [size for size in front if photos[size] == photos[best] and ap(size) >= ap(best) - self._tolerance]
        chosen = [best, as_good[0]]
        if not any(limit.on_speed for limit in limits_of(self._limits)):
            useful, min_ap = [size for size in front if ap(size) >= USEFUL * ap(best)], self._scout.plan.settings.min_ap
            chosen += [useful[place] for place in np.linspace(0, len(useful) - 1, FRONT_SIZES).round().astype(int)]
            chosen += [size for size in front if min_ap and ap(size) >= min_ap][:2]
        elif self._needs_a_fallback(best):
            chosen += [size for size in front if self._fitting(size)][-1:]
            chosen += [size for size in front if self._fitting(size, self._room)][-1:]
        return list(dict.fromkeys(chosen))

    def _make(self, sizes: list[Size]) -> None:
        """The very first size is made by itself, since what it shows may rule the others out."""
        for group in [sizes] if self._made or self._elsewhere else filter(None, [sizes[:1], sizes[1:]]):
            rows = [(size, option) for size in group for option in self._worth_making(size)]
            say(f"{self._scout.spec}: making {counted(len(rows), 'row')} at {listing(map(size_label, group))} px.")
            rows = list(dict.fromkeys([*rows, *((size, PLAIN) for size in group)]))
            self._scout.make(rows, finalists=True)
            nothing_to_learn = not limits_of(self._limits) and (bool(self._made) or len(self._asked) == 1)
            self._made |= dict.fromkeys(group, MARGIN)
            if self._elsewhere or nothing_to_learn:
                continue
            self._forecast.learn(costs := self._scout.costs(rows))
            timed = {option for _, option in costs}
            self._failed |= {option: size for size, option in rows if option not in timed}
            self._forecast.options = [option for option in self._asked if option not in self._failed] or [PLAIN]
            if not self._may_fit(group[0]):  # The others were chosen by a forecast that no longer holds.
                return

    def _worth_making(self, size: Size) -> list[Option]:
        """The fastest options, and fp32. The first size gets all others too, unless a draft has ruled them out."""
        if self._elsewhere:
            return self._asked
        fastest, with_room = self._fastest(size), self._fitting(size, self._room)
        if good_enough := [option for option in fastest if option in with_room and not option.calibrated]:
            fastest = good_enough
        in_float = [option for option in self._fitting(size) if option.precision == PLAIN.precision]
        worth = fastest[: 1 if self._forecast.drafted else 2] + in_float[:1]  # A slow model's runner-up must wait.
        if self._made:
            return list(dict.fromkeys(worth))
        if all(option.calibrated for option in self._asked):  # or a runtime would be left with no row
            return self._asked
        ruled_out = {option for option in self._forecast.drafted if option.calibrated and option not in worth}
        return [option for option in self._asked if option not in ruled_out]

    def _worth_timing(self, sizes: list[Size]) -> list[Candidate]:
        """Of each size: what may fit, the fastest and the plain row. Then what failed, and one for each runtime."""
        made = [(size, option) for size, option in self._scout.variants if size in self._made and option in self._asked]
        rows: list[Candidate] = []
        for size in sizes:
            own = [option for option in self._forecast.rows(size).option if (size, option) in made]
            worth = {*self._fitting(size, 1 / MARGIN), *own[:1], PLAIN}
            rows += [(size, option) for option in self._asked if option in worth and (size, option) in made]
        rows += [(size, option) for option, size in self._failed.items() if (size, option) in made]  # to say why
        first = next(iter(self._made))  # which has the most options
        for option in self._forecast.rows(first).option:
            if (first, option) in made and all(option.runtime != other.runtime for _, other in rows):
                rows.append((first, option))
        return rows

    def _log(self, finalists: list[Size]) -> SizeSearch:
        column = latency_columns(self._limits.end_to_end)[0]
        tried = [
            TriedSize(
                size=size,
                ap=self._race.ap(size),
                images=self._race.photos[size],
                ms=self._forecast.rows(size)[column].min(),
                finalist=size in finalists,
            )
            for size in sorted(self._race.photos, key=pixels)
        ]
        stopped = " ".join(filter(None, [self._why(finalists[0]), self._passed_over(finalists[0])]))
        return SizeSearch(model=str(self._scout.spec), tried=tried, stopped=stopped, flattery=self._race.flattery())

    def _passed_over(self, best: Size) -> str:
        """What was asked for and timed briefly, but gets no row."""
        rows = self._forecast.rows(best)
        kept = rows.option.isin([option for _, option in self._rows])
        if kept.all() or not kept.any():
            return ""
        names = listing(f"{option.runtime} in {option.precision}" for option in rows.option[~kept])
        ratios = span(rows.latency_ms[~kept] / rows.latency_ms[kept].min())
        return f"There is no row for {names}, which brief timings put at {ratios} times the fastest row's latency."

    def _why(self, best: Size) -> str:
        larger = [size for ladder in self._ladders if best in ladder for size in ladder[ladder.index(best) + 1 :]]
        if not self._may_fit(best):
            if all(size in self._race.broken for size in self._ladders[0] if pixels(size) < pixels(best)):
                return "Not even the smallest size fits the limits."
            return f"{ROUNDS} rounds found no size that fits."
        skipped = [size for size in self._race.photos if self._may_fit(size) and self._gains_too_little(size)]
        if better := [size for size in skipped if self._race.lead(size, best) > 0]:
            return (
                f"{listing(map(size_label, better))} px may fit too, but scored within {WORTH_QUANTISING:g} AP of "
                f"{size_label(best)} px: too little to quantise a slow model again. Name a size to get its row."
            )
        if not self._fitting(best, self._room):
            return f"{size_label(best)} px is the best that may fit, and lies near the limits."
        if not larger or larger[0] in self._race.broken:
            return f"{size_label(best)} px scored best, and is the largest that the search could try."
        if not self._may_fit(larger[0]):
            return f"{size_label(best)} px is the best that fits: {size_label(larger[0])} px would miss the limits."
        return f"{size_label(best)} px scored best, and the sizes on both sides of it scored less."
