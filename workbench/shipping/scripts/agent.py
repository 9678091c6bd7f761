"""The far end of `--device`. It is sent over ssh and runs on the device's own Python, so it uses only its library.

Each request is a line of JSON that names one of the functions below. It ends, with all that it started, when the
connection does or when the requests stop.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

SILENCE_SECONDS = 60  # A pulled cable closes nothing.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "detector-workbench-device"
FILES, FOLDER, ENVIRONMENT = CACHE / "files", CACHE / "shipped", CACHE / "environment"
running: list[subprocess.Popen[bytes]] = []


def claim() -> bool:
    """Whether no other sweep is using this device."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def missing(hashes: list[str]) -> list[str]:
    return [sha256 for sha256 in hashes if not _is_whole(FILES / sha256)]


def _is_whole(path: Path) -> bool:
    signal.alarm(SILENCE_SECONDS)
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == path.name
    return False


def receive(sha256: str, size: int) -> None:
    """The file's bytes follow the request."""
    with (FILES / sha256).open("wb") as file:
        while file.tell() < size:
            signal.alarm(SILENCE_SECONDS)
            file.write(sys.stdin.buffer.read(min(size - file.tell(), 2**16)) or sys.exit())


def arrange(files: dict[str, str]) -> None:
    """Make the shipped folder from the files that were received."""
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name, sha256 in files.items():
        (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
        (FOLDER / name).hardlink_to(FILES / sha256)


def is_installed() -> bool:
    """Whether the environment holds the folder's requirements. If not, it is made ready for them."""
    wanted, stamp = _requirements(), ENVIRONMENT / "installed.txt"
    installed = set(stamp.read_text().splitlines() if stamp.is_file() else [])
    if installed >= set(wanted):
        return True
    venv.create(ENVIRONMENT, clear=wanted[0] not in installed, symlinks=True)
    stamp.write_text(wanted[0])
    return False


def note_installed() -> None:
    (ENVIRONMENT / "installed.txt").write_text("\n".join(_requirements()))


def _requirements() -> list[str]:
    return [f"{sys.executable} {sys.hexversion}", *(FOLDER / "requirements.txt").read_text().splitlines()]


def start(arguments: list[str], variables: dict[str, str]) -> None:
    """Run the environment's Python in the shipped folder."""
    running[:] = [
        subprocess.Popen(
            [str(ENVIRONMENT / "bin/python"), "-E", *arguments],
            cwd=FOLDER,
            env=os.environ | variables | {"WORKBENCH_CACHE": str(CACHE)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    ]


def outcome() -> tuple[int, str] | None:
    """Its exit code and what it printed, or None if it is still running."""
    try:
        output, _ = running[0].communicate(timeout=1)
    except subprocess.TimeoutExpired:
        return None
    return running.pop().returncode, output.decode(errors="replace")


def read(pattern: str) -> list[str]:
    return [path.read_text(encoding="utf-8") for path in FOLDER.glob(pattern)]


if __name__ == "__main__":
    for number in (signal.SIGALRM, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit())
    FILES.mkdir(parents=True, exist_ok=True)
    lock = (CACHE / "lock").open("w")
    try:
        signal.alarm(SILENCE_SECONDS)
        for line in sys.stdin.buffer:
            signal.alarm(SILENCE_SECONDS)
            function, *values = json.loads(line)
            print(json.dumps(globals()[function](*values)), flush=True)
    finally:
        for process in running:
            os.killpg(process.pid, signal.SIGKILL)
