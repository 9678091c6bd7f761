import math

import numpy as np
import pytest

from workbench.datasets.dataset import open_dataset
from workbench.device.schema.accuracy import Resamples
from workbench.device.system.errors import InputError
from workbench.scoring import bootstrap
from workbench.scoring.bootstrap import difference, interval, resample, weighted_ap
from workbench.scoring.predictions import read_predictions
from workbench.scoring.scores import evaluate


@pytest.fixture
def scored(save):
    def scored(content, predictions, images=None):
        dataset = open_dataset(save(content, photos=[]), images, photos=False)
        return evaluate(dataset, read_predictions(save(predictions, "predictions.json", []), dataset, {})[0])

    return scored


def one_object_each(classes):
    """A photo for each entry of `classes`, with one object of that class."""
    return {
        "images": [{"id": photo} for photo in range(len(classes))],
        "categories": [{"id": each, "name": str(each)} for each in set(classes)],
        "annotations": [
            {"image_id": photo, "category_id": each, "bbox": [0, 0, 50, 50]} for photo, each in enumerate(classes)
        ],
    }


@pytest.mark.parametrize("seed", range(8))
def test_weights_equal_physically_duplicated_photos(crowded, scored, plain_pycocotools, monkeypatch, seed):
    monkeypatch.setattr(bootstrap, "ALARMS_AT_ONCE", 4)
    random = np.random.default_rng(seed)
    content, predictions = crowded(random)
    ids = [image["id"] for image in content["images"]]
    draws = random.integers(len(ids), size=(3, len(ids)))

    def copied(entries, draw):
        copies = [
            each | {"image_id": new} for new, old in enumerate(draw) for each in entries if each["image_id"] == ids[old]
        ]
        return [each | {"id": number} for number, each in enumerate(copies, start=1)]

    images = [{"id": new} for new in range(len(ids))]
    expected = [
        plain_pycocotools(
            content | {"images": images, "annotations": copied(content["annotations"], draw)}, copied(predictions, draw)
        )[0]
        for draw in draws
    ]
    weights = np.array([np.bincount(draw, minlength=len(ids)) for draw in draws], np.float32).T
    assert weighted_ap(scored(content, predictions).matches, weights) == pytest.approx(expected, abs=1e-9)


def test_resamples_are_small_repeatable_and_hold_the_ap(crowded, scored):
    evaluation = scored(*crowded(np.random.default_rng(0), photos=40))
    first = resample(evaluation.matches)
    stored = first.model_dump_json()
    low, high = interval(first)
    assert first.ap == pytest.approx(evaluation.metrics["ap"])
    assert 0 < low < first.ap < high < 100
    assert len(stored) < 11_000
    assert difference(Resamples.model_validate_json(stored), resample(evaluation.matches)) == (0, 0, 0)


@pytest.mark.parametrize("classes", [[0] * 100, list(range(100))], ids=["one class", "a class for each photo"])
def test_the_width_is_that_of_a_binomial_where_ap_is_a_share(scored, classes):
    content = one_object_each(classes)
    half_found = [each | {"score": 0.9} for each in content["annotations"][::2]]
    low, high = interval(resample(scored(content, half_found).matches))
    assert (low, high) == pytest.approx((50 - 9.9, 50 + 9.9), abs=1.2)


def test_the_interval_reaches_the_ap_that_small_classes_overstate(scored):
    # One false alarm for each hit, with like scores: a large class has an AP of 50, and a class of one about 70.
    random = np.random.default_rng(0)
    content = one_object_each(list(range(100)))
    alarms = [each | {"image_id": (each["image_id"] + 1) % 100} for each in content["annotations"]]
    resamples = resample(
        scored(content, [each | {"score": random.random()} for each in content["annotations"] + alarms]).matches, 200
    )
    low, high = interval(resamples)
    assert resamples.ap > 70
    assert 40 < low < 52
    assert high >= resamples.ap


def test_pairing_finds_a_difference_that_the_intervals_hide(scored):
    content = one_object_each([0] * 100)
    found = [each | {"score": 0.9} for each in content["annotations"]]
    a, b = (resample(scored(content, found[:count]).matches) for count in (60, 50))
    estimate, low, high = difference(a, b)
    assert interval(a)[0] < interval(b)[1]
    assert 0 < low < estimate == pytest.approx(10, abs=0.2)
    assert difference(b, a) == pytest.approx((-estimate, -high, -low))
    with pytest.raises(InputError, match="same photos"):
        difference(a, resample(scored(content, found, images=99).matches))


def test_a_tiny_change_gives_a_tiny_interval(crowded, scored):
    content, predictions = crowded(np.random.default_rng(1), photos=40)
    extra = predictions[0] | {"bbox": [500, 400, 9, 9], "score": 0.05}
    a, b = (resample(scored(content, each).matches, 200) for each in (predictions, [*predictions, extra]))
    assert difference(a, b) == pytest.approx((0, 0, 0), abs=0.1)


def test_too_little_to_go_on(content, scored):
    found = [each | {"score": 0.9} for each in content["annotations"]]
    one_photo = resample(scored(content, found, images=1).matches)
    assert interval(one_photo) == (0, 100)
    assert difference(one_photo, resample(scored(content, [], images=1).matches)) == (100, -100, 100)
    assert interval(resample(scored(content, []).matches)) == (0, 0)
    no_boxes = Resamples.model_validate_json(
        resample(scored(content | {"annotations": []}, found).matches).model_dump_json()
    )
    assert all(map(math.isnan, (*interval(no_boxes), *difference(no_boxes, no_boxes))))


def test_classes_that_are_crowded_and_hard_are_not_taken_for_optimism(scored):
    # More photos would change no class's AP: 100 for each of the lone objects, and 0 for the crowds.
    content = one_object_each(list(range(40)))
    found = [each | {"score": 0.9} for each in content["annotations"][:20]]
    content["annotations"] += content["annotations"][20:] * 9
    resamples = resample(scored(content, found).matches, 10)
    assert (resamples.ap, resamples.optimism) == pytest.approx((50, 0))


def test_real_detections_on_fifty_photos(shared):
    dataset = open_dataset(shared / "coco", 50, photos=False)
    found = read_predictions(shared / "reference/detr-r50-480.predictions.json", dataset, {})[0]
    resamples = resample(evaluate(dataset, found).matches)
    low, high = interval(resamples)
    assert 2.2 < resamples.optimism < 5.5  # What 50 photos add to the AP of RF-DETR's sizes, as published.
    assert low < resamples.ap < high <= low + 20


def test_a_stored_optimism_of_the_first_method_keeps_its_interval_and_hides_no_difference():
    fields = {"dataset_key": "", "photos": 50, "labelled_photos": 50}
    old = Resamples(**fields, ap=40, optimism=10, values=[36, 44])
    new = Resamples(**fields, ap=38, optimism=4, values=[34, 42], method=bootstrap.METHOD)
    assert interval(old) == pytest.approx((30 - 8.04, 35 + 8.04), abs=0.01)
    assert difference(old, new) == (2, 2, 2)
