import numpy as np
import pytest

from workbench.export.int8.quantize import CHECKS, TRIALS, search


def choose(savings, harms, budget):
    """The choice where harms add up exactly, and the number of times that the model was run."""
    calls = []

    def loss(float_layers):
        calls.append(float_layers)
        return sum(harm for name, harm in harms.items() if name not in float_layers)

    steps = search(savings, budget, loss, loss)
    with pytest.raises(StopIteration) as end:
        while True:
            assert next(steps)
    return end.value.value, len(calls)


def test_a_model_within_its_budget_is_quantised_whole_after_one_check():
    assert choose({"a": 1, "b": 1}, {"a": 0.1, "b": 0.2}, 0.5) == (([], pytest.approx(0.3)), 1)


def test_harm_is_weighed_against_the_time_saved():
    savings, harms = {"big": 100, "small": 1, "harmless": 1}, {"big": 0.4, "small": 0.3, "harmless": 0}
    assert choose(savings, harms, 0.5)[0].float_layers == ["small"]


def test_one_culprit_among_many_is_found_alone():
    savings = {f"layer {index}": 1 for index in range(150)}
    choice, _ = choose(savings, dict.fromkeys(savings, 0.001) | {"layer 77": 5}, 0.5)
    assert choice.float_layers == ["layer 77"]


def test_a_budget_that_cannot_be_met_gives_the_nearest_file_that_is_still_int8():
    assert choose({"a": 1, "b": 1, "c": 1}, {"a": 3, "b": 1, "c": 2}, 0.5)[0] == (["a", "c"], 1)


@pytest.mark.parametrize("seed", range(20))
def test_it_meets_the_budget_in_few_trials_and_gives_up_little_more_time_than_it_must(seed):
    random, names = np.random.default_rng(seed), [f"layer {index}" for index in range(100)]
    savings, harms = random.uniform(1, 3, 100), random.uniform(0, 0.004, 100)
    harms[random.choice(100, 3, replace=False)] = random.uniform(0.6, 3, 3)
    choice, calls = choose(dict(zip(names, savings, strict=True)), dict(zip(names, harms, strict=True)), 0.5)
    in_float = np.isin(names, choice.float_layers)
    assert choice.loss == pytest.approx(harms[~in_float].sum())
    assert choice.loss <= 0.5
    assert savings[in_float].sum() <= 3 * savings[harms > 0.5].sum()
    assert calls <= TRIALS + CHECKS + 1
