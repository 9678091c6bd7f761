"""Do AP intervals cover the truth, and what do they cost?

python tests/benchmarks/ap_intervals.py [coverage] [speed]
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import cpuinfo
import numpy as np

from workbench.coco.bootstrap import difference, interval, resample, weighted_ap
from workbench.coco.dataset import open_dataset
from workbench.coco.scores import ClassMatches, Matches, evaluate

WIDTH, HEIGHT = 640, 480
POPULATION, DRAWS = 3000, 200


def random_boxes(random, count):
    sizes = (np.exp(random.normal(4.1, 0.9, (count, 1))) * random.uniform(0.7, 1.4, (count, 2))).clip(4, 400)
    return np.column_stack([random.random((count, 2)) * ([WIDTH, HEIGHT] - sizes), sizes])


def synthetic_dataset(photos, classes):
    """Like COCO: about 7 objects of 3 classes a photo, a few common classes and many rare ones."""
    random = np.random.default_rng(0)
    shares = 1 / np.arange(1, classes + 1) ** 0.8
    annotations = [
        {"image_id": photo, "category_id": int(category), "bbox": box}
        for photo in range(photos)
        for category in random.choice(classes, 1 + random.poisson(2), p=shares / shares.sum())
        for box in random_boxes(random, random.geometric(0.42)).tolist()
    ]
    content = {
        "images": [{"id": photo, "width": WIDTH, "height": HEIGHT} for photo in range(photos)],
        "categories": [{"id": category, "name": f"class {category}"} for category in range(classes)],
        "annotations": annotations,
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "synthetic.json")
        path.write_text(json.dumps(content))
        return open_dataset(path, photos=False)


def synthetic_detections(dataset, each, blur=1.0, confusion=0.0):
    """A detector that is worse on small objects, in some classes and on some photos. False alarms fill it up.

    `confusion` raises the scores of false alarms, and spreads them over classes that are not in the photo.
    """
    random = np.random.default_rng(1)
    class_trouble = random.lognormal(0, 0.3, len(dataset.classes))
    detections = []
    for index in range(len(dataset.photos)):
        truths = dataset.boxes(index)
        sizes, classes = truths[:, 2:4], truths[:, 4]
        trouble = blur * random.lognormal(0, 0.3) * class_trouble[classes.astype(int)] * (0.035 + 1.5 / sizes.mean(1))
        boxes = truths[:, :4] + random.normal(0, 1, (len(truths), 4)) * trouble[:, None] * np.tile(sizes, 2)
        found = np.column_stack([boxes, random.normal(3 - 20 * trouble, 1.3), classes])[random.random(len(boxes)) > 0.1]
        alarms = max(0, each - len(found))
        anything = random.integers(len(dataset.classes), size=alarms)
        confused = np.where(random.random(alarms) < 0.7 - 0.35 * confusion, random.choice(classes, alarms), anything)
        wrong = np.column_stack([random_boxes(random, alarms), random.normal(confusion - 1.5, 1.3, alarms), confused])
        detections.append(np.vstack([found, wrong]))
    return detections


def subset(matches, chosen):
    """The matches of some photos. Photos are matched one by one, so this equals scoring them anew."""
    position = np.full(matches.photos, -1)
    position[chosen] = range(len(chosen))
    classes = []
    for each in matches.classes:
        photo, objects = position[each.photo], position[each.objects]
        kept = np.flatnonzero(photo >= 0)
        if (objects >= 0).any():
            outcomes = each.score[kept], each.hit[:, kept], each.counted[:, kept]
            classes.append(ClassMatches(photo[kept], *outcomes, objects[objects >= 0]))
    return Matches(matches.dataset_key, len(chosen), classes)


def coverage():
    print("| Set | Photos | Whole set's AP | Mean AP of a draw | Covered | Mean width | Bootstrap percentiles cover |")
    for name, classes, photos, confusion in [
        ("80 classes", 80, 50, 0),
        ("3 classes", 3, 50, 0),
        ("3 classes", 3, 10, 0),
        ("80 classes, many confident false alarms", 80, 50, 1),
    ]:
        dataset = synthetic_dataset(POPULATION, classes)
        whole = evaluate(dataset, synthetic_detections(dataset, 20, confusion=confusion))
        truth = whole.metrics["ap"]
        random = np.random.default_rng(2)
        draws = [random.choice(POPULATION, photos, replace=False) for _ in range(DRAWS)]
        samples = [subset(whole.matches, chosen) for chosen in draws]
        rows = [resample(sample) for sample in samples]
        bounds = np.array([interval(row) for row in rows])
        repeats = random.multinomial(photos, np.full(photos, 1 / photos), 200).T.astype(float)
        plain = np.array([np.nanpercentile(weighted_ap(sample, repeats), [2.5, 97.5]) for sample in samples])
        print(
            f"| {name} | {photos} | {truth:.1f} | {np.mean([row.ap for row in rows]):.1f} "
            f"| {covered(bounds, truth):.1%} | {np.diff(bounds).mean():.1f} | {covered(plain, truth):.1%} |"
        )
        if photos == 50 and not confusion:
            worse = evaluate(dataset, synthetic_detections(dataset, 20, blur=1.15))
            gap = truth - worse.metrics["ap"]
            rivals = [resample(subset(worse.matches, chosen)) for chosen in draws]
            paired = np.array([difference(row, rival)[1:] for row, rival in zip(rows, rivals, strict=True)])
            print(
                f"| {name}, paired difference | {photos} | {gap:.1f} "
                f"| {np.mean([row.ap - rival.ap for row, rival in zip(rows, rivals, strict=True)]):.1f} "
                f"| {covered(paired, gap):.1%} | {np.diff(paired).mean():.1f} | |"
            )


def covered(bounds, truth):
    return np.mean((bounds[:, 0] <= truth) & (truth <= bounds[:, 1]))


def speed():
    print("| Photos, 300 detections each | Scoring | 1,000 resamples | Peak memory of the process |")
    for photos in (129, 500, 5000):
        dataset = synthetic_dataset(photos, 80)
        detections = synthetic_detections(dataset, 300)
        start = time.perf_counter()
        matches = evaluate(dataset, detections).matches
        scored = time.perf_counter()
        interval(resample(matches))
        end = time.perf_counter()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"| {photos:,} | {scored - start:.1f} s | {end - scored:.1f} s | {peak / 1e9:.2f} GB |")


if __name__ == "__main__":
    print(cpuinfo.get_cpu_info()["brand_raw"])
    for name in sys.argv[1:] or ["speed", "coverage"]:
        {"coverage": coverage, "speed": speed}[name]()
