"""Latency intervals, from resampling processes and then their rounds. Single calls are never independent."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.records import ProcessRun, Timing

RESAMPLES = 1000
DRIFT = 0.10
WIDE = 0.10
# Two processes of one file differ by about this much, in where their memory happens to lie.
NOISE_FLOOR = 0.005


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def relative_error(self) -> float:
        return (self.high - self.low) / 2 / self.value


def samples(processes: Sequence[ProcessRun], end_to_end: bool = False) -> np.ndarray:
    """Milliseconds, shaped (processes, rounds, calls)."""
    return np.array([np.add(p.rounds, (p.preprocess_ms + p.postprocess_ms) * end_to_end) for p in processes])


def _resampled(values: np.ndarray, percent: float, seed: int = 0) -> np.ndarray:
    """The log of a percentile of (processes, rounds, calls), in each resample."""
    processes, rounds, _ = values.shape
    random = np.random.default_rng(seed)
    chosen = random.integers(processes, size=(RESAMPLES, processes, 1))
    drawn = values[chosen, random.integers(rounds, size=(RESAMPLES, processes, rounds))]
    logs = np.log(np.percentile(drawn.reshape(RESAMPLES, -1), percent, axis=1))
    # Resampling n processes understates their spread by this factor, which matters when n is small.
    centre = np.log(np.percentile(values, percent))
    return (logs - centre) * np.sqrt(processes / max(processes - 1, 1))


def _estimate(value: float, deviations: np.ndarray, margin: float = 0) -> Estimate:
    low, high = np.percentile(deviations, [2.5, 97.5])
    low, high = min(low, -NOISE_FLOOR) - margin, max(high, NOISE_FLOOR) + margin
    return Estimate(float(value), float(value * np.exp(low)), float(value * np.exp(high)))


def percentile(processes: Sequence[ProcessRun], percent: float, end_to_end: bool = False) -> Estimate:
    values = samples(processes, end_to_end)
    return _estimate(float(np.percentile(values, percent)), _resampled(values, percent))


def median(processes: Sequence[ProcessRun], end_to_end: bool = False) -> Estimate:
    return percentile(processes, 50, end_to_end)


def paired_ratio(timing: Timing, baseline: Timing, end_to_end: bool = False) -> Estimate:
    """The median ratio within a round, which cancels what the machine did to both."""
    own, base = (np.median(samples(t.processes, end_to_end), axis=2, keepdims=True) for t in (timing, baseline))
    return _estimate(float(np.median(own / base)), _resampled(own / base, 50))


def unpaired_ratio(timing: Timing, baseline: Timing, end_to_end: bool, same_machine: bool) -> Estimate:
    """The ratio of medians. On one machine it is widened by as much as the machine's own speed moved in between."""
    own, base = (samples(t.processes, end_to_end) for t in (timing, baseline))
    yardsticks = [np.median([process.yardstick_ms for process in t.processes]) for t in (timing, baseline)]
    margin = abs(np.log(yardsticks[0] / yardsticks[1])) if same_machine else 0
    deviations = _resampled(own, 50, seed=1) - _resampled(base, 50, seed=2)
    return _estimate(float(np.median(own) / np.median(base)), deviations, margin)


def doubts(processes: Sequence[ProcessRun]) -> list[str]:
    warnings = []
    early, late = (np.median(half) for half in np.array_split(np.median(samples(processes), axis=2).ravel(), 2))
    if abs(np.log(late / early)) > np.log1p(DRIFT):
        warnings.append(f"Latency drifted by over {DRIFT:.0%} between the first and the second half of the timing.")
    if median(processes).relative_error > WIDE:
        warnings.append(f"Latency is not known to within {WIDE:.0%}. Raise time_budget, or quieten the machine.")
    return warnings
