"""The six kinds of mistake, and thresholds for each class."""

import json
import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from tests.invented import record, saved
from tests.test_commands import invoke
from tests.tiny import ON_ONNX_RUNTIME
from workbench.device.shipped.detector import ShippedDetector
from workbench.processing.boxes import Detections
from workbench.scoring.mistakes import HIT, KINDS, confusions, costs, sort_mistakes


def test_each_kind_is_told_from_the_others():
    labels = np.array([[x, 0, 10, 10, 0, 100, 0] for x in (0, 100, 200, 300)], float)
    boxes = [[0, 0, 10, 10], [1, 0, 10, 10], [100, 0, 10, 10], [206, 0, 10, 10], [306, 0, 10, 10], [50, 50, 5, 5]]
    found = sort_mistakes(
        labels, Detections(np.array(boxes, float), np.linspace(1, 0.5, 6), np.array([0, 0, 1, 0, 1, 0]))
    )
    assert found.kinds.tolist() == [HIT, *map(KINDS.index, ["duplicate", "class", "box", "both", "background"])]
    assert found.missed.tolist() == [False, False, False, True]


def test_the_costs_are_tidecvs(shared):
    dataset = wb.open_dataset(shared / "coco")
    coco = json.loads(next((shared / "coco").glob("annotations/*val2017.json")).read_text())
    slots = {each["id"]: dataset.classes.index(each["name"]) for each in coco["categories"]}
    predictions, detections = json.loads((shared / "reference/detr-r50-480.predictions.json").read_text()), []
    for photo in dataset.photos:
        own = [each for each in predictions if each["image_id"] == int(photo.path.stem)]
        columns = [np.array([each[name] for each in own]) for name in ("bbox", "score")]
        detections.append(Detections(*columns, np.array([slots[each["category_id"]] for each in own])))
    found = costs(dataset, detections)
    assert list(found.values()) == pytest.approx([5.65, 9.03, 0.86, 0.27, 1.90, 6.72], abs=0.3)


def costs_of(path, *photos):
    """Each photo's detections are rows of a box, a score and a class."""
    return costs(wb.open_dataset(path), list(map(Detections.from_rows, photos)))


def test_only_a_photos_best_hundred_count_as_in_tide(content, save):
    alarms = [[150, 110, 5, 5, 0.5, 0]] * 100
    costs = costs_of(save(content), [[10, 20, 50, 40, 0.9, 0]], [*alarms, [60, 30, 70, 60, 0.1, 0]])
    assert (costs["background"], costs["missed"]) == (0, pytest.approx(49.5, abs=0.01))


@pytest.mark.parametrize(("alarms", "cost"), [([], 50), ([[150, 110, 5, 5, 0.5, 1]], 0)])
def test_a_wholly_missed_class_costs_what_it_does_in_tide(content, save, alarms, cost):
    content["categories"].append({"id": 2, "name": "cat"})
    content["annotations"][1]["category_id"] = 2
    assert costs_of(save(content), [[10, 20, 50, 40, 0.9, 0]], alarms)["missed"] == pytest.approx(cost)


def test_a_model_that_finds_nothing_loses_all_by_missing(content, save):
    assert costs_of(save(content), [], [])["missed"] == 100


def test_confusions_are_counted_by_true_and_predicted_class(content, save):
    content["categories"].append({"id": 2, "name": "cat"})
    photos = [[[10, 20, 50, 40, 0.9, 1], [150, 110, 5, 5, 0.5, 1]], [[60, 30, 70, 60, 0.8, 1]]]
    found = confusions(wb.open_dataset(save(content)), list(map(Detections.from_rows, photos)))
    assert [dict(each) for each in found] == [{"category": "dog", "predicted": "cat", "count": 2}]


def test_photos_without_objects_or_classes_cost_nothing(content, save):
    assert set(costs_of(save(content | {"annotations": []}), [[10, 20, 50, 40, 0.9, 0]], []).values()) == {0}
    assert set(costs_of(save(content | {"annotations": [], "categories": []}), [], []).values()) == {0}


def test_older_records_say_that_they_lack_them(tmp_path):
    runs = wb.load(saved(tmp_path, record("old", 10, 30)))
    for function in (wb.errors, wb.error_costs):
        with pytest.raises(wb.InputError, match="earlier release"):
            function(runs)


@pytest.fixture(scope="module")
def shapes(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    subprocess.run([sys.executable, shared / "yolo/generate.py", folder / "data", "150", "1"], check=True)
    wb.sweep(f"{shared}/yolo/yolo11n.onnx@128", data=folder / "data", out=folder / "out", **ON_ONNX_RUNTIME)
    return folder


def test_the_mistakes_add_up_to_the_rows_precision(shapes):
    row = wb.load(shapes / "out").iloc[0]
    mistakes, hits = wb.errors(row), row.threshold_recall * wb.class_ap(row).objects.sum()
    assert list(mistakes) == ["file_name", "kind", "category", "predicted", "score", "bbox"]
    assert hits / (hits + (mistakes.kind != "missed").sum()) == pytest.approx(row.threshold_precision, abs=1e-3)
    assert wb.error_costs(row).kind.tolist() == list(KINDS)
    page = wb.report(shapes / "out", photos=2, out=shapes / "page").read_text()
    assert "Which mistakes cost most?" in page and "Which photos fail?" in page


def reached(detector, folder):
    """Each class's precision and recall, by a matcher that shares no code with the product's."""
    coco, counts = json.loads(next(folder.glob("*.json")).read_text()), {}
    names = {each["id"]: each["name"] for each in coco["categories"]}
    for image in coco["images"]:
        left = [
            (names[each["category_id"]], each["bbox"])
            for each in coco["annotations"]
            if each["image_id"] == image["id"]
        ]
        for name, _ in left:
            counts.setdefault(name, np.zeros(3))[2] += 1
        for found in detector(folder / image["file_name"]):
            overlap, label = max(
                ((iou(found["bbox"], each[1]), each) for each in left if each[0] == found["category"]),
                default=(0, None),
            )
            counts.setdefault(found["category"], np.zeros(3))[:2] += overlap >= 0.5, 1
            if overlap >= 0.5:
                left.remove(label)
    return {
        name: {"precision": hits / kept, "recall": hits / objects} for name, (hits, kept, objects) in counts.items()
    }


def iou(one, other):
    width, height = (
        max(0, min(one[at] + one[at + 2], other[at] + other[at + 2]) - max(one[at], other[at])) for at in (0, 1)
    )
    return width * height / (one[2] * one[3] + other[2] * other[3] - width * height)


@pytest.mark.parametrize(("measure", "target"), [("precision", 0.9), ("recall", 0.6)])
def test_a_shipped_folder_reaches_its_target_in_each_class(shapes, tmp_path, measure, target):
    assert invoke("ship", shapes / "out", f"--min-{measure}", target, "--out", tmp_path / "deploy").exit_code == 0
    detector = ShippedDetector(tmp_path / "deploy")
    assert len(set(detector.thresholds.values())) == 3
    assert all(target <= each[measure] < target + 0.1 for each in reached(detector, shapes / "data").values())
    assert wb.threshold_curve(wb.load(shapes / "out"), by_class=True).category.nunique() == 3


def test_a_class_that_cannot_reach_its_target_is_named(shapes, tmp_path):
    assert "reaches only" in invoke("ship", shapes / "out", "--min-recall", 1, "--out", tmp_path / "deploy").stderr
