"""A wrong manifest is found by trying, and a right one is left in peace."""

import pytest

import workbench as wb
from tests.tiny import ON_ONNX_RUNTIME, blobs_file, opened
from workbench.measure.setup_trials import check_setup
from workbench.models.catalogue import IMAGENET


@pytest.mark.parametrize(
    ("wrong", "remedy"),
    [
        ({}, None),
        ({"channels": "bgr"}, "`channels: rgb`"),
        (IMAGENET, "`mean: [0, 0, 0]`"),
        ({"scale": 1}, "`scale: 0.0039"),
    ],
)
def test_a_real_yolo(shared, wrong, remedy):
    artifact = opened(shared / "yolo/yolo11n.onnx", size=(128, 128))
    artifact = artifact.model_copy(update={"manifest": artifact.manifest.model_copy(update=wrong)})
    about_manifest, about_names = check_setup(artifact, "onnxruntime", 1, wb.open_dataset(shared / "yolo"), {})
    assert ([remedy in notice.text for notice in about_manifest], about_names) == ([True] if remedy else [], [])


def test_the_verdict_gives_the_remedy_and_the_manifest_stays(blobs_data, tmp_path):
    model = blobs_file(tmp_path / "bgr.onnx", channels="bgr")
    before = (tmp_path / "bgr.onnx.yaml").read_bytes()
    advice = wb.recommend(wb.sweep(model, data=blobs_data, out=tmp_path / "out", **ON_ONNX_RUNTIME))
    assert (advice.says_ship, "`channels: rgb`" in advice.sentences[0]) == (False, True), advice
    assert (tmp_path / "bgr.onnx.yaml").read_bytes() == before
