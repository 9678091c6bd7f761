"""One connection to a device through the system's ssh, with scripts/agent.py at its far end."""

import contextlib
import json
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from workbench.device.system.errors import InputError, UnavailableError
from workbench.device.system.progress import say, say_once
from workbench.device.system.sharing import without_login
from workbench.shipping.device_files import OLDEST_PYTHON, TEMPLATES, hashes_in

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
