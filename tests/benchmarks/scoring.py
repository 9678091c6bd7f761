"""What does all that follows inference cost, here and in a checkout of another commit?

python tests/benchmarks/scoring.py [CHECKOUT] [--photos 5000] [--rows 1]

`git worktree add /tmp/release d336483` makes such a checkout. Each side runs `AccuracyPass.score` in a process of its
own, on the same synthetic photos with 300 detections each. `--photos 60 --rows 12` is a small sweep.
The costs of mistakes differ from d336483's, which counted all 300 and not a photo's best 100.
"""

import argparse
import contextlib
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import cpuinfo
import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

CLASSES, DETECTIONS = 80, 300


def write_case(folder, photos):
    """Labels with some crowds, and detections as (photos, DETECTIONS, 6) rows, best first."""
    from ap_intervals import synthetic_detections, synthetic_labels

    from workbench.datasets.dataset import open_dataset

    content = synthetic_labels(photos, CLASSES)
    path = folder / "labels.json"
    path.write_text(json.dumps(content))
    rows = np.array([np.asarray(each) for each in synthetic_detections(open_dataset(path, photos=False), DETECTIONS)])
    rows[..., 2:4] = rows[..., 2:4].clip(min=0)
    rows[..., 4] = 1 / (1 + np.exp(-rows[..., 4]))
    np.save(folder / "rows.npy", np.array([each[np.argsort(-each[:, 4])] for each in rows], np.float32))
    for number, each in enumerate(content["annotations"], start=1):
        each |= {"id": number, "area": each["bbox"][2] * each["bbox"][3], "iscrowd": int(number % 80 == 0)}
    path.write_text(json.dumps(content | {"info": {}}))


def score(folder, rows):
    """With whichever checkout is on the path. Its first row pays for what scoring imports late."""
    from workbench.datasets.dataset import open_dataset

    # The module that scores has the types too, wherever a commit defines them.
    side = import_module(
        "workbench.measure.accuracy_pass" if find_spec("workbench.measure.accuracy_pass") else "workbench.measure.score"
    )

    dataset = open_dataset(folder / "labels.json", photos=False)
    manifest = side.Manifest(size=640, decoder="sigmoid", classes=dataset.classes)
    artifact = side.ArtifactFile(sha256="", size_bytes=0, manifest=manifest, path=Path("model.onnx"))
    detections = [
        side.Detections(each[:, :4], each[:, 4], each[:, 5].astype(int)) for each in np.load(folder / "rows.npy")
    ]
    job = side.AccuracyPass(artifact, "onnxruntime", [], dataset, {})
    started, cpu_started = time.perf_counter(), time.process_time()
    for _ in range(rows):
        accuracy = job.score(detections, folder)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"seconds": seconds, "cpu": cpu_seconds, "peak": peak, **accuracy.model_dump(mode="json")}))


def scored_by(checkout, folder, rows):
    own = {"PYTHONPATH": str(checkout.resolve()), "WORKBENCH_CACHE": str(folder), "WORKBENCH_LOCKS": str(folder)}
    command = [sys.executable, __file__, "--score", folder, "--rows", str(rows)]
    side = SimpleNamespace(**json.loads(subprocess.check_output(command, env=os.environ | own)))
    print(f"| {checkout} | {side.seconds:.2f} s | {side.cpu:.2f} s | {side.peak / 1e9:.2f} GB |", flush=True)
    return side


def plain_pycocotools(folder):
    """The 12 metrics, NaN where there is no object. A class at a time, since all at once take gigabytes."""
    rows = np.load(folder / "rows.npy").astype(float)
    results = np.column_stack([np.arange(len(rows)).repeat(DETECTIONS), rows.reshape(-1, 6)])
    parts = []
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(folder / "labels.json")
        for category in range(CLASSES):
            scorer = COCOeval(truth, truth.loadRes(results[results[:, -1] == category]), "bbox")
            scorer.params.catIds = [category]
            scorer.evaluate()
            scorer.accumulate()
            parts.append(scorer.eval)
        scorer.eval = {
            "precision": np.concatenate([part["precision"] for part in parts], axis=2),
            "recall": np.concatenate([part["recall"] for part in parts], axis=1),
        }
        scorer.summarize()
    return np.where(scorer.stats >= 0, 100 * scorer.stats, np.nan)


def largest_difference(one, other):
    return np.abs(np.nan_to_num(np.array(list(one), float), nan=-1) - np.nan_to_num(list(other), nan=-1)).max()


def compare(checkout, folder, photos, rows):
    print(f"{cpuinfo.get_cpu_info()['brand_raw']}. Rows: {rows}. Photos: {photos:,}.")
    # In another process, since a child's peak of memory starts from its parent's.
    subprocess.run([sys.executable, __file__, "--write", folder, "--photos", str(photos)], check=True)
    print("| Checkout | Time | CPU time | Peak memory of the process |")
    ours = scored_by(Path(__file__).resolve().parents[2], folder, rows)
    if checkout:
        theirs = scored_by(checkout, folder, rows)
        print(f"Ratio: {ours.seconds / theirs.seconds:.3f}, and {ours.cpu / theirs.cpu:.3f} of the CPU time")
        for name, values in {
            "resampled APs": lambda side: side.resamples["values"],
            "optimism": lambda side: [side.resamples["optimism"]],
            "costs of mistakes": lambda side: side.errors["costs"].values(),
        }.items():
            print(f"Largest difference in the {name}: {largest_difference(values(ours), values(theirs)):.2g}")
    difference = largest_difference(ours.metrics.values(), plain_pycocotools(folder))
    print(f"Largest difference of the 12 metrics from pycocotools, at {ours.metrics['ap']:.1f} AP: {difference:.2g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("checkout", nargs="?", type=Path)
    parser.add_argument("--photos", type=int, default=5000)
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--score", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write:
        write_case(arguments.write, arguments.photos)
    elif arguments.score:
        score(arguments.score, arguments.rows)
    elif arguments.checkout and not (arguments.checkout / "workbench").is_dir():
        parser.error(f"{arguments.checkout} is no checkout of this project.")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(arguments.checkout, Path(scratch), arguments.photos, arguments.rows)
