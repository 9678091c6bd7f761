"""When timing stops, against a host whose noise is known."""

import itertools

import numpy as np
import pytest

from tests import invented
from tests.tiny import photo_file
from workbench.device.schema import latency
from workbench.device.timing.rounds import Generation
from workbench.device.timing.side_by_side import GENERATIONS_TO_TRUST, MIN_GENERATIONS, Until, take_turns


@pytest.fixture
def timings_on(photo_path):
    def timings(host, files, budget):
        rows = [invented.record(str(number), 1).having(file=file) for number, file in enumerate(files)]
        photo = photo_file(photo_path)
        return [row.timing for row in take_turns(host.call, rows, photo, Until(budget, 100), lambda *_: None)]

    return timings


class NoisyHost:
    def __init__(self, noise):
        self.noise, self.random = noise, np.random.default_rng(0)

    def call(self, host, function, artifacts, configurations, *rest):
        run = invented.timing(100 * np.exp(self.random.normal(0, self.noise)), noise=0.001).processes[0]
        return Generation(runs={0: run}, seconds_used={0: 1}, seconds=1)


@pytest.mark.parametrize(
    ("noise", "budget", "processes"), [(0, 10, GENERATIONS_TO_TRUST), (0.3, 10, 10), (0.3, 0.1, MIN_GENERATIONS)]
)
def test_timing_goes_on_until_it_is_tight_or_the_budget_ends(timings_on, noise, budget, processes):
    [timing] = timings_on(NoisyHost(noise), [None], budget)
    assert len(timing.processes) == processes


class ThreeRows:
    """A slow, steady row, and two noisy ones that are nearly alike."""

    def __init__(self):
        self.seeds = itertools.count()

    def call(self, host, function, artifacts, configurations, *rest):
        runs = [invented.timing(ms, noise=noise, seed=next(self.seeds)).processes[0] for ms, noise in artifacts]
        return Generation(runs=dict(enumerate(runs)), seconds_used=dict.fromkeys(range(3), 1), seconds=len(runs))


def test_a_settled_row_leaves_its_time_to_the_close_pair_and_stays_paired(timings_on):
    slow, one, other = timings_on(ThreeRows(), [(200, 0.001), (100, 0.06), (101, 0.06)], budget=10)
    assert GENERATIONS_TO_TRUST <= len(slow.processes) < 10 < len(one.processes) == len(other.processes)
    assert latency.took_turns(slow, one)
    assert (ratio := latency.paired_ratio(slow, one)).low < 2 < ratio.high


@pytest.mark.parametrize(("process_spread", "round_spread"), [(0, 0.1), (0.01, 0.01), (0.02, 0.1), (0.05, 0.03)])
def test_a_ratios_interval_covers_the_truth_wherever_the_noise_comes_from(process_spread, round_spread):
    random, covered = np.random.default_rng(0), []
    for _ in range(200):
        pair = [invented.timing(100), invented.timing(100)]
        for process in (process for timing in pair for process in timing.processes):
            process.rounds = np.exp(random.normal(random.normal(0, process_spread), round_spread, (15, 1))).tolist()
        covered.append((ratio := latency.paired_ratio(*pair)).low < 1 < ratio.high)
    assert np.mean(covered) >= 0.92
