"""The search for the layers that must stay in float, for any runtime.

Trying each layer alone would take too long. So runs of neighbouring layers are tried alone in int8 on a few photos,
and those whose fate is in doubt are halved. The runs that do most harm for the time that they save return to float,
as many as a check on all the photos calls for.
"""

import itertools
from collections.abc import Callable, Collection, Generator, Mapping
from typing import NamedTuple

import numpy as np

FIRST_RUNS = 8
TRIALS = 30
CHECKS = 4  # Once one has passed.

Run = tuple[str, ...]
Loss = Callable[[Collection[str]], float]  # the AP that is lost with these layers in float


class Choice(NamedTuple):
    float_layers: list[str]
    loss: float


def search(layers: Mapping[str, float], budget: float, loss: Loss, rough_loss: Loss) -> Generator[str, None, Choice]:
    """Yields its progress. `layers` has what each saves, in the order in which they run.

    Some layer is always quantised, so the choice may be over the budget.
    """
    yield "trying all layers in int8"
    losses = {0: loss(())}  # by the number of runs in float
    if losses[0] <= budget or len(layers) == 1:
        return Choice([], losses[0])

    harms: dict[Run, float] = {}
    waiting = _split(tuple(layers), FIRST_RUNS)
    for trial in range(1, TRIALS + 1):
        yield f"ranking layers, trial {trial} of at most {TRIALS}"
        run = waiting.pop()
        harms[run] = rough_loss(layers.keys() - set(run))
        if not waiting:
            doubtful = _most_doubtful(harms, layers, budget / losses[0])
            if doubtful is None or trial + 2 > TRIALS:
                break
            del harms[doubtful]
            waiting = _split(doubtful, 2)

    ranked, left = _ranked(harms, layers)
    failed, passed, count = 0, len(ranked), 0
    while passed - failed > 1 and (passed == len(ranked) or len(losses) <= CHECKS):
        # Harms add up roughly, so the last check, scaled by the harm that is left, foretells the next.
        foretold = np.count_nonzero(losses[count] * left > budget * left[count])
        count = int(np.clip(foretold, failed + 1, passed - 1))
        yield f"checking with {sum(map(len, ranked[:count]))} of {len(layers)} layers in float"
        losses[count] = loss(set(itertools.chain(*ranked[:count])))
        failed, passed = (failed, count) if losses[count] <= budget else (count, passed)
    count = passed if passed in losses else min(losses, key=losses.__getitem__)
    chosen = set(itertools.chain(*ranked[:count]))
    return Choice([name for name in layers if name in chosen], losses[count])


def _split(run: Run, parts: int) -> list[Run]:
    ends = [len(run) * part // parts for part in range(parts + 1)]
    return [run[start:end] for start, end in itertools.pairwise(ends) if end > start]


def _saving(run: Run, layers: Mapping[str, float]) -> float:
    return sum(layers[name] for name in run)


def _ranked(harms: Mapping[Run, float], layers: Mapping[str, float]) -> tuple[list[Run], np.ndarray]:
    """The runs, worst bargain first, and the harm that is left in int8 when all before each are in float."""
    ranked = sorted(harms, key=lambda run: (-harms[run] / _saving(run, layers), _saving(run, layers)))
    return ranked, np.cumsum([harms[run] for run in reversed(ranked)])[::-1]


def _most_doubtful(harms: Mapping[Run, float], layers: Mapping[str, float], allowed_share: float) -> Run | None:
    """The run with most to gain from treating its halves apart."""
    ranked, left = _ranked(harms, layers)
    last = ranked[max(1, int(np.count_nonzero(left > allowed_share * left[0]))) - 1]
    rate = harms[last] / _saving(last, layers)  # at which the budget trades harm for time
    runs = [run for run in ranked if len(run) > 1]
    return max(runs, key=lambda run: min(harms[run], rate * _saving(run, layers)), default=None)
