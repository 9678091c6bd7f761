"""A device that is reached over ssh: its environment, its CPU, and `bench.py` run there on a shipped folder."""

import re
import shutil
import tempfile
import zipfile
from collections.abc import Collection, Sequence
from importlib.metadata import files
from pathlib import Path

from workbench.device.schema.row import Row
from workbench.device.system.host import Host, library_versions
from workbench.device.system.progress import say
from workbench.shipping.device_files import write_program
from workbench.shipping.ssh import Connection, DeviceError, connected, last_line
from workbench.shipping.writing import write_shipment

DESCRIBE = "from workbench.device.system.host import describe_host; print(describe_host().model_dump_json())"
INSTALL = ["install", "--no-deps", "--only-binary", ":all:", "--no-cache-dir", "--disable-pip-version-check"]


def prepare_device(name: str, runtimes: Collection[str]) -> Host:
    """Install these runtime libraries there, at this machine's versions, and ask what it is."""
    with tempfile.TemporaryDirectory() as scratch, connected(name) as device:
        write_program(Path(scratch), runtimes, library_versions(*runtimes))
        _set_up(device, Path(scratch))
        code, output = device.python_output("-c", DESCRIBE)
        if code:
            raise DeviceError(f"The workbench's code does not run on {name}: {last_line(output)}")
        return Host.model_validate_json(last_line(output))


def bench_on_device(name: str, runs: Sequence[Row], threads: Sequence[int], photo: Path, seconds: float) -> list[Row]:
    """The records that `bench.py` writes for these rows' files."""
    with tempfile.TemporaryDirectory() as scratch:
        write_shipment(runs, folder := Path(scratch) / "shipped")
        shutil.copyfile(photo, folder / "photo")
        with connected(name) as device:
            _set_up(device, folder)
            say(f"Timing on {name}, for up to {seconds:g} s a row.")
            options = ["--time-budget", str(seconds), "--threads", ",".join(map(str, threads)), "--photo", "photo"]
            _, output = device.python_output("bench.py", *options, "--out", "results")
            if not (records := device.call("read", "results/records/*.json")):
                raise DeviceError(f"The timing failed on {name}: {last_line(output)}")
    return sorted(map(Row.model_validate_json, records), key=lambda record: record.position)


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
