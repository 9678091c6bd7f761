"""One connection to a device through the system's ssh, with scripts/agent.py at its far end."""

import contextlib
import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from workbench.device.system.errors import InputError, UnavailableError
from workbench.device.system.progress import say, say_once
from workbench.shipping.device_files import TEMPLATES, hashes_in
from workbench.shipping.requirements import OLDEST_PYTHON

GREETING = "detector-workbench"
# The only text that the device's shell ever sees. It suits any shell, and any Python 3.
COMMAND = (
    f"python3 -I -c \"import sys; print(); print('{GREETING}', *sys.version_info[:2], flush=True); "
    'exec(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))"'
)
OPTIONS = ["-T", "-o", "RemoteCommand=none", "-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=15"]


class DeviceError(UnavailableError):
    """The device cannot be reached or used."""


@contextlib.contextmanager
def connected(host: str) -> Iterator["Connection"]:
    if host.startswith("-"):
        raise InputError(f"`device` is a host such as pi@rig, not {host!r}. Give it a Host entry in ~/.ssh/config.")
    if not (ssh := shutil.which("ssh")):
        raise DeviceError("`device` needs OpenSSH's `ssh` on the PATH.")
    with tempfile.TemporaryFile() as log:
        command = [ssh, *OPTIONS, "--", host, COMMAND]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        try:
            yield Connection(host, process, log)
        finally:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                process.communicate(timeout=5)  # which closes the agent's input, and so ends it
            process.kill()
            process.wait()


class Connection:
    def __init__(self, host: str, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        self.host, self._process, self._log = host, process, log
        self._requests, self._replies = process.stdin, process.stdout
        greetings = (line.split() for line in self._replies if line.startswith(GREETING.encode()))
        if (greeting := next(greetings, None)) is None:  # A login script may print before it.
            raise self._failure(f"Cannot run python3 on {host}")
        self.python = (int(greeting[1]), int(greeting[2]))
        if self.python < OLDEST_PYTHON:
            raise DeviceError(
                "{} has Python {}.{}, and needs {}.{} or later.".format(host, *self.python, *OLDEST_PYTHON)
            )
        agent = (TEMPLATES / "agent.py").read_bytes()
        self._requests.write(b"%d\n%b" % (len(agent), agent))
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

    def _failure(self, what: str) -> DeviceError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._log.seek(0)
        return DeviceError(f"{what}: {last_line(self._log.read().decode(errors='replace')) or 'the connection ended.'}")


def last_line(output: str) -> str:
    return "".join(output.strip().splitlines()[-1:])
