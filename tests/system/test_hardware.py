"""Other machines, from files and tables written as their documentation describes them."""

import struct
import subprocess
import sys

import pytest

from workbench.device.system import host
from workbench.device.system.worker import Worker
from workbench.device.timing.disturbance import is_slowed_by_heat


def written(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 1000, "memory.current": 700, "memory.stat": "anon 400\ninactive_file 300"},
        {"memory/memory.limit_in_bytes": 1000, "memory/memory.usage_in_bytes": 400},
    ],
)
def test_a_containers_memory_limit_counts(tmp_path, files):
    assert host.usable_memory(written(tmp_path, files)) == (1000, 600)


def test_without_a_limit_the_memory_is_the_machines(tmp_path):
    assert host.usable_memory(written(tmp_path, {"memory.max": "max"})).total > 1e9


@pytest.mark.parametrize(
    ("levels", "cores"), [([("Performance", 12), ("Efficiency", 4)], 12), ([("Super", 6), ("Performance", 12)], 18)]
)
def test_a_mac_uses_every_core_but_its_efficiency_ones(levels, cores):
    lines = [f"hw.perflevel{at}.physicalcpu: {n}\nhw.perflevel{at}.name: {name}" for at, (name, n) in enumerate(levels)]
    assert host.fast_cores_of_mac("\n".join(["hw.ncpu: 99", *lines])) == cores


def test_a_mac_keeps_its_identity_on_another_network(monkeypatch):
    monkeypatch.setattr(host.platform, "system", lambda: "Darwin")
    monkeypatch.setattr(host, "MAC_PLATFORM", ["echo", '  "IOPlatformUUID" = "0A-1B"'])
    assert host.machine_id() == "0A-1B"


def test_windows_counts_performance_cores_once():
    threads = [(0, 1), (0, 1), (2, 1), (2, 1), (4, 0), (5, 0), (6, 0)]
    rows = [
        struct.pack("<IIIHBBBBB13x", 32, 0, 256 + at, 0, at, core, 0, 0, rank)
        for at, (core, rank) in enumerate(threads)
    ]
    assert host.fast_cores_of_windows(b"".join(rows)) == 2


@pytest.mark.parametrize(("flags", "slowed"), [("0x0", False), ("0xe0000", False), ("0x60006", True)])
def test_a_raspberry_pi_says_that_it_throttles(tmp_path, monkeypatch, flags, slowed):
    written(tmp_path, {"vcgencmd": f"#!/bin/sh\necho throttled={flags}"}).joinpath("vcgencmd").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert is_slowed_by_heat(tmp_path) == slowed


@pytest.mark.parametrize(("kind", "slowed"), [("cpufreq-cpu0", True), ("pwm-fan", False)])
def test_another_board_says_so_through_its_cooling(tmp_path, kind, slowed):
    files = {"cooling_device0/type": kind, "cooling_device0/cur_state": 2}
    assert is_slowed_by_heat(written(tmp_path, files)) == slowed


def test_what_a_worker_launches_counts_as_its_own():
    with Worker() as worker:
        worker.hold(subprocess.Popen, [sys.executable, "-c", "import time; time.sleep(60)"])
        assert len(worker.processes()) == 2
