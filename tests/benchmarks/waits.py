"""How long users wait, here and in a checkout of an earlier release. Each side starts from an empty cache.

python -m tests.benchmarks.waits OUT EARLIER_CHECKOUT SHARED [sweep] [report] [auto] [quickstart] [detr] [tests]

Run it on a quiet machine. SHARED holds `yolo` and `coco`. Times that OUT holds already are not taken again.
"""

import compileall
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from workbench.device.system.host import this_cpu

HERE = Path(__file__).parents[2]
YOLO = "--data {shared}/yolo/data.yaml --runtimes onnxruntime,executorch,openvino --precisions fp32,int8 --out {out}"
COMMANDS = {
    "sweep": "workbench run --models {shared}/yolo/yolo11n.onnx@128+160 " + YOLO,
    "report": "workbench report {out}",  # on what the earlier release's `sweep` stored
    "auto": "workbench run --models {shared}/yolo/yolo11n.onnx@auto --min-fps 200 " + YOLO,
    "quickstart": "workbench run {as_in_the_makefile} --out {out}",
    "detr": "workbench run --models detr-r50@auto --data {shared}/coco --runtimes onnxruntime,openvino "
    "--precisions fp32,int8 --max-ap-loss 1 --ap-tolerance 0 --min-fps 4 --out {out}",
    "tests": "pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder",
}


def seconds(name, checkout, folder, shared):
    if not (kept := folder / f"{name}.json").exists():
        out, cache = folder / name, folder / f"{name}-cache"
        for leftover in (out, cache):
            shutil.rmtree(leftover, ignore_errors=True)
        if name == "report":
            shutil.copytree(folder.with_name("earlier") / "sweep", out)
        flags = (checkout / "Makefile").read_text().partition("workbench run")[2].partition("--out")[0]
        words = COMMANDS[name].format(shared=shared, out=out, as_in_the_makefile=flags).split()
        environment = os.environ | {"PYTHONPATH": str(checkout), "WORKBENCH_CACHE": str(cache)}
        compileall.compile_dir(checkout / "workbench", quiet=1)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"{name}.log").open("w") as log:
            started = time.perf_counter()
            command = [sys.executable, "-m", *words]
            subprocess.run(command, cwd=checkout, env=environment, stdout=log, stderr=log, check=True)
        kept.write_text(json.dumps(time.perf_counter() - started))
    return json.loads(kept.read_text())


def winner(folder):
    if not (path := folder / "verdict.json").exists() or not (
        best := json.loads(path.read_text())["verdicts"][0]["best"]
    ):
        return ""
    return ", {model} on {runtime} in {precision} at {ap:.1f} AP".format(**best)


if __name__ == "__main__":
    out, earlier, shared = (Path(each).resolve() for each in sys.argv[1:4])
    print(this_cpu().name)
    for name in sys.argv[4:] or COMMANDS:
        sides = {"earlier": earlier, "now": HERE}
        times = {side: seconds(name, checkout, out / side, shared) for side, checkout in sides.items()}
        figures = "; ".join(f"{side} {times[side]:.1f} s{winner(out / side / name)}" for side in sides)
        print(f"{name}: {times['now'] / times['earlier']:.2f} ({figures})", flush=True)
