"""This machine as a record names it."""

import os
import platform

from workbench.runtimes import RUNTIMES
from workbench.schema.format import FORMATS
from workbench.system.hardware import machine_id, usable_cores, usable_memory
from workbench.system.host import MODEL_LIBRARIES, Host, library_versions, this_cpu
from workbench.system.storage import key_of

LIBRARIES = ["detector-workbench", *(runtime.library for runtime in RUNTIMES.values())]
LIBRARIES += [*(library for each in FORMATS.values() for library in each.libraries), *MODEL_LIBRARIES, "pycocotools"]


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
