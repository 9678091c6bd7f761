import math

import pytest

from workbench.device.system.worker import Worker
from workbench.lowering import layer_timing
from workbench.lowering.layer_timing import Cores, Layer, fastest


@pytest.mark.parametrize(
    ("seconds", "form"),
    [
        ({"direct": 1, "matmul": 0.97, "winograd": 0.96}, "direct"),
        ({"direct": 1, "matmul": 0.7, "winograd": 0.69}, "matmul"),
        ({"integers": 1, "weights only": 0.9, "direct": 0.9}, "integers"),
        ({"integers": 1.4, "weights only": 1.02, "direct": 1}, "weights only"),
        ({"integers": 1.4, "weights only": 2, "direct": 1}, "direct"),
    ],
)
def test_a_larger_form_has_to_win_by_more_than_noise(seconds, form):
    assert fastest(seconds) == form


def test_every_form_is_timed_on_the_real_kernels():
    wide, linear = Layer((1, 32, 16, 16), (32, 32, 3, 3), padding=(1, 1)), Layer((1, 50, 64), (32, 64))
    trials = [(wide, form) for form in ("direct", "winograd", "matmul", "integers")]
    trials += [(linear, form) for form in ("direct", "integers", "weights only")]
    trials += [(Layer((1, 3, 32, 48), (16, 3, 3, 3), (2, 2), (1, 1)), form) for form in ("direct", "integers")]
    with Worker() as worker:
        seconds = worker.call(layer_timing.time_forms, trials, Cores(1))
    assert list(seconds) == trials
    assert len(set(seconds.values())) > len(trials) / 2  # Each has its own time, but two may fall on one tick.
    assert all(0 < each < math.inf for each in seconds.values())
