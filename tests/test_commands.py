"""The command line and the notebooks, as users run them."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from click.testing import CliRunner

import workbench as wb
from tests.invented import record, saved
from tests.models.test_transformers import save_tiny
from tests.tiny import QUICK
from workbench.cli import main
from workbench.device.system.storage import NOTEBOOKS, cache_in_use


def invoke(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def papermill(notebook, folder, *words):
    command = [sys.executable, "-m", "papermill", NOTEBOOKS / notebook, folder / "out.ipynb", *map(str, words)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_misspelling_stops_at_once():
    assert "Did you mean 'executorch'?" in (result := invoke("run", "--runtimes", "executorh")).stderr
    assert result.exit_code == 2


def test_score_prints_the_reference_metrics(shared):
    lines = map(json.loads, (shared / "reference/detr-r50.scores.jsonl").read_text().splitlines())
    [expected] = [line for line in lines if (line.pop("size"), line.pop("images")) == (480, 50)]
    result = invoke("score", shared / "coco", shared / "reference/detr-r50-480.predictions.json", "--images", 50)
    assert json.loads(result.stdout) == pytest.approx(expected, abs=0.001)


def test_a_dry_run_lists_rows_and_downloads_and_does_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    listed = invoke("run", NOTEBOOKS / "params/rfdetr.yaml", "--dry-run").stdout
    assert (listed.count("to export"), listed.count("unavailable")) == (8, 4)
    assert "annotations of coco-val2017" in listed
    assert "weights of rfdetr-nano" in listed
    assert not list(tmp_path.iterdir())


def test_compare_can_fail_on_a_regression(tmp_path):
    before, after = saved(tmp_path / "a", record("m", 100, 30)), saved(tmp_path / "b", record("m", 120, 30))
    assert "slower" in (result := invoke("compare", before, after)).stdout
    assert result.exit_code == 0
    assert invoke("compare", before, after, "--fail-on-regression").exit_code == 1
    assert invoke("compare", after, before, "--fail-on-regression").exit_code == 0


def test_compare_names_a_changed_manifest_and_takes_a_margin_on_ap(tmp_path):
    before, after = saved(tmp_path / "a", record("m", 100, 30)), saved(tmp_path / "b", record("m", 99, 29, size=256))
    assert "the manifest's size [320, 320] -> [256, 256]" in invoke("compare", before, after).stdout
    gate = ["compare", before, after, "--fail-on-regression", "--ap-tolerance"]
    assert [invoke(*gate, points).exit_code for points in (0.5, 1.5)] == [1, 0]
    assert invoke("compare", before, after, "--format", "markdown").stdout.startswith("| row")


def test_compare_gates_two_models_of_one_sweep_on_their_paired_ratio(tmp_path):
    saved(tmp_path, record("old", 100, 30), record("new", 110, 30))
    result = invoke("compare", tmp_path, "--old", "old", "--new", "new", "--format", "json", "--fail-on-regression")
    [line] = json.loads(result.stdout)
    assert (result.exit_code, line["paired"], line["regression"]) == (1, True, True)
    assert line["latency_ratio"] == pytest.approx(1.1, abs=0.01)
    assert "Did you mean 'new'" in invoke("compare", tmp_path, "--old", "old", "--new", "neu").stderr


def test_cache_shows_and_clears_only_its_own_files(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    for name in ("artifacts", "datasets", "mine"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_bytes(bytes(2_000_000))
    assert invoke("cache").stdout.count("2.0 MB") == 2
    with cache_in_use():
        assert "A sweep is using the cache" in invoke("cache", "--clear").stderr
    invoke("cache", "--clear", "artifacts")
    assert sorted(path.parent.name for path in tmp_path.glob("*/file")) == ["datasets", "mine"]
    invoke("cache", "--clear")
    assert [path.parent.name for path in tmp_path.glob("*/file")] == ["mine"]


def test_init_never_overwrites(tmp_path):
    (tmp_path / "sweep.ipynb").write_text("mine")
    invoke("init", tmp_path)
    assert (tmp_path / "sweep.ipynb").read_text() == "mine"
    assert (tmp_path / "params/rfdetr.yaml").exists()


def test_sizes_share_one_pte_and_run_on_another_machine(tmp_path, monkeypatch):
    save_tiny("yolos", tmp_path / "net")
    flags = ["--runtimes", "executorch", "--convolution", "direct", "--untrained", "--out", tmp_path / "carry"]
    assert invoke("export", "--models", f"{tmp_path}/net@32+48x64", *flags).exit_code == 0
    [program] = (tmp_path / "carry").glob("*.pte")
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "device"))
    runs = wb.sweep(tmp_path / "carry", out=tmp_path / "out", **QUICK)
    columns = ["model", "runtime", "status", "weights", "width"]
    assert runs[columns].to_numpy().tolist() == [
        ["net@32", "executorch", "ok", "untrained", 32],
        ["net@48x64", "executorch", "ok", "untrained", 64],
    ]
    assert invoke("run", "--models", f"{program}#forward_48x64", "--dry-run").stdout.count(" given\n") == 1


def test_the_wheel_runs_outside_the_checkout(tmp_path, blobs_onnx, blobs_data):
    from hatchling.builders.wheel import WheelBuilder

    [wheel] = WheelBuilder(str(Path(__file__).parents[1])).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    (tmp_path / "cut.onnx").write_bytes(b"\x08")
    installed = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "text": True}
    where = "from workbench.device.system.storage import NOTEBOOKS; print(NOTEBOOKS)"
    assert subprocess.check_output([sys.executable, "-c", where], **installed).startswith(str(tmp_path / "site"))
    flags = ["--models", f"{blobs_onnx},cut.onnx", "--data", blobs_data, "--out", "out", "--time-budget", "0.001"]
    result = subprocess.run(
        [sys.executable, "-m", "workbench", "run", "--runtimes=onnxruntime", *flags], capture_output=True, **installed
    )
    assert (result.returncode, result.stderr.splitlines()[-1][:24]) == (1, "Error: 1 of 2 rows faile")
    assert pd.read_csv(tmp_path / "out/results.csv").status.tolist() == ["ok", "failed"]
    assert "scores 89.4 AP" in (page := (tmp_path / "out/report.html").read_text())
    assert "cut.onnx is truncated" in page
    assert (tmp_path / "out/report.ipynb").exists()


def test_papermill_sweeps_and_the_other_notebooks_read_the_result(tmp_path, blobs_onnx, blobs_pte, blobs_data):
    (tmp_path / "params").mkdir()
    models, data = f"pair={blobs_onnx}+{blobs_pte}", os.path.relpath(blobs_data, tmp_path)
    (preset := tmp_path / "params/p.yaml").write_text(
        json.dumps({"models": models, "data": data, "time_budget": 0.001})
    )
    typed = ["-f", preset, "-p", "threads", "[1]", "-p", "untrained", "false", "-p", "out", "my results"]
    assert (result := papermill("sweep.ipynb", tmp_path, *typed)).returncode == 0, result.stderr
    runs = wb.load(tmp_path / "my results")
    assert (runs.status.tolist(), runs.threads.tolist(), runs.ap.min() > 80) == (["ok", "ok"], [1, 1], True)
    assert "scores 89.4 AP" in (tmp_path / "my results/report.html").read_text()
    assert "widget" not in (tmp_path / "out.ipynb").read_text()

    row = ["-p", "results", "my results", "-p", "model", "pair", "-p", "runtime", "executorch"]
    assert (result := papermill("explain.ipynb", tmp_path, *row)).returncode == 0, result.stderr
    assert "delegate partition" in (tmp_path / "out.ipynb").read_text()

    assert (result := papermill("explore.ipynb", tmp_path, *typed)).returncode == 0, result.stderr
    outputs = [output for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 4


def test_papermill_stops_at_a_misspelt_parameter(tmp_path):
    result = papermill("sweep.ipynb", tmp_path, "-p", "imgaes", 5)
    assert (result.returncode, "Did you mean 'images'?" in result.stderr) == (1, True)
