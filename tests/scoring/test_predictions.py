import pytest

from workbench.device.system.errors import InputError
from workbench.scoring.predictions import score_file


@pytest.fixture
def score(content, save):
    """AP and the notes, for the true boxes with a change to each."""

    def score(*changes, **options):
        found = [each | {"score": 0.9} | change for each, change in zip(content["annotations"], changes, strict=False)]
        metrics, notes = score_file(save(found, "found.json"), save(content), **options)
        return round(metrics["ap"]), " ".join(notes[1:])

    return score


def test_a_file_name_decides_the_photo(content, score):
    content["images"][0]["file_name"], content["images"][1]["file_name"] = "day/1.png", "night/1.png"
    day, night = {"file_name": "C:\\photos\\Day\\1.png"}, {"file_name": "/photos/night/1.png"}
    assert score(day | {"image_id": None}, night | {"image_id": None}) == (100, "")
    assert score(day | {"image_id": 2}, night | {"image_id": 7})[0] == 100
    assert score({"file_name": "1.png"}, {"file_name": "1.png"}) == (100, "")
    assert "their image_id was used" in score({"file_name": "a.png"}, {"file_name": "b.png"})[1]
    with pytest.raises(InputError, match=r"2 photos that '1\.png' could be"):
        score({"file_name": "1.png", "image_id": None})
    with pytest.raises(InputError, match=r"prediction 2: .* no photo called '3\.png'"):
        score(day, {"file_name": "3.png"})


def test_a_name_stands_in_for_a_category_id(score):
    dog, puppy = ({"category_id": None, "category": name} for name in ("Dog", "puppy"))
    assert score(dog, puppy, class_map={"puppy": "dog", "absent": "dog"}) == (100, "")
    ap, notes = score(dog, puppy)
    assert (ap, "1 predictions are left out" in notes, "puppy" in notes) == (50, True, True)


def test_a_single_cls_models_predictions_count_for_every_class(content, score):
    content["categories"].append({"id": 99, "name": "hen"})
    content["annotations"][1]["category_id"] = 99
    ap, notes = score(*[{"category_id": None, "category": "item"}] * 2)
    assert (ap, "merged into one" in notes) == (100, True)


def test_partial_empty_and_dropped_predictions_get_a_note(content, score):
    assert "cover 1 of the 2 photos" in score({})[1]
    assert "add --images 1" in score({})[1]
    assert score({}, images=1) == (100, "")
    assert "0 predictions" in score()[1]
    content["categories"].append({"id": 0, "name": "dog"})
    assert "2 predictions are left out" in score({"category_id": 0}, {"category_id": 0})[1]


def test_classes_that_are_numbered_differently(content, score):
    content["categories"] = [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}]
    content["annotations"] += [each | {"bbox": [100, 5, 9, 9]} for each in content["annotations"]]
    assert "4 of the 4 objects that were located have another class" in score(*[{"category_id": 0}] * 4)[1]
    ap, notes = score(*[{"category_id": 2}] * 4)
    assert (ap, "taken to count from 1" in notes) == (100, True)


def test_max_detections(content, score):
    boxes = [[x, y, 6, 6] for x in range(0, 150, 10) for y in range(0, 100, 10)]
    content["annotations"] = [content["annotations"][0] | {"bbox": box} for box in boxes]
    ap, notes = score(*[{}] * 150)
    assert (ap, "(--max-detections) to 150" in notes) == (66, True)
    assert score(*[{}] * 150, max_detections=150) == (100, "")
    assert score(*[{}] * 150, max_detections=5)[0] == 4
