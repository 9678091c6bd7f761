"""A device that is reached through the system's ssh, with scripts/agent.py at the far end, and that times rows."""

import contextlib
import json
import re
import shutil
import subprocess
import tempfile
import time
import zipfile
from collections.abc import Collection, Iterator, Sequence
from importlib.metadata import files
from pathlib import Path
from typing import IO, Any

from workbench.device.schema.notice import Kind
from workbench.device.schema.row import Row
from workbench.device.system.errors import InputError, UnavailableError, say, say_once
from workbench.device.system.host import Host, describe_host, library_versions
from workbench.device.system.sharing import without_login
from workbench.device.timing.side_by_side import Progress, Until
from workbench.processing.photos import PhotoFile
from workbench.shipping.device_files import OLDEST_PYTHON, TEMPLATES, hashes_in, write_program
from workbench.shipping.writing import write_shipment

DESCRIBE = "from workbench.device.system.host import describe_host; print(describe_host().model_dump_json())"
INSTALL = ["install", "--no-deps", "--only-binary", ":all:", "--no-cache-dir", "--disable-pip-version-check"]
GREETING = "detector-workbench"
# With the name of a Python, this is the only text that the device's shell ever sees. It suits any shell and Python 3.
BOOTSTRAP = (
    f"import sys; print(); print('{GREETING}', *sys.version_info[:2], flush=True); "
    "exec(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))"
)
# Run by a python3 that is too old, as macOS's and Ubuntu 22.04's are. sshd's PATH lacks what users install.
START_A_LATER_PYTHON = f"""
import os, shutil
path = os.pathsep.join([os.environ["PATH"], "/opt/homebrew/bin", "/usr/local/bin", os.path.expanduser("~/.local/bin")])
for minor in range({OLDEST_PYTHON[1]}, 30):
    python = shutil.which("python3.%d" % minor, path=path)
    if python:
        os.execv(python, [python, "-I", "-c", {BOOTSTRAP!r}])
"""
OPTIONS = ["-T", "-o", "RemoteCommand=none", "-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=15"]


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


def _set_up(device: "Connection", folder: Path) -> None:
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


class DeviceError(UnavailableError):
    """The device cannot be reached or used."""


@contextlib.contextmanager
def connected(host: str, python: str | None = None) -> Iterator["Connection"]:
    if host.startswith("-"):
        raise InputError(f"`device` is a host such as pi@rig, not {host!r}. Give it a Host entry in ~/.ssh/config.")
    if python and not re.fullmatch(r"[\w~/.][\w~/.+-]*", python):
        raise InputError(f"`device_python` is a name or a path without spaces, such as python3.12, not {python!r}.")
    if not (ssh := shutil.which("ssh")):
        raise DeviceError("`device` needs OpenSSH's `ssh` on the PATH.")
    with tempfile.TemporaryFile() as log:
        command = [ssh, *OPTIONS, "--", host, f'{python or "python3"} -I -c "{BOOTSTRAP}"']
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        try:
            yield Connection(without_login(host), process, log, may_choose_python=not python)
        finally:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                process.communicate(timeout=5)  # which closes the agent's input, and so ends it
            process.kill()
            process.wait()


class Connection:
    def __init__(self, host: str, process: subprocess.Popen[bytes], log: IO[bytes], *, may_choose_python: bool) -> None:
        assert process.stdin and process.stdout
        self.host, self._process, self._log = host, process, log
        self._requests, self._replies = process.stdin, process.stdout
        if (python := self._greeting()) is None:
            raise self._failure(f"Cannot run Python on {host}")
        if python < OLDEST_PYTHON and may_choose_python:
            self._run(START_A_LATER_PYTHON.encode())
            python = self._greeting() or python
        if python < OLDEST_PYTHON:
            versions = "Python {}.{}, and needs {}.{} or later".format(*python, *OLDEST_PYTHON)
            raise DeviceError(f"{host} has {versions}. If it has another, name that as `device_python`.")
        self.python = python
        self._run((TEMPLATES / "agent.py").read_bytes())
        while not self.call("claim"):
            say_once(f"Waiting for another sweep on {host}.")
            time.sleep(1)

    def call(self, function: str, *values: Any, content: Path | None = None) -> Any:
        try:
            self._requests.write(json.dumps([function, *values]).encode() + b"\n")
            if content:
                with content.open("rb") as file:
                    shutil.copyfileobj(file, self._requests)
            self._requests.flush()
            return json.loads(self._replies.readline())
        except (OSError, ValueError):
            raise self._failure(f"Lost {self.host}") from None

    def send(self, folder: Path) -> None:
        """Make this the device's shipped folder. Only the files that it has never had are sent."""
        hashes = hashes_in(folder)
        paths = {sha256: folder / name for name, sha256 in hashes.items()}
        sizes = {sha256: paths[sha256].stat().st_size for sha256 in self.call("missing", list(paths))}
        if (megabytes := sum(sizes.values()) / 1e6) >= 1:
            say(f"Sending {megabytes:.0f} MB to {self.host}.")
        for sha256, size in sizes.items():
            self.call("receive", sha256, size, content=paths[sha256])
        self.call("arrange", hashes)

    def python_output(self, *arguments: str) -> tuple[int, str]:
        """The exit code and the output of the device's environment's Python."""
        self.call("start", arguments, {"WORKBENCH_HOST": self.host})
        while (outcome := self.call("outcome")) is None:
            pass  # Asking also tells the agent that the connection is alive.
        return outcome

    def _greeting(self) -> tuple[int, int] | None:
        """The version of the Python that answers. A login script may print before it."""
        greetings = (line.split() for line in self._replies if line.startswith(GREETING.encode()))
        return next(((int(major), int(minor)) for _, major, minor in greetings), None)

    def _run(self, code: bytes) -> None:
        with contextlib.suppress(OSError):  # The next answer will be missing, which is reported.
            self._requests.write(b"%d\n%b" % (len(code), code))
            self._requests.flush()

    def _failure(self, what: str) -> DeviceError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._log.seek(0)
        said = without_login(last_line(self._log.read().decode(errors="replace")))  # A record may keep it.
        return DeviceError(f"{what}: {said or 'the connection ended.'}")


def last_line(output: str) -> str:
    return "".join(output.strip().splitlines()[-1:])
