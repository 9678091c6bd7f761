import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from workbench.datasets.annotations import IGNORED
from workbench.datasets.dataset import open_dataset
from workbench.device.system.errors import InputError
from workbench.processing.boxes import Detections
from workbench.scoring.bootstrap import weighted_ap
from workbench.scoring.predictions import read_predictions
from workbench.scoring.scores import METRICS, evaluate


def score(data, predictions, images=None):
    dataset = open_dataset(data, images, photos=False)
    return evaluate(dataset, read_predictions(predictions, dataset, {})[0])


def perfect(content):
    return [each | {"score": 0.9} for each in content["annotations"]]


@pytest.mark.parametrize("seed", range(8))
def test_all_metrics_equal_plain_pycocotools(save, crowded, plain_pycocotools, capfd, seed):
    content, predictions = crowded(np.random.default_rng(seed))
    predictions += [predictions[0] | {"bbox": [1, 1, 9, 9], "score": 0.5}] * 120  # Past the limit of 100.
    for image in content["images"]:  # Runs of photos with more than 100 false alarms between them.
        predictions += [{"image_id": image["id"], "category_id": 9, "bbox": [1, 1, 40, 40], "score": 0.3}] * 60
    predictions = [each | {"score": round(each["score"], 1)} for each in predictions]  # Ties.
    found = score(save(content), save(predictions, "predictions.json"))
    assert capfd.readouterr() == ("", "")
    assert list(found.metrics.values()) == pytest.approx(plain_pycocotools(content, predictions), abs=1e-9)
    assert "class 11" not in found.by_class
    assert np.mean(list(found.by_class.values())) == pytest.approx(found.metrics["ap"])


def test_scoring_in_threads_loses_nothing_that_is_printed_meanwhile(save, crowded, capsys):
    content, predictions = crowded(np.random.default_rng(0), photos=40)
    dataset = open_dataset(save(content), photos=False)
    detections = read_predictions(save(predictions, "predictions.json"), dataset, {})[0]
    stdout, printed = sys.stdout, 0
    with ThreadPoolExecutor(4) as pool:
        rows = [pool.submit(evaluate, dataset, detections) for _ in range(12)]
        while not all(row.done() for row in rows):
            print(end=".")
            printed += 1
    assert sys.stdout is stdout
    assert capsys.readouterr().out == "." * printed
    assert all(row.result().metrics == rows[0].result().metrics for row in rows)


@pytest.mark.parametrize("cap", [1, 3, 10, 15, 100, 300])
@pytest.mark.parametrize("seed", range(4))
def test_ties_crowds_ignored_objects_and_caps_are_as_in_pycocotools(save, crowded, capfd, cap, seed):
    """Boxes on a coarse grid tie in IoU, and land exactly on the thresholds of IoU and of size."""
    random = np.random.default_rng(seed)

    def boxes(count):
        return 16.0 * np.column_stack([random.integers(3, size=(count, 2)), random.choice([0, 2, 3, 4, 6], (count, 2))])

    dataset = open_dataset(save(crowded(random, photos=6)[0]), photos=False, max_detections=cap)
    truths, detections, labels, results = [], [], [], []
    for photo in dataset.photos:
        own, kinds = boxes(8), random.choice([0, 0, 0, 1, IGNORED], 8)
        truths.append(np.column_stack([own, random.integers(3, size=8), own[:, 2] * own[:, 3], kinds]))
        for *box, index, area, kind in truths[-1].tolist():
            label = {"id": len(labels) + 1, "image_id": photo.id, "category_id": int(index), "bbox": box}
            labels.append(label | {"area": -1 if kind == IGNORED else area, "iscrowd": kind == 1})
        count = random.choice([0, 20, 400])
        rows = np.column_stack([boxes(count), random.random(count).round(1), random.integers(3, size=count)])
        detections.append(Detections.from_rows(rows))
        results += [{"image_id": photo.id, "bbox": r[:4], "score": r[4], "category_id": r[5]} for r in rows.tolist()]
    found = evaluate(replace(dataset, truths=tuple(truths)), detections)
    assert capfd.readouterr() == ("", "")

    truth = COCO()
    images, categories = [{"id": photo.id} for photo in dataset.photos], [{"id": index} for index in range(3)]
    truth.dataset = {"info": {}, "images": images, "categories": categories, "annotations": labels}
    truth.createIndex()
    reference = COCOeval(truth, truth.loadRes(results), "bbox")
    reference.params.maxDets = [1, min(10, cap), cap]
    reference.evaluate()
    reference.accumulate()
    reference.params.maxDets = [1, 10, 100]  # Its summary looks the last one up as 100.
    reference.summarize()
    expected = [100 * value if value >= 0 else None for value in reference.stats]
    assert list(found.metrics.values()) == pytest.approx(expected, abs=1e-9)
    assert weighted_ap(found.matches, np.ones((6, 1), np.float32)) == pytest.approx(expected[:1], abs=1e-9)


