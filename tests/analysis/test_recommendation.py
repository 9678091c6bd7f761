"""Whatever the table, what the verdict says of it is true."""

import re

import numpy as np
import pytest

import workbench as wb
from tests.invented import accuracy, record, saved
from workbench.analysis.panels import panels_of
from workbench.datasets.dataset import open_dataset
from workbench.schema.accuracy import Curve, Threshold
from workbench.schema.options import Limits

THRESHOLD = Threshold(value=0.35, precision=0.8, recall=0.6, f1=0.686)


def scored(model, ms, ap, runtime="onnxruntime", precision="fp32", **more):
    own = accuracy(ap, model).model_copy(update={"threshold": THRESHOLD} | more)
    return record(model, ms, ap, runtime, precision=precision, accuracy=own)


def generated(seed, folder):
    """Rows that crowd around each other's AP and latency, and limits that cut through them."""
    random = np.random.default_rng(seed)
    rows = [
        scored(
            f"m{index}",
            random.choice([20, 100, 200]) * random.choice([1, 1.002, 1.1]),
            40 - random.choice([0, 0.08, 0.15, 0.5, 1, 5]),
            precision=random.choice(["fp32", "fp32", "int8"]),
            unmatched_data_classes=["cat"] if random.random() < 0.3 else [],
        )
        for index in range(random.integers(1, 7))
    ]
    runs = wb.load(saved(folder, *rows)).assign(stale=random.random(len(rows)) < 0.15)
    limits = {"max_latency_ms": 100.1, "max_p90_ms": 205, "max_memory_mb": 305, "max_size_mb": 210, "min_ap": 39.2}
    limits = {name: value for name, value in limits.items() if random.random() < 0.4}
    return runs, limits | {"ap_tolerance": random.choice([0, 0.1, 0.1, 1])}


@pytest.mark.parametrize("seed", range(80))
def test_the_claims_of_a_verdict_hold(tmp_path, seed):
    runs, limits = generated(seed, tmp_path)
    advice = wb.recommend(runs, **limits)
    text, best = str(advice), advice.best
    assert len(text.split()) <= 100
    assert ("out of date" in text) == runs.stale.any()
    fitting = runs[~runs.stale & (runs.ap >= limits.get("min_ap", 0))]
    columns = {"latency_ms": "max_latency_ms", "p90_ms": "max_p90_ms", "peak_memory_mb": "max_memory_mb"}
    for column, name in (columns | {"size_mb": "max_size_mb"}).items():
        fitting = fitting[fitting[column] <= limits.get(name, np.inf)]
    assert (best is None) == fitting.empty == ("Ship" not in text)
    if best is None:
        return
    tolerance = np.inf if set(limits) == {"min_ap", "ap_tolerance"} else limits["ap_tolerance"]
    leaders = fitting[fitting.ap >= fitting.ap.max() - tolerance - 1e-9]
    assert best.model == leaders.model[leaders.latency_ms.idxmin()]
    assert re.search(r"hreshold\D+0\.35", text)
    if len(fitting) == 1:
        assert "the only row" in text and advice.runner_up is None
        return
    assert f"of {len(fitting)} rows" in text
    assert (f"within {tolerance:g} AP" in text) == np.isfinite(tolerance)
    others = wb.compare(fitting, baseline=best).set_index("model")
    slower, worse = others.latency_verdict == "slower", others.ap_verdict == "worse"
    ruled_out = np.where(others.index.isin(leaders.model), slower, worse)
    assert set(advice.rivals.model) == set(others.index[~ruled_out])
    second = advice.runner_up.model
    assert f"{second} on onnxruntime" in text
    claims = {
        ", is measurably slower": slower[second],
        ", is measurably less accurate": worse[second],
        "Its latency cannot be told": others.latency_verdict[second] == "too close to call",
        "Its AP cannot be told": others.ap_verdict[second] == "too close to call",
        "is measurably slower or less accurate": (slower | worse).drop(second).all(),
        "fits is measurably slower.": slower.drop(second).all(),
        "at the same AP": abs(others.ap_difference[second]) < 0.05,
    }
    assert [claim for claim, holds in claims.items() if claim in text and not holds] == []


