"""The search itself: which sizes to score, on how many photos, and which to make in earnest.

It scores sizes in fp32 on few photos, and gives more photos to those that are not clearly worse. The best that is
forecast to fit is then made on each runtime and precision, and timed. If that changes the forecast, it goes on.
"""

import itertools
from dataclasses import replace

import numpy as np

from workbench.analysis.budget import fits, latency_columns, limits_of
from workbench.analysis.rule import DEFAULT_TOLERANCE
from workbench.analysis.wording import counted, listing
from workbench.models.spec import size_label
from workbench.schema.accuracy import Resamples
from workbench.schema.options import Limits
from workbench.schema.search import SizeSearch, TriedSize
from workbench.scoring import bootstrap
from workbench.sweeps.planned_variant import Variant
from workbench.sweeps.size_search.forecast import Forecast
from workbench.sweeps.size_search.ladders import STEP, USUAL_SIDE, Size, coarse, ladders, pixels
from workbench.sweeps.size_search.scout import PLAIN, Option, Scout
from workbench.system.errors import InputError, SizeError
from workbench.system.progress import say

FIRST_PHOTOS, MOST_PHOTOS = 40, 1000  # for scouting. Finalists get all
ROUNDS = 4  # of making and timing rows
NEAR_BEST = 1.15  # After the first round, only options within this of the fastest are made.
# Short timings can be far off, so the full timing decides among finalists on both sides of a limit.
MARGIN = 1.15  # A size is ruled out only if it misses by more than this,
FORECAST_MARGIN = 1.3  # or by this before it has been timed.
SAFE = 1.4  # One finalist fits even if it takes this much longer.
USEFUL = 0.5  # of the best AP: where the front begins
FRONT_SIZES = 5


def finalists_of(scout: Scout, own_side: int) -> list[Variant]:
    step = STEP
    while True:
        try:
            return _Search(scout, own_side, step).finalists()
        except SizeError as error:
            if error.step == step:
                raise
            step = error.step


