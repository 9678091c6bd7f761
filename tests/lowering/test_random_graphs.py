"""`python -m tests.benchmarks.random_graphs` tries many more."""

import pytest

from tests.lowering.random_graphs import FLOAT_TOLERANCE, INT8_TOLERANCE, error


@pytest.mark.parametrize("seed", [*range(8), 37, 42, 64, 68, 167, 284])
def test_a_random_network_computes_what_eager_does(seed):
    assert error(seed) < FLOAT_TOLERANCE


@pytest.mark.parametrize("seed", range(8, 12))
def test_a_random_network_stays_close_to_eager_in_int8(seed):
    assert error(seed, int8=True) < INT8_TOLERANCE
