"""Fixtures for tests of datasets and of scoring."""

import json

import pytest
from PIL import Image


@pytest.fixture
def content():
    """An annotation file of two photos with a dog each, for a test to spoil."""
    return {
        "images": [{"id": number, "file_name": f"{number}.png", "width": 160, "height": 120} for number in (1, 2)],
        "categories": [{"id": 1, "name": "dog"}],
        "annotations": [
            {"id": 1, "image_id": 1, "category_id": 1, "bbox": [10, 20, 50, 40], "area": 2000, "iscrowd": 0},
            {"id": 2, "image_id": 2, "category_id": 1, "bbox": [60, 30, 70, 60], "area": 4200, "iscrowd": 0},
        ],
    }


@pytest.fixture
def save(tmp_path):
    """Writes JSON, and a photo of its own colour at each of `photos`. Returns the JSON's path."""

    def save(content, name="annotations.json", photos=("1.png", "2.png")):
        for each in (name, *photos):
            (tmp_path / each).parent.mkdir(parents=True, exist_ok=True)
        for shade, photo in enumerate(photos):
            Image.new("RGB", (160, 120), (shade, 0, 0)).save(tmp_path / photo)
        (tmp_path / name).write_text(json.dumps(content))
        return tmp_path / name

    return save


@pytest.fixture
def crowded():
    """Makes seeded annotations and predictions with crowds, all sizes, empty photos and a class without boxes."""

    def crowded(random, photos=12):
        ids = (random.permutation(photos) + 1).tolist()
        annotations, predictions = [], []
        for image_id in ids:
            for _ in range(random.integers(6)):
                box = [*random.uniform(0, 300, 2), *random.uniform(8, 170, 2)]
                own = {"image_id": image_id, "category_id": int(random.choice([1, 1, 1, 5, 5, 9]))}
                crowd, area = int(random.random() < 0.15), 0.7 * box[2] * box[3]
                annotations.append(own | {"id": len(annotations) + 1, "bbox": box, "area": area, "iscrowd": crowd})
                for _ in range(random.integers(3)):
                    near = (box * random.normal(1, 0.04, 4)).tolist()
                    predictions.append(own | {"bbox": near, "score": random.random()})
            for category in random.choice([1, 5, 9, 11], 3).tolist():
                box = random.uniform(5, 200, 4).tolist()
                predictions.append(
                    {"image_id": image_id, "category_id": category, "bbox": box, "score": random.random()}
                )
        content = {
            "images": [{"id": image_id, "width": 640, "height": 480} for image_id in ids],
            "categories": [{"id": category, "name": f"class {category}"} for category in (1, 5, 9, 11)],
            "annotations": annotations,
        }
        return content, predictions

    return crowded


@pytest.fixture
def plain_pycocotools():
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def score(content, predictions):
        truth = COCO()
        truth.dataset = json.loads(json.dumps(content)) | {"info": {}}
        truth.createIndex()
        scored = COCOeval(truth, truth.loadRes([dict(each) for each in predictions]), "bbox")
        scored.evaluate()
        scored.accumulate()
        scored.summarize()
        return [100 * value if value >= 0 else None for value in scored.stats]

    return score
