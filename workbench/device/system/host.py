"""The machine that measures: what it is, and whose turn it is to use it."""

import contextlib
import functools
import importlib.metadata
import itertools
import os
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cpuinfo
import filelock
import psutil
from pydantic import BaseModel

from workbench.device.schema.format import FORMATS
from workbench.device.system.hardware import machine_id, usable_cores, usable_memory
from workbench.device.system.progress import say_once
from workbench.device.system.storage import cache_dir, key_of, open_shared_lock, read_checked, write_text
from workbench.runtimes import RUNTIMES

MODEL_LIBRARIES = ["torch", "torchvision", "transformers", "timm", "rfdetr", "rfdetr-plus"]
MODEL_LIBRARIES += ["numpy", "pillow", "opencv-python-headless"]
LIBRARIES = ["detector-workbench", *(runtime.library for runtime in RUNTIMES.values())]
LIBRARIES += [*(library for each in FORMATS.values() for library in each.libraries), *MODEL_LIBRARIES, "hotcoco"]
# The instruction sets that decide which kernels run, spelt without underscores.
KERNEL_FEATURES = {"avx2", "fma", "avx512f", "avx512vnni", "avxvnni", "avx512bf16", "amxint8", "amxbf16"}
KERNEL_FEATURES |= {"asimd", "asimddp", "i8mm", "bf16", "sve", "sve2", "sme"}


class Cpu(BaseModel):
    name: str
    architecture: str
    features: list[str]

    @property
    def kind(self) -> str:
        """CPUs of one kind run the same kernels, and so compute the same numbers."""
        return key_of(self.model_dump())


class Host(BaseModel):
    name: str
    cpu: Cpu
    cores: int
    memory_gb: float
    system: str
    versions: dict[str, str]


@functools.cache
def library_versions(*libraries: str) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in libraries:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return versions


@functools.cache
def this_cpu() -> Cpu:
    # Asking takes over a second, and the answer holds until the next boot.
    path = cache_dir() / "host" / f"cpu-{key_of(platform.node(), round(psutil.boot_time()))}.json"
    if (cpu := read_checked(Cpu, path)) is None:
        info = cpuinfo.get_cpu_info()
        features = {flag.replace("_", "") for flag in info.get("flags", [])} & KERNEL_FEATURES
        name = info.get("brand_raw") or platform.processor() or platform.machine()
        cpu = Cpu(name=name, architecture=platform.machine(), features=sorted(features))
        write_text(path, cpu.model_dump_json())
    return cpu


def describe_host() -> Host:
    cpu = this_cpu()
    # Reports get passed around, so the machine's own name appears only as a digest.
    name = os.environ.get("WORKBENCH_HOST") or f"{cpu.name} {key_of(machine_id(), cpu.kind, length=4)}"
    return Host(
        name=name,
        cpu=cpu,
        cores=usable_cores(),
        memory_gb=round(usable_memory().total / 1e9, 1),
        system=f"{platform.system()} {platform.machine()}",
        versions=library_versions(*LIBRARIES),
    )


@contextlib.contextmanager
def using_host(*, alone: bool) -> Iterator[None]:
    """Wait for the machine: timing has it alone, and other heavy work shares it. Never nest these."""
    # Not in the cache or TMPDIR, which differ between users who share the same cores.
    shared = os.environ.get("WORKBENCH_LOCKS") or ("/tmp" if os.name == "posix" else tempfile.gettempdir())
    (folder := Path(shared) / "detector-workbench-lock").mkdir(parents=True, exist_ok=True)
    (folder / "host").touch()
    with contextlib.suppress(PermissionError):  # only the first user can, and has
        folder.chmod(0o777)
        (folder / "host").chmod(0o666)
    with contextlib.closing(open_shared_lock(folder / "host")) as lock:
        acquire = lock.acquire_write if alone else lock.acquire_read
        for seconds in itertools.count(1):
            with contextlib.suppress(filelock.Timeout):
                acquire(timeout=1)  # short waits, so that Ctrl-C gets through
                break
            if seconds == 2:
                say_once("Waiting for another sweep on this machine, so that neither disturbs the other's timing.")
        yield
