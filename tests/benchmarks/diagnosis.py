"""Finding out why an AP is low.

python -m tests.benchmarks.diagnosis setup FILE SIZE DATA PHOTOS    the manifest's check, on 20 draws of so many
python -m tests.benchmarks.diagnosis doubt FILE SIZE DATA...        all that puts an AP in doubt, on each dataset
python -m tests.benchmarks.diagnosis cost FILE SIZE DATA            the seconds that the check takes
python -m tests.benchmarks.diagnosis thresholds FILE SIZE DATA OTHER_DATA    a folder shipped for a precision of 0.9
"""

import hashlib
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

import workbench as wb
from tests.scoring.test_mistakes import reached
from tests.tiny import opened
from workbench.device.detector import Detector
from workbench.device.shipped.detector import ShippedDetector
from workbench.device.system.host import describe_host
from workbench.measure import setup_trials
from workbench.measure.score import AccuracyPass
from workbench.models.spec import IMAGENET

PLAIN = {"mean": (0, 0, 0), "std": (1, 1, 1)}
DRAWS = 20


def setup(artifact, data, photos):
    dataset, right, outputs = wb.open_dataset(data), artifact.manifest, {}
    run = Detector.load(artifact, "onnxruntime", 2).run

    def remembered(inputs):
        """The draws share their photos, so each input runs once."""
        if (key := hashlib.sha1(inputs[0][..., ::4, ::4].round(3)).digest()) not in outputs:
            outputs[key] = run(inputs)
        return outputs[key]

    faults = {"right": {}, "channels": {"channels": "bgr"}, "scale": {"scale": 1}}
    faults["mean and std"] = PLAIN if any(right.mean) else IMAGENET
    with mock.patch.object(Detector, "load", lambda own, *_: Detector(own.manifest, remembered)):
        for name, fault in faults.items():
            own = artifact.model_copy(update={"manifest": right.model_copy(update=fault)})
            remedy = {field: right.processing()[field] for field in fault}
            lines = [f"`{field}: {setup_trials._as_typed(value)}`" for field, value in remedy.items()]
            found = []
            for seed in range(DRAWS):
                draw = np.random.default_rng(seed).permutation(len(dataset.photos))[: int(photos)]
                notices = setup_trials.check_setup(own, "onnxruntime", 2, dataset.part(sorted(draw.tolist())), {})
                found.append(" ".join(notice.text for each in notices for notice in each))
            exact = [
                text
                for text in found
                if text and all(line in text for line in lines) and text.count("`") == 2 * len(lines)
            ]
            ap = (
                setup_trials._Trials(own, "onnxruntime", 2, dataset, {})
                .scores([own.manifest], len(dataset.photos))[0]
                .ap
            )
            print(
                f"{name}: {ap:.1f} AP. Alarms: {sum(map(bool, found))} of {DRAWS}, with just the remedy: {len(exact)}"
            )
            print(*[f"  {text}\n" for text in found if text and text not in exact][:2], end="", flush=True)


def doubt(artifact, *datasets):
    detector, alarms = Detector.load(artifact, "onnxruntime", 1), 0
    for data in datasets:
        dataset = wb.open_dataset(data)
        notices, _ = setup_trials.check_setup(artifact, "onnxruntime", 1, dataset, {})
        with tempfile.TemporaryDirectory() as scratch:
            job = AccuracyPass(artifact, "onnxruntime", [describe_host()], dataset, {})
            accuracy = job.score([detector(photo.path) for photo in dataset.photos], Path(scratch))
        texts = [notice.text for notice in notices + accuracy.notices if notice.bars_shipping]
        alarms += bool(texts)
        print(f"{data}: {accuracy.metrics['ap']:.1f} AP", *texts, flush=True)
    print(f"In doubt: {alarms} of {len(datasets)}")


def cost(artifact, data):
    dataset, started = wb.open_dataset(data), time.perf_counter()
    notices = setup_trials.check_setup(artifact, "onnxruntime", 2, dataset, {})
    print(f"{time.perf_counter() - started:.1f} s: {notices}")


def thresholds(artifact, data, other):
    with tempfile.TemporaryDirectory() as scratch:
        model = f"{artifact.path}@{artifact.manifest.size[0]}"
        runs = wb.sweep(model, runtimes="onnxruntime", data=data, time_budget=0.1, profile=False, out=f"{scratch}/out")
        detector = ShippedDetector(wb.ship(runs, f"{scratch}/deploy", min_precision=0.9))
        for folder in (data, other):
            print(folder, {name: f"{each['precision']:.3f}" for name, each in reached(detector, Path(folder)).items()})


if __name__ == "__main__":
    part, file, side, *rest = sys.argv[1:]
    parts = {"setup": setup, "doubt": doubt, "cost": cost, "thresholds": thresholds}
    parts[part](opened(Path(file), size=(int(side),) * 2), *rest)
