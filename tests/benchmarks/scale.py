"""How the accuracy pass scales with images and with workers. Run on a quiet machine.

python -m tests.benchmarks.scale COCO_FOLDER [overhead] [images] [workers]
"""

import contextlib
import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

import workbench as wb
from workbench.datasets.dataset import open_dataset
from workbench.measure.score import AccuracyPass
from workbench.sweeps.dry_run import export_to
from workbench.sweeps.lab import connected
from workbench.sweeps.settings import Settings


def repeated(coco, count, folder):
    """The validation photos again and again, under new ids."""
    source = json.loads((coco / "annotations/instances_val2017.json").read_bytes())
    images = [source["images"][index % len(source["images"])] for index in range(count)]
    boxes = [
        box | {"image_id": index}
        for index, image in enumerate(images)
        for box in source["annotations"]
        if box["image_id"] == image["id"]
    ]
    folder.mkdir()
    (folder / "images").symlink_to(coco.resolve() / "val2017")
    images = [image | {"id": index} for index, image in enumerate(images)]
    (folder / "annotations.json").write_text(json.dumps(source | {"images": images, "annotations": boxes}))
    return open_dataset(folder)


def exported(model, folder):
    [(variant, _)] = export_to(Settings(models=model, runtimes="onnxruntime"), folder / "exports")
    return variant.state.artifact


def accuracy_pass(artifact, dataset, folder, cluster=None):
    """From a cold process and an empty cache: seconds of detecting and of scoring, and the AP."""
    with connected(Settings(cluster=cluster)) as (machines, _), empty_cache():
        job = AccuracyPass(artifact, "onnxruntime", machines.hosts, dataset, {})
        started = time.perf_counter()
        detections = job.detections(machines, "Detecting", 3600)
        detected = time.perf_counter()
        ap = job.score(detections, folder).metrics["ap"]
        return detected - started, time.perf_counter() - detected, ap


@contextlib.contextmanager
def empty_cache():
    with tempfile.TemporaryDirectory() as cache:
        before = os.environ.copy()
        os.environ["WORKBENCH_CACHE"] = cache
        yield
        os.environ.clear()
        os.environ.update(before)


def overhead(coco, folder):
    dataset = repeated(coco, 500, folder / "data")
    detecting, scoring, _ = accuracy_pass(exported("detr-r50@480", folder), dataset, folder)
    inference = 500 * wb.time_runners(wb.Runner("detr-r50@480")).latency_ms[0] / 1000
    print(f"500 images: inference {inference:.1f} s, pass {detecting:.1f} s ({detecting / inference:.3f}), ", end="")
    print(f"with scoring {detecting + scoring:.1f} s ({(detecting + scoring) / inference:.3f})")


def images(coco, folder):
    import torch

    from tests.tiny import to_onnx
    from workbench.datasets.classes import COCO_CLASSES
    from workbench.device.schema.manifest import Manifest, manifest_path

    class Tiny(torch.nn.Linear):
        """300 detections of all classes for each photo, as RF-DETR gives."""

        def forward(self, image):
            rows = super().forward(image.reshape(1, 300, 16))
            return rows[..., :4].sigmoid(), rows[..., 4:]

    path = to_onnx(Tiny(16, 95), folder / "tiny.onnx", torch.rand(1, 3, 40, 40))
    Manifest(size=40, decoder="sigmoid", classes=COCO_CLASSES).save(manifest_path(path))
    seconds = {}
    for count in (500, 5000):
        repeated(coco, count, folder / str(count))
        flags = ["--models", path, "--data", folder / str(count), "--out", folder / f"out{count}", "--time-budget", "1"]
        with empty_cache():
            started, peak = time.perf_counter(), 0
            sweep = psutil.Popen([sys.executable, "-m", "workbench", "run", *flags])
            while sweep.poll() is None:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, sum(each.memory_info().rss for each in [sweep, *sweep.children(recursive=True)]))
                time.sleep(0.2)
            seconds[count] = time.perf_counter() - started
        assert sweep.returncode == 0
        print(f"{count} images: {seconds[count]:.1f} s, all processes together at most {peak / 1e9:.2f} GB")
    print(f"5,000 over 500: {seconds[5000] / seconds[500]:.1f}")


def workers(coco, folder):
    from tests.loopback import dask_cluster

    artifact, dataset = exported("detr-r50@320", folder), repeated(coco, 200, folder / "data")
    seconds = {}
    for label, count in (("one worker", 1), ("two workers", 2), ("two, one killed", 2)):
        with dask_cluster(folder, ["local"] * count) as cluster:
            if "killed" in label:
                threading.Thread(target=cluster.kill_when_busy, args=(0, seconds["two workers"] / 2)).start()
            seconds[label], _, ap = accuracy_pass(artifact, dataset, folder, cluster.address)
        print(f"{label}: {seconds[label]:.1f} s, throughput {seconds['one worker'] / seconds[label]:.2f}, AP {ap:.4f}")


if __name__ == "__main__":
    for name in sys.argv[2:] or ["overhead", "images", "workers"]:
        with tempfile.TemporaryDirectory() as scratch:
            globals()[name](Path(sys.argv[1]), Path(scratch))