@pytest.mark.parametrize(
    ("image_ids", "annotation_ids"),
    [((1, 2), (0, 1)), ((1, 2), (7, 7)), ((0, 2**70), (None, "a")), (("frame_1", 2), (1, 2))],
)
def test_ids_of_any_type_base_or_repetition(content, save, image_ids, annotation_ids):
    for position in range(2):
        content["images"][position]["id"] = image_ids[position]
        content["annotations"][position] |= {"id": annotation_ids[position], "image_id": image_ids[position]}
    assert score(save(content), save(perfect(content), "predictions.json")).metrics["ap"] == pytest.approx(100)


def test_a_photo_without_detections_counts_unless_it_is_outside_the_subset(content, save):
    data, predictions = save(content), perfect(content)
    assert score(data, save(predictions[:1], "first.json")).metrics["ap"] == pytest.approx(100 * 51 / 101)
    predictions[1]["bbox"] = [0, 0, 5, 5]
    assert score(data, save(predictions, "both.json"), images=1).metrics["ap"] == pytest.approx(100)


def test_nothing_found_is_zero_and_nothing_to_find_is_undefined(content, save):
    metrics = score(save(content), save([], "none.json")).metrics
    assert (metrics["ap"], metrics["ap_medium"], metrics["ap_small"]) == (0, 0, None)
    assert score(save(content | {"annotations": []}), save(perfect(content), "p.json")).metrics == dict.fromkeys(
        METRICS
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": "1.png"}, r"prediction 1: .* no image with the id '1.png'"),
        ({"category_id": 0}, "no category with the id 0"),
        ({"score": None}, "score is missing"),
        ({"score": float("nan")}, "finite"),
        ({"bbox": [5, 5, -3, 4]}, "negative"),
        ({"bbox": [0.1, 0.1, 0.3, 0.4]}, "fractions"),
        ({"bbox": [100, 80, 150, 110]}, "corners"),
    ],
)
def test_bad_predictions_are_refused(content, save, change, message):
    with pytest.raises(InputError, match=message):
        score(save(content), save([each | change for each in perfect(content) * 3], "predictions.json"))


def test_scoring_imports_no_scipy():
    code = "import sys, workbench.measure.score; print('scipy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_annotations_are_not_predictions(content, save):
    with pytest.raises(InputError, match="not a COCO results file"):
        score(save(content), save(content))


def test_bad_detections_never_pass_for_a_score(content, save):
    dataset = open_dataset(save(content), 1)
    right = [10, 20, 50, 40, 0.5, 0]
    assert evaluate(dataset, [Detections.from_rows([right, [9, 9, -5, 5, 0.9, 0]])]).metrics["ap"] == pytest.approx(50)
    for detections, message in [
        ([], "for 0 photos"),
        ([Detections.from_rows([[10, 20, 50, np.nan, 0.5, 0]])], "finite"),
        ([Detections.from_rows([[10, 20, 50, 40, 0.5, 1]])], "class index"),
    ]:
        with pytest.raises(ValueError, match=message):
            evaluate(dataset, detections)


@pytest.mark.parametrize("images", [50, 129])
def test_the_reference_scores(shared, images):
    rows = map(json.loads, (shared / "reference/detr-r50.scores.jsonl").read_text().splitlines())
    expected = next(row for row in rows if (row["size"], row["images"]) == (480, images))
    found = score(shared / "coco", shared / "reference/detr-r50-480.predictions.json", images)
    assert found.metrics == pytest.approx({name: expected[name] for name in METRICS}, abs=0.001)


def test_the_shared_cases(shared):
    cases = sorted(shared.glob("datasets/*/expected.json"))
    assert cases
    for case in cases:
        expected = json.loads(case.read_bytes())
        dataset = open_dataset(case.parent / "data", *map(int, expected["args"][1:]))
        found = evaluate(dataset, read_predictions(case.parent / "predictions.json", dataset, {})[0])
        assert found.metrics["ap"] == pytest.approx(expected["ap"], abs=0.001), case
