"""Does a shipped folder give its row's numbers, in a new environment made from its requirements alone?

python -m tests.benchmarks.device ap RESULTS PHOTOS DATA [ship's flags]    detect.py's AP, for each shipped row
python -m tests.benchmarks.device clock RESULTS [ship's flags]             bench.py over `workbench run`, alternating
python -m tests.benchmarks.device arm RESULTS [ship's flags]               the C++ check for aarch64, emulated

These download packages. `arm` needs Debian's g++-aarch64-linux-gnu and qemu-user, and says nothing of Arm's speed.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import numpy as np

import workbench as wb
from tests.devices import on_device
from workbench.analysis.frame import record_of
from workbench.schema import latency
from workbench.shipping.shipment import Shipment

WORKBENCH = [sys.executable, "-m", "workbench"]
PIP = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps"]
TURNS, BUDGET = 20, 1


def environment(deploy):
    venv.create(folder := deploy.with_name("venv"))
    subprocess.run([*PIP, "--python", folder / "bin/python", "-r", deploy / "requirements.txt"], check=True)
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file() and not file.is_symlink())
    has_torch = on_device(folder / "bin/python", "-c", "import torch", check=False).returncode == 0
    print(f"{len(list(folder.rglob('*.dist-info')))} packages, {size / 1e6:.0f} MB, torch imports: {has_torch}")
    return folder / "bin/python"


def ap(deploy, photos, data):
    python, found = environment(deploy), deploy.with_name("found.json")
    for row in Shipment.of(deploy).rows:
        flags = ["--threshold", 0, "--row", row.name, "--check"]
        found.write_text(on_device(python, deploy / "detect.py", *Path(photos).absolute().iterdir(), *flags).stdout)
        scored = json.loads(subprocess.check_output([*WORKBENCH, "score", data, found], stderr=subprocess.DEVNULL))
        print(f"{row.name}: AP {scored['ap']:.3f}, and {row.record.accuracy.metrics['ap']:.3f} in its record")
    if (deploy / "main.cpp").exists():
        maps = on_device(
            python, "-c", "import workbench.runtimes.executorch; print(open('/proc/self/maps').read())", cwd=deploy
        )
        print("CUDA's runtime is loaded from", *set(re.findall(r"\S+libcudart\S+", maps.stdout)))


def clock(deploy):
    """The two cannot take turns call by call, so a neighbour's load falls on one or the other, and moves the median."""
    python, [row], calls = environment(deploy), Shipment.of(deploy).rows, ([], [])
    asked = {"runtimes": row.record.runtime, "threads": row.record.threads, "untrained": True, "profile": False}
    for turn in range(TURNS):
        here = wb.sweep(deploy / row.file, time_budget=BUDGET, out=deploy.with_name(f"here{turn}"), **asked)
        on_device(python, deploy / "bench.py", "--time-budget", BUDGET, "--out", there := deploy.with_name(f"{turn}"))
        for own, runs in zip(calls, (wb.load(there), here), strict=True):
            own.extend(latency.samples(record_of(runs.iloc[0]).timing.processes).ravel())
    for percent in (50, 10):
        ratio = np.percentile(calls[0], percent) / np.percentile(calls[1], percent)
        print(f"bench.py over workbench run, at percentile {percent} of all calls: {ratio:.3f}")


def arm(deploy):
    [wheel] = re.findall(r"executorch==\S+", (deploy / "requirements.txt").read_text())
    site = deploy.with_name("aarch64")
    subprocess.run([*PIP, "--python-platform", "aarch64-manylinux_2_28", "--target", site, wheel], check=True)
    subprocess.run(["make", "CXX=aarch64-linux-gnu-g++", f"EXECUTORCH={site / 'executorch'}"], cwd=deploy, check=True)
    emulator = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]
    for line in re.findall(r"^make && (.*)", (deploy / "README.md").read_text(), re.MULTILINE):
        print(line, flush=True)
        subprocess.run([*emulator, *shlex.split(line), "0"], cwd=deploy, check=True)  # no timed calls


if __name__ == "__main__":
    name, results, *rest = sys.argv[1:]
    own = 2 if name == "ap" else 0
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run([*WORKBENCH, "ship", results, "--out", f"{scratch}/deploy", *rest[own:]], check=True)
        {"ap": ap, "clock": clock, "arm": arm}[name](Path(scratch, "deploy"), *rest[:own])