class _Search:
    def __init__(self, scout: Scout, own_side: int, step: int) -> None:
        settings = scout.plan.settings
        self.scout, self.own_side, self.ladders = scout, own_side, ladders(own_side, step, scout.dataset)
        self.asked = list(itertools.starmap(Option, itertools.product(settings.runtimes, settings.precisions)))
        self.forecast = Forecast(self.asked)
        # With other machines to time on, this one's costs decide nothing.
        self.elsewhere = bool(settings.device) or len(scout.plan.hosts) > 1
        self.limits = Limits.model_validate({} if self.elsewhere else settings.limits | {"min_ap": None})
        self.min_ap, usual = settings.min_ap, max(DEFAULT_TOLERANCE, settings.max_ap_loss)
        self.tolerance = usual if settings.ap_tolerance is None else settings.ap_tolerance
        self.photos: dict[Size, int] = {}  # on how many each size has been scored
        self.broken: set[Size] = set()
        self.made: list[Size] = []

    def finalists(self) -> list[Variant]:
        start = [size for size in self.ladders[0] if size[0] <= max(self.own_side, USUAL_SIDE)]
        # Two sizes give the line from which all others are forecast.
        first = [*coarse([size for size in start if size[0] <= self.own_side]), *reversed(coarse(start))]
        self.scout.make(rows := [(size, PLAIN) for size in list(dict.fromkeys(first))[:2]])
        if not (costs := self.scout.costs(rows)):  # as ordinary rows, they fail and say why
            self.scout.make(rows := [(rows[0][0], option) for option in self.asked])
            return [self.scout.variants[row] for row in rows if row in self.scout.variants]
        self.forecast.learn(costs)
        chosen: list[Size] = []
        for _ in range(ROUNDS):
            chosen = self._choose(self._explore(start))
            if not (new := [size for size in chosen if size not in self.made]):
                break
            self._make(new)
        return self._with_log([size for size in chosen if size in self.made] or self.made[-1:])

    def _fitting(self, size: Size, slack: float = 1) -> list[Option]:
        """Fastest first."""
        rows = self.forecast.rows(size, slack)
        return rows.option[fits(rows, self.limits)].tolist() if size not in self.broken else []

    def _may_fit(self, size: Size) -> bool:
        return bool(self._fitting(size, 1 / (MARGIN if size in self.made else FORECAST_MARGIN)))

    def _explore(self, start: list[Size]) -> list[Size]:
        """The sizes that fit and have been scored, the best first. Those that are clearly worse had fewer photos."""
        ladders = [[size for size in ladder if self._may_fit(size)] for ladder in self.ladders]
        wanted = coarse([size for size in start if size in ladders[0]]) or [
            size for ladder in ladders for size in ladder[-1:]
        ]
        while True:
            self._first_look([size for size in wanted if size not in self.photos])
            if not (ranked := self._race([size for ladder in ladders for size in ladder if size in self.photos])):
                return []
            wanted = [size for ladder in ladders for size in self._neighbours(ladder, ranked)]
            if not (wanted := [size for size in wanted if size not in {*self.photos, *self.broken}]):
                return ranked

    def _first_look(self, sizes: list[Size]) -> None:
        self.scout.make([(size, PLAIN) for size in sizes])
        for size in sizes:
            self._score(size, self._stages()[0])

    def _stages(self) -> list[int]:
        """Numbers of photos, each three times the last."""
        most = min(len(self.scout.dataset.photos), MOST_PHOTOS)
        return [*(count for count in (FIRST_PHOTOS, 3 * FIRST_PHOTOS, 9 * FIRST_PHOTOS) if count <= most / 2), most]

    def _score(self, size: Size, photos: int) -> None:
        if (score := self.scout.score(size, photos)) is None:
            self.broken.add(size)
            say(f"{self.scout.spec}: it does not run at {size_label(size)}.")
        elif score.ap is None and photos == self._stages()[-1]:
            raise InputError("@auto goes by AP, and these photos have no boxes.")
        else:
            self.photos[size] = photos
            say(
                f"{self.scout.spec}: {size_label(size)} px scores {score.ap or 0:.1f} AP on {counted(photos, 'photo')}."
            )

    def _at(self, size: Size, photos: int | None = None) -> Resamples:
        score = self.scout.score(size, photos or self.photos[size])
        assert score is not None
        return score

    def _race(self, sizes: list[Size]) -> list[Size]:
        alive = sizes
        for photos in self._stages() if sizes else []:
            for size in (size for size in alive if self.photos[size] < photos):
                self._score(size, photos)
            alive = [size for size in alive if size not in self.broken]
            best = max(alive, key=lambda size: self._at(size, photos).ap or 0)
            alive = [size for size in alive if not self._clearly_worse(size, best, photos)]
        sizes = [size for size in sizes if size not in self.broken]
        return sorted(sizes, key=lambda size: (size not in alive, -(self._at(size).ap or 0), pixels(size)))

    def _clearly_worse(self, size: Size, best: Size, photos: int | None = None) -> bool:
        photos = photos or min(self.photos[size], self.photos[best])
        allowed = self.tolerance if pixels(size) < pixels(best) else 0
        return bootstrap.difference(self._at(size, photos), self._at(best, photos))[2] < -allowed

    def _neighbours(self, ladder: list[Size], ranked: list[Size]) -> list[Size]:
        """The rungs beside the ladder's best size, and beside any other that is as good within the tolerance."""
        best = ranked[0]
        if not (own := [size for size in ranked if size in ladder]):
            return sorted(ladder, key=lambda size: abs(np.log(pixels(size) / pixels(best))))[:1]
        least = (self._at(best).ap or 0) - max(self.tolerance, DEFAULT_TOLERANCE)
        good = [size for size in own[:3] if size == own[0] or (self._at(size).ap or 0) >= least > 0]
        good = [size for size in good if not self._clearly_worse(size, best)]
        return [
            ladder[place]
            for size in good
            for place in (ladder.index(size) - 1, ladder.index(size) + 1)
            if 0 <= place < len(ladder)
        ]

    def _choose(self, ranked: list[Size]) -> list[Size]:
        """The sizes that should be finalists, if the forecast holds. The most accurate comes first."""
        if not ranked:  # The smallest is the nearest.
            return [size for size in self.ladders[0] if size not in self.broken][:1]
        best, aps = ranked[0], {size: self._at(size).ap or 0 for size in ranked}
        front = [size for size in sorted(ranked, key=pixels) if pixels(size) <= pixels(best)]
        front = [
            size
            for size in front
            if size == best or all(aps[size] > aps[other] for other in front[: front.index(size)])
        ]
        sure = [size for size in front if self.photos[size] == self.photos[best]]
        chosen = [best, next(size for size in sure if aps[size] >= aps[best] - self.tolerance)]
        if any(limit.on_speed for limit in limits_of(self.limits)):
            if best in self.made and not self._fitting(best, SAFE):
                chosen += [size for size in front if self._fitting(size)][-1:]
                chosen += [size for size in front if self._fitting(size, SAFE)][-1:]
        else:
            useful = [size for size in front if aps[size] >= USEFUL * aps[best]]
            chosen += [useful[place] for place in np.linspace(0, len(useful) - 1, FRONT_SIZES).round().astype(int)]
            chosen += [size for size in front if self.min_ap and aps[size] >= self.min_ap][:2]
        return list(dict.fromkeys(chosen))

    def _make(self, sizes: list[Size]) -> None:
        """The first size gets every option, to learn which are fast. Later ones get only those, and fp32."""
        for group in [sizes] if self.made or self.elsewhere else filter(None, [sizes[:1], sizes[1:]]):
            rows = [(size, option) for size in group for option in self._worth_making(size)]
            say(f"{self.scout.spec}: making {counted(len(rows), 'row')} at {listing(map(size_label, group))} px.")
            self.scout.make(rows := list(dict.fromkeys([*rows, *((size, PLAIN) for size in group)])), finalists=True)
            nothing_to_learn = not limits_of(self.limits) and (self.made or len(self.asked) == 1)
            self.made += group
            if self.elsewhere or nothing_to_learn:
                continue
            self.forecast.learn(costs := self.scout.costs(rows))
            failed = {option for _, option in rows} - {option for _, option in costs}
            self.forecast.options = [option for option in self.forecast.options if option not in failed] or [PLAIN]
            if not self._may_fit(group[0]):  # The others were chosen by a forecast that no longer holds.
                return

    def _worth_making(self, size: Size) -> list[Option]:
        if not self.made or self.elsewhere:
            return self.asked
        rows = self.forecast.rows(size)
        fitting = rows[fits(rows, self.limits)]
        rows = fitting if len(fitting) else rows
        in_float = [option for option in fitting.option if option.precision == PLAIN.precision]
        return list(
            dict.fromkeys([*rows.option[rows.latency_ms <= NEAR_BEST * rows.latency_ms.min()].head(2), *in_float[:1]])
        )

    def _with_log(self, sizes: list[Size]) -> list[Variant]:
        """The rows of these sizes, and of any runtime that would otherwise have none."""
        runtimes = {option.runtime for option in self.asked}
        made = [
            (size, option) for size, option in self.scout.variants if size in self.made and option.runtime in runtimes
        ]
        rows = [(size, option) for chosen in sizes for size, option in made if size == chosen]
        # Only what may fit is worth timing in full, beside each size's fastest and its plain row.
        worth = {
            size: [*self._fitting(size, 1 / FORECAST_MARGIN), self.forecast.rows(size).option.iloc[0]] for size in sizes
        }
        rows = [(size, option) for size, option in rows if option == PLAIN or option in worth[size]]
        for option in self.forecast.rows(self.made[0]).option.tolist() + self.asked:
            if (self.made[0], option) in made and all(option.runtime != other.runtime for _, other in rows):
                rows.append((self.made[0], option))
        column = latency_columns(self.limits.end_to_end)[0]
        tried = [
            TriedSize(
                size=size,
                ap=self._at(size).ap or 0,
                images=photos,
                ms=self.forecast.rows(size)[column].min(),
                finalist=size in sizes,
            )
            for size, photos in sorted(self.photos.items(), key=lambda item: pixels(item[0]))
            if size not in self.broken
        ]
        log = SizeSearch(
            model=str(self.scout.spec), tried=tried, stopped=self._why(sizes[0]), flattery=self._flattery()
        )
        variants = {variant.id: variant for variant in map(self.scout.variants.__getitem__, rows)}
        return [replace(variant, search=log) for variant in variants.values()]

    def _why(self, best: Size) -> str:
        larger = [size for ladder in self.ladders if best in ladder for size in ladder[ladder.index(best) + 1 :]]
        if not self._may_fit(best):
            smallest = all(size in self.broken for size in self.ladders[0] if pixels(size) < pixels(best))
            return (
                "Not even the smallest size fits the limits."
                if smallest
                else f"{ROUNDS} rounds found no size that fits."
            )
        if not self._fitting(best, MARGIN):
            return f"{size_label(best)} px is the best that may fit, and lies near the limits."
        if not larger or larger[0] in self.broken:
            return f"{size_label(best)} px scored best, and is the largest that the search could try."
        if not self._may_fit(larger[0]):
            return f"{size_label(best)} px is the best that fits: {size_label(larger[0])} px would miss the limits."
        return f"{size_label(best)} px scored best, and the sizes on both sides of it scored less."

    def _flattery(self) -> float:
        """On a resample, the size that comes out best is above its own AP by this much more than the others are."""
        scores = [
            self._at(size)
            for size, photos in self.photos.items()
            if photos == self._stages()[-1] and size not in self.broken
        ]
        if len(scores) < 2 or not scores[0].values:
            return 0
        values = np.array([score.values for score in scores])
        luck = values - values.mean(axis=1, keepdims=True)
        return round(float(np.mean(luck[values.argmax(axis=0), range(luck.shape[1])] - luck.mean(axis=0))), 2)
