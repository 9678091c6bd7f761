import json

import pytest

import workbench as wb
from tests.tiny import QUICK


def test_detr_reaches_the_reference_ap_on_both_runtimes(shared, tmp_path):
    lines = map(json.loads, (shared / "reference/detr-r50.scores.jsonl").read_text().splitlines())
    [reference] = [line["ap"] for line in lines if (line["size"], line["images"]) == (320, 50)]
    runs = wb.sweep("detr-r50@320", data=shared / "coco", images=50, out=tmp_path, **QUICK)
    assert runs.cause.tolist() == ["", ""]
    assert runs.ap.tolist() == pytest.approx([reference] * 2, abs=0.5)
    assert runs.ap[0] == pytest.approx(runs.ap[1], abs=0.1)