def test_a_much_faster_row_just_outside_the_tolerance_is_the_runner_up(tmp_path):
    runs = wb.load(saved(tmp_path, record("a", 200, 40), record("b", 100, 39.92), record("c", 20, 39.85)))
    advice = wb.recommend(runs)
    assert (advice.best.model, advice.runner_up.model, advice.more_images) == ("b", "c", None)
    assert "Its AP cannot be told from that of c" in str(advice)
    assert [wb.recommend(runs, ap_tolerance=points).best.model for points in (0, 0.15)] == ["a", "c"]
    for bad in (-1, "nan", True):
        with pytest.raises(wb.InputError, match="ap_tolerance"):
            wb.recommend(runs, ap_tolerance=bad)


def test_lacking_classes_are_named_with_their_cost(tmp_path):
    by_class = {"cat": 50, "dog": 40, "sofa": 0}
    row = scored("a", 10, 30, by_class=by_class, unmatched_data_classes=["sofa", "without objects"])
    assert "lacks 1 class of the data (sofa), which costs 15.0 AP" in str(wb.recommend(wb.load(saved(tmp_path, row))))


def test_the_smoke_set_gives_no_advice_to_ship(tmp_path):
    advice = wb.recommend(wb.load(saved(tmp_path, scored("a", 10, 30, notes=open_dataset("sample", 1).notes))))
    assert advice.best.model == "a"
    assert "ship" not in str(advice).lower() and "smoke" in str(advice)


def test_folders_of_one_name_stay_apart(tmp_path):
    runs = wb.load(saved(tmp_path / "x/out", record("a", 10, 30)), saved(tmp_path / "y/out", record("a", 20, 30)))
    assert wb.table(runs).data["", "Folder"].tolist() == ["x/out", "y/out"]
    assert [panel.title for panel in panels_of(runs, Limits())] == ["x/out", "y/out"]
    assert str(wb.recommend(runs)).startswith("Ship a on onnxruntime (x/out)")


def test_classes_and_curves_are_tables(tmp_path):
    curve = Curve(threshold=[0.1, 0.5, 0.9], precision=[0.25, 0.5, 0], recall=[1, 0.5, 0])
    new = scored("a", 10, 30, by_class={"cat": 50, "dog": 10}, objects={"cat": 7, "dog": 2}, curve=curve)
    runs = wb.load(saved(tmp_path, new, record("old", 10, 30), record("untrained", 10)))
    classes = wb.class_ap(runs)
    assert classes[["category", "ap", "objects"]].head(2).to_numpy().tolist() == [["cat", 50, 7], ["dog", 10, 2]]
    assert classes.objects.isna().tolist() == [False, False, True, True]
    assert wb.threshold_curve(runs).f1.tolist() == [0.4, 0.5, 0]


def test_a_verdict_with_every_caveat_is_still_short(tmp_path):
    trouble = {"threshold": THRESHOLD.model_copy(update={"doubt": "Few."}), "warnings": ["So many words. " * 30]}
    trouble |= {"by_class": dict.fromkeys("abcdefghij", 0) | {"k": 50}, "unmatched_data_classes": list("abcdefghij")}
    shapes = [(99.9, 40), (50, 39.8), (60, 39.8), (100.2, 45), (10, 50)]
    rows = [scored(f"m{i}", ms, ap, precision="int8", **trouble) for i, (ms, ap) in enumerate(shapes)]
    runs = wb.load(saved(tmp_path, *rows, record("untrained", 1, threads=1))).assign(stale=lambda r: r.model == "m4")
    limit = runs.latency_ms[0] + 0.01
    text = str(wb.recommend(runs, max_latency_ms=limit, max_p90_ms=200, max_memory_mb=999, max_size_mb=999, min_ap=39))
    assert len(text.split()) <= 100
    for words in ("Ship m0", "45.0|m3|better row", "not sure|may miss", "warning", "out of date", "rough", "m1"):
        assert re.search(words, text)
