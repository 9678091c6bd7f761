"""A wrong manifest is found by trying, and a right one is left in peace."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests.tiny import CLASSES, ON_ONNX_RUNTIME, Blobs, blobs_file, manifest, opened, to_onnx
from workbench.device.schema.manifest import Manifest, manifest_path
from workbench.measure.setup_trials import check_setup
from workbench.models.spec import IMAGENET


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


def said(artifact, data):
    notices, _ = check_setup(artifact, "onnxruntime", 1, wb.open_dataset(data), {})
    assert all(notice.bars_shipping for notice in notices)
    return " ".join(notice.text for notice in notices)


def test_a_real_yolo_runs_at_its_own_size_and_is_in_doubt_far_above_it(shared):
    assert opened(shared / "yolo/yolo11n.onnx").manifest.size == (128, 128)
    text = said(opened(shared / "yolo/yolo11n.onnx", size=(640, 640)), shared / "yolo")
    assert "input size seems wrong" in text and "@128" in text and "@auto" in text, text


class Fussy(Blobs):
    """Takes any size. If it is `fussy`, its boxes are right only at 64 px."""

    def __init__(self, fussy):
        super().__init__()
        self.fussy = fussy

    def forward(self, image):
        boxes, logits = super().forward(torch.nn.functional.interpolate(image, (64, 64), mode="bilinear"))
        return boxes * (torch.ones_like(image[0, 0, 0]).sum() / 64) ** self.fussy, logits


@pytest.mark.parametrize(
    ("fussy", "side", "wrong", "remedies"),
    [
        (1, 128, {}, ["@64", "@auto"]),
        (1, 80, {"channels": "bgr"}, ["@64", "`channels: rgb`"]),
        (1, 32, {}, []),  # chosen for speed
        (0, 128, {}, []),  # as good
    ],
)
def test_the_size_of_the_manifest_is_tried_where_a_larger_overrides_it(
    blobs_data, tmp_path, fussy, side, wrong, remedies
):
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {2: "h", 3: "w"}}}
    path = to_onnx(Fussy(fussy), tmp_path / "a.onnx", torch.rand(1, 3, 64, 64), **axes)
    Manifest(**manifest(outputs=[0, 1], **wrong)).save(manifest_path(path))
    artifact = opened(path, size=(side, side))
    text = said(artifact, blobs_data)
    assert bool(text) == bool(remedies) and all(remedy in text for remedy in remedies), text
    assert "named_size" not in artifact.manifest.as_yaml() + artifact.model_dump_json()


class Ssd(Blobs):
    """Has many rows of background, whose score comes first."""

    def forward(self, image):
        boxes, logits = super().forward(image)
        boxes = torch.cat([boxes, torch.tensor(np.random.default_rng(0).random((1, 40, 4), np.float32))], 1)
        logits = torch.cat([logits, torch.full((1, 40, 3), -9.0)], 1)
        return boxes, torch.cat([torch.zeros(1, 43, 1), logits], 2).softmax(2)


@pytest.mark.parametrize("classes", [CLASSES, ["background", *CLASSES], dict(enumerate(CLASSES, 1))])
def test_a_first_score_for_the_background_is_named_with_its_remedy(blobs_data, tmp_path, classes):
    path = to_onnx(Ssd(), tmp_path / "a.onnx", torch.rand(1, 3, 64, 64))
    rows = {"decoder": "rows", "box_format": "cxcywh", "box_units": "fraction", "top_k": 20}
    Manifest(**manifest(**rows, columns=["box", "scores"], classes=classes)).save(manifest_path(path))
    assert "put `skip` before `scores`" in said(opened(path), blobs_data)
    Manifest(**manifest(**rows, columns=["box", "skip", "scores"])).save(manifest_path(path))
    assert (said(opened(path), blobs_data), opened(path).warnings) == ("", [])
