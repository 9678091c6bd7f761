"""The estimate against pycocotools, on a made-up detector with enough objects for AP to be steady."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from workbench.datasets.dataset import Photo, open_dataset
from workbench.export.int8.drift import reference_of
from workbench.processing.boxes import Detections
from workbench.scoring.scores import evaluate

PHOTOS, OBJECTS = 150, 12
SAME = {0: 0, 1: 1, 2: 2}


def jittered(found, spread, random):
    return Detections(found.boxes + random.normal(0, spread, found.boxes.shape), found.scores, found.classes)


@pytest.fixture(scope="module")
def world(blobs_data):
    random, truths, found = np.random.default_rng(0), [], []
    boxes = np.array([[200 * index, 0, 100, 100] for index in range(OBJECTS)], float)
    for _ in range(PHOTOS):
        classes, scores = random.integers(0, 3, OBJECTS), random.uniform(0.1, 1, OBJECTS)
        real = random.random(OBJECTS) < scores
        truths.append(np.column_stack([boxes, classes, np.full(OBJECTS, 1e4), np.zeros(OBJECTS)])[real])
        found.append(jittered(Detections(boxes, scores, classes), 8, random))
    photos = tuple(Photo(index, Path(), 2400, 200, "") for index in range(PHOTOS))
    return replace(open_dataset(blobs_data), photos=photos, truths=tuple(truths)), found


def losses(world, changed):
    """Real, expected with labels, and expected without."""
    dataset, found = world
    real = evaluate(dataset, found).metrics["ap"] - evaluate(dataset, changed).metrics["ap"]
    return real, *(reference_of(found, dataset, index).expected_loss(dict(enumerate(changed))) for index in (SAME, {}))


def test_the_float_model_loses_nothing(world):
    assert losses(world, world[1]) == pytest.approx((0, 0, 0), abs=1e-9)


@pytest.mark.parametrize("spread", [2, 4])
def test_box_noise_is_put_on_the_scale_of_real_ap_with_labels_and_without(world, spread):
    random = np.random.default_rng(1)
    real, *expected = losses(world, [jittered(each, spread, random) for each in world[1]])
    assert all(real / 3 < each < real * 2 for each in expected)


def test_a_class_that_vanishes_is_seen(world):
    real, *expected = losses(world, [each[each.classes != 2] for each in world[1]])
    assert all(real / 2 < each < real * 2 for each in expected)


def test_a_flood_of_false_alarms_is_seen(world):
    alarms = [[0, 500, 50, 50, 0.99, slot] for slot in SAME]
    real, *expected = losses(world, [Detections.from_rows(np.vstack([each, alarms])) for each in world[1]])
    assert all(each > real / 2 > 1 for each in expected)


def test_fewer_photos_make_it_more_cautious(world):
    (dataset, found), random = world, np.random.default_rng(2)
    reference, changed = reference_of(found, dataset, SAME), [jittered(each, 2, random) for each in found]
    samples = [dict(enumerate(changed[:count])) for count in (5, PHOTOS)]
    few, many = (reference.expected_loss(each, 0.9) / reference.expected_loss(each) for each in samples)
    assert few > many > 1


def test_a_model_that_finds_nothing_is_blind(world):
    nothing = [each[:0] for each in world[1]]
    for index in (SAME, {}):
        assert reference_of(nothing, world[0], index).is_blind
        assert not reference_of(world[1], world[0], index).is_blind
