"""What a release wrote, or told people to write, keeps working. Never edit that release's files in b45fdf4/."""

import importlib
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import workbench as wb
from tests.invented import assert_holds
from tests.test_commands import papermill
from workbench.analysis.frame import record_of

RELEASE = Path(__file__).with_name("b45fdf4")


@pytest.fixture
def results(tmp_path):
    return shutil.copytree(RELEASE / "results", tmp_path / "results")


def test_its_records_open_whole(results):
    runs, stored = wb.load(results), pd.read_csv(results / "results.csv")
    for row in runs.itertuples():
        assert_holds(record_of(row).model_dump(mode="json"), json.loads(Path(row.record).read_bytes()))
    assert set(stored) <= set(runs)
    # Intervals are worked out on loading, so a better method may move them.
    measured = [name for name in stored.select_dtypes("number") if not name.endswith(("_low", "_high"))]
    pd.testing.assert_frame_equal(runs[measured], stored[measured], rtol=1e-4, check_dtype=False)
    assert set(runs.status) == {"ok", "failed", "unavailable"}


def test_its_results_compare_recommend_and_render(results):
    runs = wb.load(results)
    assert wb.compare(runs).paired.tolist() == [True, True]
    assert wb.recommend(runs).best.model == "blobs"
    assert "Ship blobs" in wb.report(results).read_text()


@pytest.mark.parametrize(
    "path",
    [
        "workbench.notebook.read_parameters",
        "workbench.frame.find_row",
        "workbench.coco.dataset.open_dataset",
        "workbench.reporting.sections.Report",
        "workbench.export.pte.lower",
        "workbench.export.convolution_choice.measure",
    ],
)
def test_its_import_paths_stay(path):
    module, _, name = path.rpartition(".")
    assert callable(getattr(importlib.import_module(module), name))


def test_its_notebooks_run(results, tmp_path, blobs_onnx, blobs_data):
    def run(notebook, **parameters):
        words = [word for name, value in parameters.items() for word in ("-p", name, value)]
        assert (result := papermill(RELEASE / "notebooks" / notebook, tmp_path, *words)).returncode == 0, result.stderr
        return (tmp_path / "out.ipynb").read_text()

    for notebook in ("sweep.ipynb", "explore.ipynb"):
        assert "Ship blobs.onnx" in run(notebook, models=blobs_onnx, data=blobs_data, time_budget=0.001, out="new")
    assert "Ship blobs.onnx" in (tmp_path / "new/report.html").read_text()
    assert "delegate partition" in run("explain.ipynb", results=results, model="blobs", runtime="executorch")
