"""A Dask cluster on this machine, started as the docs say."""

import contextlib
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass

import distributed
import psutil


@dataclass
class Running:
    address: str
    workers: list

    def kill_when_busy(self, index, after=0.5):
        """`kill -9` a worker once it has started on a task."""
        worker = psutil.Process(self.workers[index].pid)
        while not any("workbench.device.system.child" in child.cmdline() for child in worker.children(recursive=True)):
            time.sleep(0.05)
        time.sleep(after)
        kill_tree(worker.pid)
        return True


def kill_tree(pid):
    with contextlib.suppress(psutil.Error):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()


@contextlib.contextmanager
def dask_cluster(folder, hosts):
    dask, file = [sys.executable, "-m", "dask"], folder / "scheduler.json"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file]
    quiet = {"stderr": subprocess.DEVNULL, "cwd": folder}
    processes = [subprocess.Popen([*dask, "scheduler", "--port", "0", *local], **quiet)]
    try:
        for name in hosts:
            own = {"WORKBENCH_HOST": name, "WORKBENCH_CACHE": str(folder / name)}
            processes.append(
                subprocess.Popen([*dask, "worker", "--nthreads", "1", *local], env=os.environ | own, **quiet)
            )
        with distributed.Client(scheduler_file=str(file), timeout=60) as client:
            client.wait_for_workers(len(hosts), timeout=60)
        yield Running(json.loads(file.read_text())["address"], processes[1:])
    finally:
        for process in processes:
            kill_tree(process.pid)
            process.wait()
        file.unlink(missing_ok=True)
