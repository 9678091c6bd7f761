"""Our processing against rfdetr's own predict(), on the same perturbed weights."""

import argparse
import importlib.util
import os

import numpy as np
import pytest
import rfdetr
import torch
from PIL import Image
from skimage import data

from workbench.device.system.errors import InputError, UnavailableError
from workbench.models.loading import load_module, perturb
from workbench.models.source import sources_of
from workbench.models.spec import parse_spec
from workbench.processing.boxes import Detections
from workbench.processing.decoders import postprocess
from workbench.processing.inputs import opencv, preprocess
from workbench.scoring.scores import share_reproduced


def checkpoint(path, favourite, **arguments):
    torch.manual_seed(0)
    detector = rfdetr.RFDETRNano(pretrain_weights=None, device="cpu", num_classes=arguments["num_classes"])
    perturb(detector.model.model)
    with torch.no_grad():
        detector.model.model.class_embed.bias[favourite] += 1.5
    weights = detector.model.model.state_dict()
    torch.save({"model": weights, "model_name": "RFDETRNano", "args": argparse.Namespace(**arguments)}, path)
    return detector


def load(path):
    [source] = sources_of(parse_spec(str(path)), trained=True)
    return load_module(source, path, None)


def detect(module, manifest, photo):
    outputs = module(torch.from_numpy(preprocess(photo, manifest)[0]))
    return postprocess([output.numpy() for output in outputs], photo.shape[:2], manifest)


def test_detections_equal_the_vendors_on_real_photos(tmp_path):
    vendor = checkpoint(tmp_path / "coco.pth", favourite=90, num_classes=90)
    module, manifest = load(tmp_path / "coco.pth")
    for photo in (data.chelsea(), data.coffee()):
        # predict() resizes floats, and random weights amplify any rounding. So it gets bytes, as in rfdetr's training.
        theirs = vendor.predict(Image.fromarray(opencv().resize(photo, manifest.size[::-1])), threshold=0)
        corners = theirs.xyxy * np.tile(np.divide(photo.shape[:2], manifest.size)[::-1], 2)
        sizes = corners[:, 2:] - corners[:, :2]
        expected = Detections(np.hstack([corners[:, :2], sizes]), theirs.confidence, theirs.class_id)
        found = detect(module, manifest, photo)
        assert len(found) == len(expected) == 300
        assert share_reproduced(expected, found, best=300) >= 0.97  # near-ties swap a few queries
        assert 90 in found.classes
        names = dict(zip(theirs.class_id, theirs.data["class_name"], strict=True))
        assert names == {slot: manifest.classes.get(slot, "") for slot in names}
    smoothed = detect(module, manifest.model_copy(update={"antialias": True}), photo)
    assert share_reproduced(expected, smoothed, best=300) < 0.5  # so even a slightly wrong resize would show


def test_a_fine_tuned_checkpoint_brings_its_class_names(tmp_path):
    checkpoint(tmp_path / "best.pth", favourite=0, num_classes=3, class_names=["nut", "bolt", "washer"])
    _, manifest = load(tmp_path / "best.pth")
    assert (manifest.classes, manifest.trained, manifest.size) == ({0: "nut", 1: "bolt", 2: "washer"}, True, (384, 384))


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": {}, "args": Payload()}, tmp_path / "nano.pth")
    with pytest.raises(InputError, match="no pickled code is run"):
        load(tmp_path / "nano.pth")
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def tensors():
    """Of a nano with four slots, trained at 256 px."""
    detector = rfdetr.RFDETRNano(pretrain_weights=None, device="cpu", num_classes=3, resolution=256)
    return detector.model.model.state_dict()


def as_version_1_3(path, tensors, **more):
    arguments = {"pretrain_weights": "rf-detr-nano.pth", "dataset_file": "roboflow", "num_classes": 4}
    arguments |= {"class_names": ["nut", "bolt", "washer"], "resolution": 320} | more
    torch.save({"model": tensors, "args": argparse.Namespace(**arguments)}, path)
    return path


def test_an_old_checkpoint_counts_from_one_and_keeps_its_resolution(tmp_path, tensors):
    _, manifest = load(as_version_1_3(tmp_path / "best.pth", tensors))
    assert (manifest.classes, manifest.size) == ({1: "nut", 2: "bolt", 3: "washer"}, (320, 320))
    (tmp_path / "best.pth.yaml").write_text("classes: [nut, bolt, washer]")
    assert load(tmp_path / "best.pth")[1].classes == {0: "nut", 1: "bolt", 2: "washer"}


def test_a_stripped_checkpoint_shows_its_resolution_in_its_tensors(tmp_path, tensors):
    stored = {"model": tensors, "model_name": "RFDETRNano", "rfdetr_version": "1.8.0"}
    torch.save(stored | {"args": {"class_names": ["nut", "bolt", "washer"]}}, tmp_path / "best.pth")
    _, manifest = load(tmp_path / "best.pth")
    assert (manifest.classes[0], manifest.size) == ("nut", (256, 256))


def test_missing_tensors_are_refused(tmp_path, tensors):
    some = {name: tensor for name, tensor in tensors.items() if not name.startswith("bbox_embed.layers.0")}
    with pytest.raises(InputError, match=r"lacks 2 of its model's tensors, such as bbox_embed\.layers\.0"):
        load(as_version_1_3(tmp_path / "best.pth", some))


@pytest.mark.skipif(bool(importlib.util.find_spec("peft")), reason="needs peft to be absent")
def test_a_lora_checkpoint_asks_for_peft_and_not_for_a_licence(tmp_path, tensors):
    wrapped = {
        name.replace("backbone.0.encoder.", "backbone.0.encoder.base_model.model."): tensor
        for name, tensor in tensors.items()
    }
    with pytest.raises(UnavailableError, match="peft") as refusal:
        load(as_version_1_3(tmp_path / "best.pth", wrapped))
    assert "licence" not in str(refusal.value)
