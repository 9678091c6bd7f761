"""`@auto`, on a real model whose AP peaks at 160 to 192 px and then halves."""

import shutil

import pytest

import workbench as wb
from tests.test_commands import invoke
from tests.tiny import ON_ONNX_RUNTIME
from workbench.analysis.frame import record_of
from workbench.device.timing.side_by_side import time_side_by_side
from workbench.sweeps.size_search import scout, search
from workbench.sweeps.size_search.forecast import TIMES, Forecast
from workbench.sweeps.size_search.scout import PLAIN, Costs, Option, Scout


@pytest.fixture
def yolo(shared):
    return f"{shared}/yolo/yolo11n.onnx"


def test_without_a_limit_it_traces_the_front_up_to_the_peak_and_resumes(shared, yolo, tmp_path):
    asked = {"data": shared / "yolo", "out": tmp_path, **ON_ONNX_RUNTIME}
    runs = wb.sweep(f"{yolo}@auto", **asked)
    assert len(runs) >= 3 and runs.ap.max() > 50.5 and runs.ap.is_unique and (runs.height * runs.width).max() < 224**2
    tried = record_of(runs.iloc[0]).search.tried
    assert {each.size[0] == each.size[1] for each in tried} == {True, False}
    assert all(side % 32 == 0 for each in tried for side in each.size)
    assert wb.sweep(f"{yolo}@auto", **asked).measured_at.tolist() == runs.measured_at.tolist()
    assert "Which input size?" in wb.report(tmp_path).read_text()


def test_a_budget_that_no_size_meets_gives_the_nearest_row(shared, yolo, tmp_path):
    runs = wb.sweep(f"{yolo}@auto", data=shared / "yolo", min_fps=1e6, out=tmp_path, **ON_ONNX_RUNTIME)
    advice = wb.recommend(runs, min_fps=1e6)
    assert (len(runs), advice.best, advice.nearest.height <= 64, "Nothing fits" in str(advice)) == (1, None, True, True)


def test_the_full_timing_overturns_a_slow_spell_and_a_rerun_ends_the_same(shared, yolo, tmp_path, monkeypatch):
    def in_a_slow_spell(self, rows, measure=Scout.costs):
        return {
            row: costs.model_copy(update={name: 10_000 * getattr(costs, name) for name in TIMES})
            for row, costs in measure(self, rows).items()
        }

    monkeypatch.setattr(Scout, "costs", in_a_slow_spell)
    asked = {"data": shared / "yolo", "min_fps": 1, "out": tmp_path, **ON_ONNX_RUNTIME}
    runs = wb.sweep(f"{yolo}@auto", **asked)
    assert wb.recommend(runs, min_fps=1).best.ap > 50
    assert len(wb.load(tmp_path)) == len(runs)  # The first finalist, of the smallest size, is gone.
    assert wb.sweep(f"{yolo}@auto", **asked).measured_at.tolist() == runs.measured_at.tolist()


def test_no_size_is_scored_on_the_mere_hope_that_int8_is_faster(shared, yolo, tmp_path, monkeypatch):
    def no_gain(self, rows):
        return {(size, option): costs(size[0] * size[1] / 1000) for size, option in rows}

    monkeypatch.setattr(Scout, "costs", no_gain)
    monkeypatch.setattr(Scout, "full_costs", lambda *_: {})
    asked = ON_ONNX_RUNTIME | {"precisions": "fp32,int8", "max_ap_loss": 100}
    runs = wb.sweep(f"{yolo}@auto", data=shared / "yolo", min_fps=50, out=tmp_path, **asked)
    tried = [each.size for each in record_of(runs.iloc[0]).search.tried]
    assert (128, 128) in tried
    assert max(height * width for height, width in tried) < 160**2


