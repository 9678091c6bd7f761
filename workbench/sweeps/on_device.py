"""With `device`, the finished rows are timed there too."""

from collections.abc import Sequence

from workbench.analysis.wording import counted
from workbench.device.schema.notice import Kind
from workbench.device.schema.results_folder import ResultsFolder
from workbench.device.schema.row import Row
from workbench.device.shipped.bench import moved
from workbench.device.system.errors import KEPT, InputError, SweepError, UnavailableError
from workbench.device.system.host import Host
from workbench.device.system.progress import say
from workbench.device.system.sharing import without_login
from workbench.runtimes import RUNTIMES
from workbench.shipping.copies import NO_FILE
from workbench.shipping.device import Device
from workbench.sweeps.lab import Lab
from workbench.sweeps.settings import Settings


def reach_device(settings: Settings, hosts: Sequence[Host]) -> Device | None:
    """Before the long work, make sure that it can run what the sweep asks for."""
    if not settings.device:
        return None
    name = without_login(settings.device)
    if any(host.name == name for host in hosts):
        raise InputError(f"WORKBENCH_HOST calls this machine {name}, which is the device's name.")
    asked = [RUNTIMES[runtime] for runtime in settings.runtimes]
    if not (libraries := [each.library for each in asked if each.format.inspector]):
        raise InputError(f"{NO_FILE} Choose other runtimes for `device`.")
    if len(libraries) < len(asked):
        say(f"{NO_FILE} Its rows are not timed on {name}.")
    installed = [library for library in libraries if library in hosts[0].versions]
    device = Device(settings.device, installed, settings.device_python)
    say(f"{name} has {counted(device.host.cores, 'usable core')}: {device.host.cpu.name}.")
    return device


def time_on_device(rows: Sequence[Row], device: Device, lab: Lab, folder: ResultsFolder) -> list[Row]:
    """The device's rows, saved."""
    one_for_each_file = {row.id[:3]: row for row in rows if row.ok and RUNTIMES[row.runtime].format.inspector}
    wanted = [
        moved(row, device.host).having(threads=threads, on_device=True)
        for row in one_for_each_file.values()
        for threads in lab.settings.threads or [device.host.cores]
    ]
    wanted = [row.having(position=position) for position, row in enumerate(wanted, len(rows))]
    try:
        timed = lab.time(wanted, machine=device)
    except (InputError, UnavailableError, KeyboardInterrupt) as error:
        # So that no report takes this machine's verdict for the device's.
        for row in (row for row in wanted if not folder.earlier(row)):
            folder.save(row.failing("device", RuntimeError(str(error) or "Interrupted.")).having(timing=None))
        if isinstance(error, Exception):
            raise SweepError(f"{error} {KEPT}") from None
        raise
    return [folder.save(row.having(accuracy=None) if _failed_its_check(row) else row) for row in timed]


def _failed_its_check(row: Row) -> bool:
    return bool(row.timing) and any(notice.kind == Kind.COLLAPSED for notice in row.timing.notices)  # type: ignore[union-attr]
