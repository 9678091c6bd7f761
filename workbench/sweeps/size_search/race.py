"""Which sizes are the most accurate. Each is scored in fp32 on few photos, and gets more unless it is clearly worse."""

import numpy as np

from workbench.analysis.rule import DEFAULT_TOLERANCE
from workbench.analysis.wording import counted
from workbench.device.schema.accuracy import Resamples
from workbench.device.system.errors import InputError
from workbench.device.system.progress import say
from workbench.models.spec import size_label
from workbench.scoring import bootstrap
from workbench.sweeps.size_search.ladders import Size, distance, pixels
from workbench.sweeps.size_search.scout import PLAIN, Scout

FIRST_PHOTOS, MOST_PHOTOS = 40, 1000  # for scouting. Finalists get all
NEAR = 0.46  # half the distance between two coarse sizes


class Race:
    def __init__(self, scout: Scout, tolerance: float) -> None:
        self._scout, self._tolerance = scout, tolerance
        most = min(len(scout.dataset.photos), MOST_PHOTOS)
        early = (FIRST_PHOTOS, 3 * FIRST_PHOTOS, 9 * FIRST_PHOTOS)
        self._stages = [*(count for count in early if count <= most / 2), most]
        self.photos: dict[Size, int] = {}  # on how many each size has been scored
        self.broken: set[Size] = set()

    def ap(self, size: Size, photos: int | None = None) -> float:
        return self._resamples(size, photos).ap or 0

    def lead(self, size: Size, other: Size) -> float:
        """In AP, on the photos that both have had."""
        photos = min(self.photos[size], self.photos[other])
        return self.ap(size, photos) - self.ap(other, photos)

    def climb(self, ladders: list[list[Size]], first: list[Size]) -> list[Size]:
        """Score `first`, then the neighbours of the best until none is new. Returns the scored rungs, best first."""
        wanted = first
        while True:
            self._enter(wanted)
            if not (ranked := self._ranked([size for ladder in ladders for size in ladder if size in self.photos])):
                return []
            neighbours = [size for ladder in ladders for size in self._neighbours(ladder, ranked)]
            if not (wanted := self._untried(neighbours)):
                return ranked

    def covers(self, size: Size, ladders: list[list[Size]]) -> bool:
        """Whether a rung near this size has been scored, from which a climb would reach it if it were better."""
        scored = (other for ladder in ladders for other in ladder if other in self.photos)
        return any(distance(size, other) < NEAR for other in scored)

    def flattery(self) -> float:
        """On a resample, the size that comes out best is above its own AP by this much more than the others are."""
        scores = [self._resamples(size) for size, photos in self.photos.items() if photos == self._stages[-1]]
        if len(scores) < 2 or not scores[0].values:
            return 0
        values = np.array([score.values for score in scores])
        luck = values - values.mean(axis=1, keepdims=True)
        return round(float(np.mean(luck[values.argmax(axis=0), range(luck.shape[1])] - luck.mean(axis=0))), 2)

    def _untried(self, sizes: list[Size]) -> list[Size]:
        return [size for size in dict.fromkeys(sizes) if size not in self.photos and size not in self.broken]

    def _enter(self, sizes: list[Size]) -> None:
        sizes = self._untried(sizes)
        self._scout.make([(size, PLAIN) for size in sizes])
        for size in sizes:
            self._score(size, self._stages[0])

    def _score(self, size: Size, photos: int) -> None:
        name = f"{self._scout.spec}: {size_label(size)} px"
        if (score := self._scout.score(size, photos)) is None:
            self.broken.add(size)
            self.photos.pop(size, None)
            say(f"{name} does not run.")
        elif score.ap is None and photos == self._stages[-1]:
            raise InputError("@auto goes by AP, and these photos have no boxes.")
        else:
            self.photos[size] = photos
            say(f"{name} scores {score.ap or 0:.1f} AP on {counted(photos, 'photo')}.")

    def _resamples(self, size: Size, photos: int | None = None) -> Resamples:
        score = self._scout.score(size, photos or self.photos[size])
        assert score is not None
        return score

    def _ranked(self, sizes: list[Size]) -> list[Size]:
        alive = sizes
        for photos in self._stages:
            for size in (size for size in alive if self.photos[size] < photos):
                self._score(size, photos)
            if alive := [size for size in alive if size in self.photos]:
                best = max(alive, key=lambda size: self.ap(size, photos))
                alive = [size for size in alive if not self._clearly_worse(size, best, photos)]
        scored = [size for size in sizes if size in self.photos]
        return sorted(scored, key=lambda size: (size not in alive, -self.ap(size), pixels(size)))

    def _clearly_worse(self, size: Size, best: Size, photos: int | None = None) -> bool:
        photos = photos or min(self.photos[size], self.photos[best])
        allowed = self._tolerance if pixels(size) < pixels(best) else 0
        *_, at_most = bootstrap.difference(self._resamples(size, photos), self._resamples(best, photos))
        return at_most < -allowed

    def _neighbours(self, ladder: list[Size], ranked: list[Size]) -> list[Size]:
        """The rung nearest the best size, and those beside the ladder's own best and any that is about as good."""
        best, own = ranked[0], [size for size in ranked if size in ladder]
        nearest = sorted(ladder, key=lambda size: distance(size, best))[:1]
        least = self.ap(best) - max(self._tolerance, DEFAULT_TOLERANCE)
        good = [size for size in own[:3] if size == own[0] or self.ap(size) >= least > 0]
        good = [size for size in good if not self._clearly_worse(size, best)]
        return nearest + [
            ladder[place]
            for size in good
            for place in (ladder.index(size) - 1, ladder.index(size) + 1)
            if 0 <= place < len(ladder)
        ]
