import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import workbench as wb
from tests.invented import assert_holds, record, saved
from workbench.analysis.frame import csv_of, rows_of
from workbench.device.schema.row import read_record

PUBLISHED = sorted(path.parent for path in (Path(__file__).parents[2] / "results").glob("*/records"))


def test_reading_results_does_not_import_torch(tmp_path):
    saved(tmp_path, record("a", 10, 30), record("a", 20, 30, "executorch"))
    code = "import sys, workbench as wb; r = wb.load(sys.argv[1]); wb.recommend(r); wb.table(r); wb.plot(r); wb.sweep"
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; print(*sys.modules)", tmp_path], text=True)
    assert not {"torch", "onnxruntime", "executorch"} & set(loaded.split())


def test_a_truncated_record_is_named_and_the_others_load(tmp_path):
    saved(tmp_path, record("a", 10), broken := record("b", 10))
    path = broken.path_in(tmp_path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.warns(UserWarning, match=f"{path.name} is truncated"):
        assert wb.load(tmp_path).model.tolist() == ["a"]


def test_a_record_from_a_later_release_is_refused(tmp_path):
    saved(tmp_path, record("a", 10), newer := record("b", 10))
    newer.path_in(tmp_path).write_text(json.dumps({"format": 99}))
    with pytest.raises(wb.InputError, match="has format 99"):
        wb.load(tmp_path)


def test_a_table_loaded_before_a_new_measurement_is_not_mixed_with_it(tmp_path):
    runs = wb.load(saved(tmp_path, record("a", 10)))
    saved(tmp_path, record("a", 20).model_copy(update={"measured_at": "2027"}))
    with pytest.raises(wb.InputError, match="measured again"):
        wb.recommend(runs)


def test_failed_and_untrained_rows_have_no_made_up_numbers(tmp_path):
    runs = wb.load(saved(tmp_path, record("a", 10), record("b", 10, status="failed", cause="Why.")))
    assert runs.latency_ms.notna().tolist() == [True, False]
    assert runs.filter(regex="^a[pr]($|_[lhsm]|[0-9])").isna().all(axis=None)
    assert runs.weights[0] == "untrained"


def test_int8_is_flagged_when_it_collapses_or_is_untested(tmp_path):
    rows = [record(name, 10, 40) for name in "ab"]
    rows += [record(name, 5, ap, precision="int8") for name, ap in (("a", 39), ("b", 20), ("c", None))]
    assert wb.load(saved(tmp_path, *rows)).warnings.tolist()[2:] == [
        "",
        "AP collapsed in int8: 20.0 against 40.0 in float. "
        "Calibration is a likely cause: give `calibration` photos as varied as the scored ones.",
        "The accuracy of int8 is untested.",
    ]


def test_names_are_not_formulas_in_the_csv(tmp_path):
    names = ["=1+1", "@SUM(A1)", "-2", "../a,b"]
    runs = wb.load(saved(tmp_path, *(record(name, 10) for name in names)))
    (tmp_path / "results.csv").write_text(csv_of(rows_of(runs)))
    assert pd.read_csv(tmp_path / "results.csv").model.tolist() == ["'=1+1", "'@SUM(A1)", "'-2", "../a,b"]
    assert runs.model.tolist() == names


@pytest.mark.parametrize("folder", PUBLISHED, ids=lambda folder: folder.name)
def test_stored_results_open_whole(folder):
    for path in (folder / "records").glob("*.json"):
        assert_holds(read_record(path).model_dump(mode="json"), json.loads(path.read_bytes()))
    stored, runs = pd.read_csv(folder / "results.csv"), wb.load(folder)
    pd.testing.assert_frame_equal(runs[["latency_ms", "ap"]], stored[["latency_ms", "ap"]], rtol=1e-4)
