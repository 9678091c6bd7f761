"""One rival's turn in frames.py: prints its median milliseconds for each kind of input, as JSON.

python frames_turn.py SHIPPED_FOLDER|MODEL.onnx PHOTOS THREADS

It imports nothing of this checkout, because a shipped folder brings its own `workbench`.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

THRESHOLD, PASSES = 0.25, 3


def shipped(folder, threads, inside):
    """A function for each kind of input. The seconds of each call of the model are added to `inside`."""
    sys.path.insert(0, str(folder))
    from detect import Detector

    from workbench.runtimes import RUNTIMES

    detector = Detector(threshold=THRESHOLD, threads=threads)
    session = RUNTIMES[detector.row.record.runtime].session_class()
    execute = session.execute
    session.execute = lambda self: inside.append(seconds(execute, self))
    return {"a JPEG": detector, "a BGR frame": lambda frame: detector(frame[..., ::-1]), "an RGB array": detector}


def ultralytics(model, threads):
    import onnxruntime
    from ultralytics import YOLO, settings

    settings.update(sync=False)  # its usage statistics
    onnxruntime.disable_telemetry_events()
    options, session = onnxruntime.SessionOptions(), onnxruntime.InferenceSession
    options.intra_op_num_threads = threads  # which `predict` has no argument for
    onnxruntime.InferenceSession = lambda path, _, **more: session(path, options, **more)
    yolo = YOLO(model, task="detect")

    def predict(photo):
        return yolo.predict(photo, imgsz=(544, 960), conf=THRESHOLD, device="cpu", verbose=False)[0].boxes

    return {"a JPEG": predict, "a BGR frame": predict}


def seconds(function, argument):
    started = time.perf_counter()
    function(argument)
    return time.perf_counter() - started


if __name__ == "__main__":
    rival, paths, threads = Path(sys.argv[1]), sorted(Path(sys.argv[2]).glob("*.jpg")), int(sys.argv[3])
    arrays, inside, figures = [np.array(Image.open(path)) for path in paths], [], {}
    photos = {"a JPEG": paths, "a BGR frame": [array[..., ::-1].copy() for array in arrays], "an RGB array": arrays}
    for kind, detect in (shipped(rival, threads, inside) if rival.is_dir() else ultralytics(rival, threads)).items():
        figures["boxes"] = sum(len(detect(photo)) for photo in photos[kind])  # which also warms it up
        inside.clear()
        whole = [seconds(detect, photo) for photo in photos[kind] * (1 if kind == "a JPEG" else PASSES)]
        figures[kind] = 1000 * np.median(whole)
    if inside:  # of the RGB arrays, which come last
        figures |= {"model": 1000 * np.median(inside), "outside": 1000 * np.median(np.subtract(whole, inside))}
    print(json.dumps(figures))
