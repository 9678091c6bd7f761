"""Our processing against rfdetr's own predict(), on the same perturbed weights."""

import argparse
import os

import numpy as np
import pytest
import rfdetr
import torch
from PIL import Image
from skimage import data

from workbench.coco.agreement import share_reproduced
from workbench.models.loading import load_module, perturb
from workbench.models.source import sources_of
from workbench.models.spec import parse_spec
from workbench.processing.decoders import postprocess
from workbench.processing.inputs import preprocess
from workbench.schema.detections import Detections
from workbench.system.errors import InputError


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
        theirs = vendor.predict(Image.fromarray(photo), threshold=0)
        sizes = theirs.xyxy[:, 2:] - theirs.xyxy[:, :2]
        expected = Detections(np.hstack([theirs.xyxy[:, :2], sizes]), theirs.confidence, theirs.class_id)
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
