"""Does loading ten times as many label files take at most 12 times the time and memory?

python tests/benchmarks/labels.py
"""

import io
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import cpuinfo
import numpy as np
from PIL import Image

from workbench.datasets.dataset import open_dataset

BOXES = 7  # In a photo, as in COCO.


def write(folder, layout, count):
    random = np.random.default_rng(0)
    photo = io.BytesIO()
    Image.new("RGB", (64, 64)).save(photo, "JPEG")
    (folder / "images").mkdir()
    (folder / "labels").mkdir()
    if layout == "YOLO":
        (folder / "data.yaml").write_text(f"val: images\nnames: {list(range(BOXES))}")
    for number in range(count):
        (folder / f"images/{number}.jpg").write_bytes(photo.getvalue())
        boxes = enumerate(random.uniform(0.2, 0.5, (BOXES, 4)).round(6))
        if layout == "YOLO":
            text = "".join(f"{name} {x} {y} {width} {height}\n" for name, (x, y, width, height) in boxes)
            (folder / f"labels/{number}.txt").write_text(text)
        else:
            box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
            objects = [
                f"<object><name>{name}</name>{box.format(*at * 60 + (0, 0, 30, 30))}</object>" for name, at in boxes
            ]
            (folder / f"labels/{number}.xml").write_text(f"<annotation>{''.join(objects)}</annotation>")


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def load(folder, count):
    """CPU seconds, and the bytes that loading adds to the process's peak."""
    start, before = time.process_time(), peak()
    dataset = open_dataset(folder)
    assert sum(map(len, dataset.truths)) == BOXES * count
    return time.process_time() - start, peak() - before


if __name__ == "__main__":
    print(cpuinfo.get_cpu_info()["brand_raw"])
    print("| Layout | 5,000 files | 50,000 files | Ratio of CPU time | Ratio of memory |")
    for layout in sys.argv[1:] or ["YOLO", "VOC"]:
        results = []
        for count in (5_000, 50_000):
            with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
                write(Path(folder), layout, count)
                results.append(pool.apply(load, (folder, count)))
        costs = [f"{seconds:.1f} s, {memory / 1e6:.0f} MB" for seconds, memory in results]
        print("|", " | ".join([layout, *costs, *(f"{ratio:.1f}" for ratio in np.divide(*results[::-1]))]), "|")
