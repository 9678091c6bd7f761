"""A device that is reached over ssh: its environment, its CPU, and `bench.py` run there on a shipped folder."""

import re
import tempfile
import zipfile
from collections.abc import Collection, Sequence
from importlib.metadata import files
from pathlib import Path

from workbench.device.schema.notice import Kind
from workbench.device.schema.row import Row
from workbench.device.system.host import Host, describe_host, library_versions
from workbench.device.system.progress import say
from workbench.device.timing.side_by_side import Progress, Until
from workbench.processing.photos import PhotoFile
from workbench.shipping.device_files import write_program
from workbench.shipping.ssh import Connection, DeviceError, connected, last_line
from workbench.shipping.writing import write_shipment

DESCRIBE = "from workbench.device.system.host import describe_host; print(describe_host().model_dump_json())"
INSTALL = ["install", "--no-deps", "--only-binary", ":all:", "--no-cache-dir", "--disable-pip-version-check"]


class Device:
    """A machine that only times. `address` is what ssh is given, and `host` is named without any login in it."""

    def __init__(self, address: str, runtimes: Collection[str], python: str | None = None) -> None:
        """Installs these runtime libraries there, at this machine's versions, and asks what it is."""
        self._route = (address, python)
        with tempfile.TemporaryDirectory() as scratch, connected(*self._route) as device:
            write_program(Path(scratch), runtimes, library_versions(*runtimes))
            _set_up(device, Path(scratch))
            code, output = device.python_output("-c", DESCRIBE)
        if code:
            raise DeviceError(f"The workbench's code does not run on {device.host}: {last_line(output)}")
        self.host = Host.model_validate_json(last_line(output))

    def take_turns(self, rows: Sequence[Row], photo: PhotoFile, until: Until, show: Progress) -> list[Row]:
        """`bench.py` times the rows there, in a shipped folder. A failed check is a notice of the timing."""
        threads = ",".join(map(str, dict.fromkeys(row.threads for row in rows)))
        options = ["--time-budget", str(until.seconds), "--time-limit", str(until.time_limit), "--threads", threads]
        options += ["--photo", "photo", "--out", "results"]
        with tempfile.TemporaryDirectory() as scratch:
            # The requirements follow the rows' host, and the device has this one's.
            write_shipment([row.having(host=describe_host()) for row in rows], folder := Path(scratch) / "shipped")
            (folder / "photo").write_bytes(photo.content())
            with connected(*self._route) as device:
                _set_up(device, folder)
                say(f"Timing on {self.host.name}, for up to {until.seconds:g} s a row.")
                _, output = device.python_output("bench.py", *options)
                if not (records := device.call("read", "results/records/*.json")):
                    raise DeviceError(f"The timing failed on {self.host.name}: {last_line(output)}")
        answers = {row.id: row for row in map(Row.model_validate_json, records)}
        return [_with_answer(row, answers[row.id]) for row in rows]


def _with_answer(row: Row, answer: Row) -> Row:
    if not (answer.ok and answer.timing):
        return row.having(status=answer.status, stage=answer.stage, cause=answer.cause, accuracy=None)
    faults = [notice for notice in answer.notices if notice.kind == Kind.COLLAPSED]
    return row.having(timing=answer.timing.model_copy(update={"notices": faults + answer.timing.notices}))


def _set_up(device: Connection, folder: Path) -> None:
    _pack_pip(folder / "pip.zip")
    device.send(folder)
    if device.call("is_installed"):
        return
    say(f"Installing the runtimes on {device.host}.")
    code, output = device.python_output("pip.zip/pip", *INSTALL, "-r", "requirements.txt")
    if code and (lacking := re.search(r"No matching distribution found for (\S+)", output)):
        cause = "cannot reach pip's index" if "Retrying" in output else "has no wheel"
        python = "Python {}.{}".format(*device.python)
        raise DeviceError(f"{device.host}, with {python}, {cause} for {lacking[1]}.")
    if code:
        raise DeviceError(f"pip failed on {device.host}: {last_line(output)}")
    device.call("note_installed")


def _pack_pip(path: Path) -> None:
    """Debian's Python comes without pip, so ours is sent. Without dates in it, the file is the same each time."""
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted(files("pip") or []):
            if file.parts[0] == "pip" and file.suffix not in (".pyc", ".exe"):
                archive.writestr(zipfile.ZipInfo(file.as_posix()), file.read_binary())
