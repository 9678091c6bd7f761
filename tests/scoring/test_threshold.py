import numpy as np
import pytest
from pycocotools.mask import iou

from workbench.datasets.dataset import open_dataset
from workbench.scoring.predictions import read_predictions
from workbench.scoring.scores import evaluate
from workbench.scoring.threshold import best_threshold, curve


@pytest.fixture
def matches(save):
    def matches(content, predictions):
        dataset = open_dataset(save(content, photos=[]), photos=False)
        return evaluate(dataset, read_predictions(save(predictions, "predictions.json", []), dataset, {})[0]).matches

    return matches


def by_hand(content, predictions, threshold):
    """Precision and recall, from matching only the detections that pass."""
    left = list(content["annotations"])
    hits = alarms = 0
    for found in sorted((each for each in predictions if each["score"] >= threshold), key=lambda each: -each["score"]):
        own = [each for each in left if all(each[key] == found[key] for key in ("image_id", "category_id"))]
        near = [(iou([found["bbox"]], [each["bbox"]], [each["iscrowd"]])[0, 0], each) for each in own]
        near = sorted((pair for pair in near if pair[0] >= 0.5), key=lambda pair: (pair[1]["iscrowd"], -pair[0]))
        if not near:
            alarms += 1
        elif not near[0][1]["iscrowd"]:
            hits += 1
            left.remove(near[0][1])
    return hits / max(1, hits + alarms), hits / sum(not each["iscrowd"] for each in content["annotations"])


@pytest.mark.parametrize(("seed", "digits"), [(0, 1), (1, 2), (2, 9), (3, 9)])
def test_the_threshold_gives_its_precision_and_recall_and_no_other_is_better(crowded, matches, seed, digits):
    content, predictions = crowded(np.random.default_rng(seed))
    predictions = [each | {"score": round(each["score"], digits)} for each in predictions]
    found = matches(content, predictions)
    best = best_threshold(found)
    assert (best.precision, best.recall) == pytest.approx(by_hand(content, predictions, best.value))
    others = [by_hand(content, predictions, each["score"]) for each in predictions]
    assert best.f1 == pytest.approx(max(2 * p * r / (p + r) for p, r in others if r))
    points = curve(found, best)
    assert best.value in points.threshold
    for threshold, *point in list(zip(points.threshold, points.precision, points.recall, strict=True))[::10]:
        assert point == pytest.approx(by_hand(content, predictions, threshold))


def test_few_photos_are_doubted(crowded, matches):
    few, many = (best_threshold(matches(*crowded(np.random.default_rng(0), photos))) for photos in (12, 150))
    assert "too few" in few.doubt
    assert many.doubt is None


def test_nothing_found_has_no_threshold(content, matches):
    nothing = matches(content, [])
    assert (best_threshold(nothing), curve(nothing, None)) == (None, None)
    assert best_threshold(matches(content, [content["annotations"][0] | {"bbox": [0, 0, 4, 4], "score": 1}])) is None
