import json
from collections import defaultdict

import numpy as np
import pytest

from workbench.datasets.classes import COCO_CLASSES
from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.manifest import Manifest
from workbench.measure.contradictions import contradictions
from workbench.processing.boxes import Detections
from workbench.processing.decoders import postprocess

APART = np.array([[8 * index, 0, 8 * index + 6, 6] for index in range(12)], float)
LOGITS = np.random.default_rng(0).normal(0, 3, (12, 3))
SCORES = np.linspace(0.01, 0.9, 12)


def warnings_of(manifest, detections, file="a.onnx"):
    artifact = ArtifactFile(path=file, sha256="", size_bytes=0, manifest=manifest)
    return [notice.text for notice in contradictions(artifact, detections)]


def said(*photos, file="a.onnx", **fields):
    defaults = {"size": 100, "classes": list("abc"), "box_format": "xyxy", "box_units": "pixel"}
    manifest = Manifest(**defaults | {"decoder": "boxes-scores-labels"} | fields)
    return " ".join(warnings_of(manifest, [postprocess(outputs, (100, 100), manifest) for outputs in photos], file))


def test_a_label_beyond_the_list_is_named_however_faint():
    assert "slot 88 (1)" in said([APART, SCORES, np.array([88] + [0] * 11)])
    assert not said([APART, SCORES, np.array([3] + [0] * 11)])  # a faint background


def test_only_confident_detections_in_a_gap_are_named():
    gaps = {"decoder": "sigmoid", "classes": {1: "a", 2: "b"}}
    assert "slot 0" in said([APART, LOGITS], **gaps)
    assert not said([APART, LOGITS - [20, 0, 0]], **gaps)


@pytest.mark.parametrize("decoder", ["sigmoid", "softmax"])
def test_probabilities_read_as_logits(decoder):
    odds = np.exp(LOGITS if decoder == "sigmoid" else np.hstack([LOGITS, np.zeros((12, 1))]))
    assert "probabilities" in said([APART, odds / odds.sum(axis=1, keepdims=True)], decoder=decoder)
    assert not said([APART, np.log(odds)], decoder=decoder)


def test_logits_read_as_probabilities():
    assert "no probabilities" in said([APART, LOGITS], decoder="rows", columns=["box", "scores"])


def test_heaps_of_boxes_ask_for_nms():
    heaps = [np.repeat(APART, 3, axis=0), np.repeat(SCORES, 3), np.zeros(36)]
    assert "nms: true" in said(heaps)
    assert not said(heaps, nms=True)


def test_a_threshold_is_guessed_only_where_the_graph_cannot_be_read():
    photos = [[APART[-count:], SCORES[-count:], np.zeros(count)] for count in (2, 3)]
    assert "baked in" in said(*photos, file="a.pte")
    assert not said(*photos, file="a.onnx")
    assert not said(photos[0], photos[0], file="a.pte")


def test_real_detr_raises_no_alarm_on_any_ten_photos(shared):
    rows = defaultdict(list)
    for found in json.loads((shared / "reference/detr-r50-480.predictions.json").read_bytes()):
        rows[found["image_id"]].append([*found["bbox"], found["score"], found["category_id"]])
    photos = [Detections.from_rows(sorted(each, key=lambda row: -row[4])) for each in rows.values()]
    manifest = Manifest(size=480, decoder="softmax", classes=COCO_CLASSES)
    assert not any(warnings_of(manifest, photos[start : start + 10]) for start in range(len(photos) - 9))
