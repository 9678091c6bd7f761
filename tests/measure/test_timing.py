"""When timing stops, against a host whose noise is known."""

import numpy as np
import pytest

from tests import invented
from workbench.measure.rounds import Configuration, Generation
from workbench.measure.timing import GENERATIONS_TO_TRUST, MIN_GENERATIONS, time_side_by_side


class NoisyHost:
    def __init__(self, noise):
        self.noise, self.random = noise, np.random.default_rng(0)

    def call(self, host, function, artifacts, configurations, *rest):
        run = invented.timing(100 * np.exp(self.random.normal(0, self.noise)), noise=0.001).processes[0]
        return Generation(runs={0: run}, seconds_used={0: 1}, seconds=1)


@pytest.mark.parametrize(
    ("noise", "budget", "processes"), [(0, 10, GENERATIONS_TO_TRUST), (0.3, 10, 10), (0.3, 0.1, MIN_GENERATIONS)]
)
def test_timing_goes_on_until_it_is_tight_or_the_budget_ends(noise, budget, processes):
    limits = {"key": "", "time_budget": budget, "time_limit": 100}
    [timing] = time_side_by_side(NoisyHost(noise), None, [None], [Configuration("onnxruntime", 1)], None, **limits)
    assert len(timing.processes) == processes
