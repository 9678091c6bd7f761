import json
import math
import subprocess
import sys

import pytest

from workbench.lowering import convolution_choice
from workbench.lowering.convolution_choice import CHOICES, fastest


@pytest.mark.parametrize(
    ("seconds", "choice"),
    [
        ((1, 0.98, 0.97, 0.96), "direct"),
        ((1, 0.7, 0.69, 0.8), "winograd"),
        ((1, 0.7, 0.5, 0.49), "winograd-all"),
        ((1, 0.7, 0.5, 0.4), "matmul"),
        ((1, 2, 3, 4), "direct"),
    ],
)
def test_a_larger_file_has_to_win_clearly(seconds, choice):
    assert fastest(dict(zip(CHOICES, seconds, strict=True))) == choice


def test_imports_without_torch_and_picks_by_what_it_measures_on_the_host():
    script = """
import json, sys
from workbench.lowering import convolution_choice as choice
imported, seen, timings = "torch" in sys.modules, {}, choice.timings
choice.timings = lambda threads: seen.update(timings(threads)) or seen | {"winograd-all": min(seen.values()) / 2}
print(json.dumps([imported, choice.measure(1), seen]))
"""
    imported, choice, seconds = json.loads(subprocess.check_output([sys.executable, "-c", script]).splitlines()[-1])
    assert (imported, choice, tuple(seconds)) == (False, "winograd-all", CHOICES)
    assert len(set(seconds.values())) == len(CHOICES)
    assert all(0 < each < math.inf for each in seconds.values())


@pytest.mark.parametrize(("integers", "weights_only"), [(0.5, False), (1.5, True)])
def test_int8_computes_in_float_where_integers_are_slower(monkeypatch, integers, weights_only):
    monkeypatch.setattr(convolution_choice, "measure", lambda threads: "matmul")
    monkeypatch.setattr(convolution_choice, "int8_timings", lambda *_: {"float": 1, "integers": integers})
    assert convolution_choice.measure_tuning(1) == ("matmul", weights_only)
