import os
import threading
import time

import pytest

from workbench.device.system.host import usable_cores, using_host
from workbench.device.system.worker import Worker, WorkerError
from workbench.device.timing.disturbance import Counters, disturbances, read_counters


@pytest.mark.parametrize(
    "files", [{"cpu.max": "150000 100000"}, {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}]
)
def test_the_default_thread_count_respects_a_quota(tmp_path, files):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_the_default_thread_count_respects_affinity():
    with Worker() as worker:
        worker.call(os.sched_setaffinity, 0, {min(os.sched_getaffinity(0))})
        assert worker.call(usable_cores) == 1


def test_timing_waits_for_other_work_on_the_host():
    events = []

    def time_something():
        with using_host(alone=True):
            events.append("timed")

    with using_host(alone=False):
        (timer := threading.Thread(target=time_something)).start()
        time.sleep(0.3)
        events.append("finished")
    timer.join()
    assert events == ["finished", "timed"]


@pytest.mark.parametrize(
    ("span", "battery", "word"),
    [
        (Counters(10, 5, 0, 0, 0), False, "busy"),
        (Counters(10, 0, 1, 0, 0), False, "steal"),
        (Counters(10, 0, 0, 3, 0), False, "quota"),
        (Counters(10, 0, 0, 0, 1), False, "heat"),
        (Counters(10, 0, 0, 0, 0), True, "battery"),
    ],
)
def test_each_disturbance_has_its_warning(span, battery, word):
    [(_, warning)] = disturbances([span], battery)
    assert word in warning
    assert disturbances([Counters(10, 0.5, 0.05, 0, 0)], False) == disturbances([], False) == []


def test_work_by_another_process_is_counted():
    with Worker() as stranger:
        before = read_counters([os.getpid()])
        stranger.call(exec, "import time\nstart = time.process_time()\nwhile time.process_time() < start + 0.3: pass")
        assert read_counters([os.getpid()]).others_cpu_seconds - before.others_cpu_seconds > 0.2


def test_a_worker_inherits_no_thread_variables(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with Worker() as worker:
        assert worker.call(os.getenv, "OMP_NUM_THREADS") is None


def test_a_worker_survives_an_exception_and_not_its_time_limit():
    with Worker(time_limit=60) as worker:
        with pytest.raises(WorkerError, match="ZeroDivisionError") as failure:
            worker.call(divmod, 1, 0)
        assert "Traceback" in failure.value.log
        worker.time_limit = worker.seconds_used + 0.2
        with pytest.raises(WorkerError, match="time limit"):
            worker.call(time.sleep, 600)
        assert not worker.alive


@pytest.mark.parametrize(
    ("siblings", "capacities", "atoms", "cores"),
    [
        ("0-1 0-1 2-3 2-3", "", "", 2),  # hyperthreads
        ("0-1 0-1 2 3", "", "2-3", 1),  # Intel's hybrid
        ("0 1 2 3", "400 400 900 1024", "", 2),  # big.LITTLE
        ("", "", "", 4),
    ],
)
def test_the_default_thread_count_is_that_of_the_fast_physical_cores(
    tmp_path, monkeypatch, siblings, capacities, atoms, cores
):
    files = {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu, text in enumerate(siblings.split())}
    files |= {f"system/cpu/cpu{cpu}/cpu_capacity": text for cpu, text in enumerate(capacities.split())}
    for name, text in (files | {"cpu_atom/cpus": atoms}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2, 3}, raising=False)
    assert usable_cores(tmp_path, tmp_path) == cores