def test_a_precision_that_cannot_be_made_says_why(shared, yolo, tmp_path, capsys):
    for part in ("images", "labels"):  # without the train split, which would calibrate int8
        shutil.copytree(shared / "yolo" / part / "val", tmp_path / "data" / part / "val")
    (tmp_path / "data/data.yaml").write_text((shared / "yolo/data.yaml").read_text().replace("train:", "#"))
    asked = ON_ONNX_RUNTIME | {"precisions": "fp32,int8", "min_fps": 1e6}
    wb.sweep(f"{yolo}@auto", data=tmp_path / "data", out=tmp_path / "out", **asked)
    assert "int8 needs `calibration`" in capsys.readouterr().err


def test_a_draft_is_timed_in_int8_without_the_search_for_float_layers(shared, yolo, tmp_path, monkeypatch):
    timed = []

    def noting(machines, host, files, *others, **named):
        timed.append([file.manifest for file in files])
        return time_side_by_side(machines, host, files, *others, **named)

    monkeypatch.setattr(search, "SLOW_MS", 0)
    monkeypatch.setattr(scout, "time_side_by_side", noting)
    asked = ON_ONNX_RUNTIME | {"precisions": "int8", "min_fps": 1e6, "max_ap_loss": 100}
    runs = wb.sweep(f"{yolo}@auto", data=shared / "yolo", out=tmp_path, **asked)
    draft, real = (each.export for batch in timed for each in batch if each.precision == "int8")
    assert ("max_ap_loss" in draft, real["max_ap_loss"]) == (False, 100)
    assert record_of(runs.iloc[0]).artifact.manifest.export == real


@pytest.mark.parametrize(("size", "words"), [("96,128", "@96+128"), ("100", "Try @96, @128 or @auto")])
def test_a_wrong_size_is_told_what_to_type(shared, yolo, tmp_path, size, words):
    result = invoke("run", "--models", f"{yolo}@{size}", "--data", shared / "yolo", "--out", tmp_path)
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


def test_a_fixed_input_is_told_how_to_free_it(blobs_onnx, blobs_data, tmp_path):
    result = invoke("run", "--models", f"{blobs_onnx}@auto", "--data", blobs_data, "--out", tmp_path)
    assert (result.exit_code, "dynamic" in result.stderr) == (2, True), result.stderr


def test_a_dry_run_names_the_sizes(shared, yolo, tmp_path):
    result = invoke(
        "run", "--models", f"{yolo}@auto", "--data", shared / "yolo", "--out", tmp_path / "out", "--dry-run"
    )
    assert "128 160 192" in result.stdout and not (tmp_path / "out").exists()


def costs(ms):
    return Costs(latency_ms=ms, p90_ms=ms, processing_ms=1, peak_memory_mb=100, size_mb=10)


def test_the_forecast_is_a_line_in_the_pixels_times_each_options_ratio():
    forecast = Forecast([PLAIN, int8 := Option("executorch", "int8")])
    forecast.learn({((100, 100), PLAIN): costs(2), ((200, 200), PLAIN): costs(5), ((200, 200), int8): costs(2.5)})
    rows = forecast.rows((300, 300))
    assert (rows.option.tolist(), rows.end_to_end_ms.tolist()) == ([int8, PLAIN], pytest.approx([6, 11]))
    for ms in (20, 2.5):  # in a slow spell, and then once the machine is twice as fast
        forecast.learn({((200, 200), PLAIN): costs(ms)})
        assert forecast.rows((200, 200)).latency_ms.max() <= 1.2 * min(ms, 5)
    assert forecast.rows((100, 100)).latency_ms.max() < 1.2


def test_a_full_timing_moves_every_size_and_later_brief_ones_add_only_ratios():
    forecast = Forecast([PLAIN, int8 := Option("executorch", "int8")])
    forecast.learn({((100, 100), PLAIN): costs(2), ((200, 200), PLAIN): costs(5)})
    forecast.correct({((200, 200), PLAIN): costs(10)})
    forecast.learn({((100, 100), PLAIN): costs(1), ((100, 100), int8): costs(0.25)})
    assert forecast.rows((100, 100)).latency_ms.tolist() == pytest.approx([1, 4])
    assert forecast.rows((200, 200)).latency_ms.tolist() == pytest.approx([2.5, 10])
