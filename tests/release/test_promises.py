"""What a release wrote, or told people to write, keeps working. Never edit the files in a release's folder.

Each folder holds the results that its release made of the tiny detector. `shipped/` holds a program
on a shipped folder, what it printed, and that folder's index. Only the paths of the machine were taken out.
"""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

import workbench as wb
from tests.devices import on_device
from tests.invented import assert_holds
from tests.tiny import QUICK
from workbench.analysis.frame import record_of

RELEASES = [Path(__file__).with_name(commit) for commit in ("b45fdf4", "7ba0d2a", "d336483")]
SECOND = RELEASES[1]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


@pytest.fixture
def results(release, tmp_path):
    return shutil.copytree(release / "results", tmp_path / "results")


@each_release
def test_its_records_open_whole(results):
    runs, stored = wb.load(results), pd.read_csv(results / "results.csv")
    for row in runs.itertuples():
        assert_holds(record_of(row).model_dump(mode="json"), json.loads(Path(row.record).read_bytes()))
    assert set(stored) <= set(runs)
    # Intervals are worked out on loading, so a better method may move them.
    measured = [name for name in stored.select_dtypes("number") if not name.endswith(("_low", "_high"))]
    pd.testing.assert_frame_equal(runs[measured], stored[measured], rtol=1e-4, check_dtype=False)
    assert set(runs.status) == {"ok", "failed", "unavailable"}


@each_release
def test_its_results_compare_recommend_and_render(results):
    runs = wb.load(results)
    assert wb.compare(runs).paired.all()
    assert wb.recommend(runs).best.model == "blobs"
    assert str(wb.recommend(runs, max_latency_ms=50).best.artifact_sha256[:12]) in wb.report(results).read_text()


def test_a_stored_smoke_test_is_still_one():
    assert "smoke" in str(wb.recommend(wb.load(SECOND / "smoke")))


@pytest.mark.parametrize("path", ["workbench.export.pte.lower", "workbench.processing.decoders.postprocess"])
def test_the_import_paths_of_its_docs_stay(path):
    module, _, name = path.rpartition(".")
    assert callable(getattr(importlib.import_module(module), name))


def test_a_program_on_its_shipped_folder_gives_the_same_on_a_new_one(tmp_path, blobs_onnx, blobs_data):
    runs = wb.sweep(f"blobs={blobs_onnx}", runtimes="onnxruntime", data=blobs_data, out=tmp_path / "out", **QUICK)
    (deploy := tmp_path / "deploy").mkdir()
    shutil.copy(SECOND / "shipped/shipment.json", deploy)  # so the release's own shipment is what gets replaced
    wb.ship(runs, deploy)
    printed = on_device(sys.executable, SECOND / "shipped/use_detector.py", deploy, f"{blobs_data}/0.png").stdout
    found, expected = json.loads(printed), json.loads((SECOND / "shipped/detections.json").read_text())
    for name in ("check", "row", "threshold"):
        assert found[name] == expected[name]
    for name in ("text", "path", "bytes", "array"):
        assert found[name] == [
            {key: pytest.approx(value, abs=0.01) for key, value in each.items()} for each in expected[name]
        ]
