"""Step 6, with `device`: time the finished rows there too."""

from dataclasses import replace
from pathlib import Path

from workbench.analysis.standing import with_standing
from workbench.analysis.wording import counted
from workbench.device.schema.results_folder import ResultsFolder
from workbench.device.schema.row import Row
from workbench.device.system.errors import KEPT, InputError, SweepError
from workbench.device.system.progress import say
from workbench.device.system.storage import key_of
from workbench.device.timing.side_by_side import METHOD
from workbench.processing.photos import PhotoFile
from workbench.runtimes import RUNTIMES
from workbench.shipping.copies import NO_FILE
from workbench.shipping.device import bench_on_device, prepare_device
from workbench.shipping.ssh import DeviceError
from workbench.sweeps.settings import check_row_count
from workbench.sweeps.step1_plan import Plan


def with_device(plan: Plan) -> Plan:
    """Before the long work, make sure that the device can run what the plan asks for."""
    if not (name := plan.settings.device):
        return plan
    if any(host.name == name for host in plan.hosts):
        raise InputError(f"WORKBENCH_HOST calls this machine {name}, which is the device's name.")
    asked = [RUNTIMES[runtime] for runtime in plan.settings.runtimes]
    if not (libraries := [each.library for each in asked if each.format.inspector]):
        raise InputError(f"{NO_FILE} Choose other runtimes for `device`.")
    if len(libraries) < len(asked):
        say(f"{NO_FILE} Its rows are not timed on {name}.")
    device = prepare_device(name, [library for library in libraries if library in plan.hosts[0].versions])
    check_row_count(len(plan.variants) * len(plan.threads(device)))
    say(f"{name} has {counted(device.cores, 'usable core')}: {device.cpu.name}.")
    return replace(plan, device=device)


def time_on_device(records: list[Row], plan: Plan, photo: PhotoFile, folder: ResultsFolder) -> list[Row]:
    """The device's rows, saved. Those that the same command has timed there are kept."""
    settings, device = plan.settings, plan.device
    ready = [record for record in records if record.status == "ok" and RUNTIMES[record.runtime].format.inspector]
    if not (device and ready):
        return []
    ready, threads = list({record.id[:3]: record for record in ready}.values()), plan.threads(device)
    sent = [record.model_dump(include={"model", "runtime", "artifact", "accuracy"}) for record in ready]
    runtimes = sorted({device.versions.get(RUNTIMES[record.runtime].library, "") for record in ready})
    key = key_of(METHOD, device.cpu.kind, runtimes, sent, threads, photo.sha256, settings.time_budget)
    there = {"host": device, "on_device": True, "command": settings.command(), "timing": None, "profile": None}
    wanted = [record.model_copy(update=there | {"threads": count}) for record in ready for count in threads]
    timed = [old for row in wanted for old in folder.earlier(row) if old.timing and old.timing.key == key]
    try:
        if len(timed) < len(wanted):
            assert isinstance(photo.source, Path)
            runs = with_standing(ready)
            timed = bench_on_device(device.name, runs, threads, photo.source, settings.time_budget)
    except (DeviceError, KeyboardInterrupt) as error:
        # So that no report takes this machine's verdict for the device's.
        failure = {"status": "failed", "stage": "device", "cause": str(error) or "Interrupted.", "accuracy": None}
        for row in (row for row in wanted if not folder.earlier(row)):
            folder.save(row.model_copy(update=failure))
        if isinstance(error, DeviceError):
            raise SweepError(f"{error} {KEPT}") from None
        raise
    there = {"on_device": True, "command": settings.command()}
    return [
        folder.save(row.having(**there, position=at, timing=row.timing and row.timing.model_copy(update={"key": key})))
        for at, row in enumerate(timed, len(records))
    ]
