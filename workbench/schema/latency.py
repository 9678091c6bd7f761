"""Latency intervals, from resampling processes and then their rounds. Single calls are never independent."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from workbench.schema.record import ProcessRun, Timing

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
    # A few processes understate their own spread, and know it only roughly: Bessel's and Student's corrections.
    widening = np.sqrt(processes / max(processes - 1, 1)) * stdtrit(processes, 0.975) / 1.96
    return (logs - np.log(np.percentile(values, percent))) * widening


def _estimate(value: float, deviations: np.ndarray, shift: float = 0) -> Estimate:
    """The interval also covers the value with its log moved by `shift`."""
    margin = max(float(np.percentile(np.abs(deviations), 95)), NOISE_FLOOR)
    low, high = min(shift, 0) - margin, max(shift, 0) + margin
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


def took_turns(timing: Timing, baseline: Timing) -> bool:
    batches = [[process.batch for process in each.processes] for each in (timing, baseline)]
    return timing.session == baseline.session and batches[0] == batches[1]


def machine_slowdown(timing: Timing, baseline: Timing) -> float:
    """How many times as long the same fixed arithmetic took."""
    own, base = (np.median([process.yardstick_ms for process in each.processes]) for each in (timing, baseline))
    return float(own / base)


def unpaired_ratio(timing: Timing, baseline: Timing, end_to_end: bool, slowdown: float = 1) -> Estimate:
    """The ratio of medians. Its interval also covers what it would be without the machine's own `slowdown`."""
    own, base = (samples(t.processes, end_to_end) for t in (timing, baseline))
    deviations = _resampled(own, 50, seed=1) - _resampled(base, 50, seed=2)
    return _estimate(float(np.median(own) / np.median(base)), deviations, -np.log(slowdown))


def doubts(processes: Sequence[ProcessRun]) -> list[str]:
    warnings = []
    early, late = (np.median(half) for half in np.array_split(np.median(samples(processes), axis=2).ravel(), 2))
    if abs(np.log(late / early)) > np.log1p(DRIFT):
        warnings.append(f"Latency drifted by over {DRIFT:.0%} between the first and the second half of the timing.")
    if median(processes).relative_error > WIDE:
        warnings.append(f"Latency is not known to within {WIDE:.0%}. Raise time_budget, or quieten the machine.")
    return warnings
