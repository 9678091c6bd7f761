"""From a 1080p frame to boxes, with an int8 .pte at 2 threads, over release d336483 and Ultralytics. On Linux.

python -m tests.benchmarks.frames OUT YOLO BEFORE [--ultralytics PYTHON]

YOLO is a folder with yolo11n.onnx and frames.py, and BEFORE a checkout of d336483. Ultralytics is AGPL, so PYTHON is
that of a scratch environment. OUT keeps the frames and the shipped folders, which are made again if their code changes.
The rivals take turns, each in a fresh process. A figure is the median of the turns, with the lowest and the highest.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import timeit
from collections import defaultdict
from pathlib import Path

import av
import numpy as np
import torch

from workbench.device.system.host import this_cpu
from workbench.device.system.storage import PACKAGE, file_sha256, key_of
from workbench.processing.inputs import resize
from workbench.processing.photos import read_photo

THREADS, VIDEO_FRAMES = 2, 150
TURN = Path(__file__).with_name("frames_turn.py")
SHIPMENTS = {
    "frame": ("544x960", "executorch", "int8"),
    "square": ("640", "executorch", "int8"),
    "square-onnx": ("640", "onnxruntime", "fp32"),
}
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def make_data(out, yolo):
    for seed, (name, count) in enumerate({"scored": 12, "calibration": 8}.items()):
        if not (out / name).exists():
            subprocess.run([sys.executable, yolo / "frames.py", out / name, str(count), str(seed)], check=True)
    if (out / "clip.mp4").exists():
        return
    scene = read_photo(out / "scored/0.jpg")
    with av.open(partial := out / "partial.mp4", "w") as file:
        stream = file.add_stream("libx264", 30, {"preset": "veryfast"}, width=1920, height=1080, bit_rate=8_000_000)
        for number in range(VIDEO_FRAMES):  # a camera that pans
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, 4 * number, 1))))
        file.mux(stream.encode())
    partial.rename(out / "clip.mp4")


def shipped(checkout, place, name, yolo):
    code = key_of([file_sha256(file) for file in sorted(checkout.glob("workbench/**/*.py"))], length=8)
    if (folder := place / f"{name}-{code}").exists():
        return folder

    def workbench(*words):
        environment = ENVIRONMENT | {"WORKBENCH_CACHE": str(place / "cache")}
        subprocess.run([sys.executable, "-m", "workbench", *map(str, words)], cwd=checkout, env=environment, check=True)

    (size, runtime, precision), results = SHIPMENTS[name], f"{folder}-results"
    asked = ["--models", f"{yolo}/yolo11n.onnx@{size}", "--runtimes", runtime, "--precisions", precision]
    asked += ["--data", place.parent / "scored/annotations.json", "--threads", THREADS]
    asked += ["--calibration", place.parent / "calibration"] if precision == "int8" else []
    workbench("run", *asked, "--time-budget", 0.001, "--no-profile", "--out", results)
    workbench("ship", results, "--runtime", runtime, "--precision", precision, "--out", folder)
    return folder


def turn(python, rival, out):
    settings = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(out)}
    printed = subprocess.check_output([python, TURN, rival, out / "scored", str(THREADS)], env=ENVIRONMENT | settings)
    return json.loads(printed.splitlines()[-1])


def video_turn(folder, out):
    command = [sys.executable, folder / "detect.py", out / "clip.mp4", "--threads", str(THREADS)]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=ENVIRONMENT) as process:
        moments = [time.perf_counter() for _ in process.stdout]
    assert (process.returncode, len(moments)) == (0, VIDEO_FRAMES)
    return {"video": 1000 * (time.perf_counter() - started), "video frame": 1000 * np.diff(moments).mean()}


def antialiasing(photo):
    """On one thread. Returns each one's times, and how many levels apart their pixels are."""
    torch.set_num_threads(1)
    ours, batch = np.empty((480, 480, 3), np.uint8), torch.from_numpy(photo).permute(2, 0, 1)[None]

    def with_torch():
        return torch.nn.functional.interpolate(batch, (480, 480), mode="bilinear", antialias=True)

    rivals = [lambda: resize(photo, ours, antialias=True), with_torch]
    turns = [[1000 * np.median(timeit.repeat(rival, number=1, repeat=10)) for rival in rivals] for _ in range(20)]
    return *np.transpose(turns), np.abs(with_torch()[0].permute(1, 2, 0).numpy().astype(int) - ours)


def show(title, ours, theirs):
    ratios = np.divide(ours, theirs)
    figure = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
    print(f"| {title} | {figure} | {np.median(ours):.1f} over {np.median(theirs):.1f} |")


def main(out, yolo, before, ultralytics, turns):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    make_data(out, yolo)
    rivals = {"before": shipped(before, out / "before", "frame", yolo)}
    rivals |= {name: shipped(PACKAGE.parent, out / "now", name, yolo) for name in SHIPMENTS}
    rivals |= {"ultralytics": yolo / "yolo11n.onnx"} if ultralytics else {}
    ms = defaultdict(list)
    for number in range(turns):
        for name, rival in list(rivals.items())[:: -1 if number % 2 else 1]:
            times = turn(ultralytics if name == "ultralytics" else sys.executable, rival, out)
            times |= video_turn(rival, out) if name in ("before", "frame") else {}
            for kind, value in times.items():
                ms[name, kind].append(value)

    cpu = this_cpu()
    print(f"{cpu.name} ({', '.join(cpu.features)}), {len(os.sched_getaffinity(0))} cores, {turns} turns.")
    print("No other kind of CPU was run.\n\n| | Ratio | ms |\n|---|---|---|")
    for kind in ("an RGB array", "a BGR frame", "a JPEG"):
        show(f"`Detector` at 544x960 on {kind}, over d336483's", ms["frame", kind], ms["before", kind])
    for kind in ("a BGR frame", "a JPEG") if ultralytics else ():
        show(f"The same on {kind}, over Ultralytics' `predict`", ms["frame", kind], ms["ultralytics", kind])
    for name, title in {"frame": "The share outside the model", "before": "The same in d336483"}.items():
        show(f"{title}, on an RGB array", ms[name, "outside"], ms[name, "an RGB array"])
    show("The model alone at 640, over ONNX Runtime's fp32", ms["square", "model"], ms["square-onnx", "model"])
    show(f"`detect.py` on {VIDEO_FRAMES} frames of H.264, over d336483's", ms["frame", "video"], ms["before", "video"])
    show("The same for a frame, once started", ms["frame", "video frame"], ms["before", "video frame"])
    ours, theirs, apart = antialiasing(read_photo(out / "scored/0.jpg"))
    show("Antialiasing to 480 px on one thread, over torch's", ours, theirs)
    print(f"\nThose pixels are {apart.mean():.2f} levels from torch's on average, and {apart.max()} at most.")
    found = [f"{name} {ms[name, 'boxes'][0]}" for name in rivals if not name.startswith("square")]
    print(f"Boxes found at a threshold of 0.25: {', '.join(found)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for argument in ("out", "yolo", "before", "--ultralytics"):
        parser.add_argument(argument, type=lambda typed: Path(typed).absolute())
    parser.add_argument("--turns", type=int, default=5)
    main(**vars(parser.parse_args()))
