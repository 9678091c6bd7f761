"""Where files are kept, how they are named by content, and how they are written without ever being half there."""

import functools
import hashlib
import json
import os
import pkgutil
import re
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import filelock
from pydantic import BaseModel, ValidationError

from workbench.device.system.errors import InputError

PACKAGE = Path(__file__).parents[2]
# Inside the package when it is installed from a wheel, and beside it in a checkout.
NOTEBOOKS = PACKAGE / "notebooks" if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent / "notebooks"

CLOCK_TICK = 0.02  # seconds, of the times that files are stamped with

Stored = TypeVar("Stored", bound=BaseModel)


def home_expanded(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's own raises for a name such as ~draft


def file_stem(*words: str) -> str:
    """Safe on any file system, and in a shell without quotes."""
    return "-".join(re.sub(r"[^\w.]+", "-", word, flags=re.ASCII)[:60] for word in words).strip("-.")


def cache_dir() -> Path:
    if not (folder := os.environ.get("WORKBENCH_CACHE")):
        import platformdirs  # which a device does without

        folder = platformdirs.user_cache_dir("detector-workbench")
    return home_expanded(folder).absolute()


def open_shared_lock(path: Path) -> filelock.ReadWriteLock:
    """Its file is an empty SQLite database, so a damaged one is mended by emptying it."""
    if path.is_file() and path.stat().st_size:
        try:
            with closing(sqlite3.connect(path, timeout=0)) as database:
                database.execute("PRAGMA quick_check")
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname != "SQLITE_BUSY":
                os.truncate(path, 0)
    return filelock.ReadWriteLock(path, is_singleton=False)


@contextmanager
def cache_in_use(*, alone: bool = False) -> Iterator[None]:
    """Sweeps share the cache. Clearing it needs it alone."""
    cache_dir().mkdir(parents=True, exist_ok=True)
    with closing(open_shared_lock(cache_dir() / "in-use.lock")) as lock:
        try:
            lock.acquire_write(timeout=1) if alone else lock.acquire_read()
        except filelock.Timeout:
            raise InputError("A sweep is using the cache. Clear it when that has ended.") from None
        yield


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp_of(path: Path) -> tuple[int, ...]:
    """Changes whenever the file is written or replaced, even if its modification time is then set back."""
    status = path.stat()
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


class _Hashed(BaseModel):
    stamp: tuple[int, ...]
    sha256: str


def known_sha256(path: Path) -> str:
    """As `file_sha256`, but the bytes are read only if the file may have changed since they last were."""
    note, stamp = cache_dir() / "signatures" / f"hash-{key_of(str(path.absolute()))}.json", stamp_of(path)
    if (known := read_checked(_Hashed, note)) and known.stamp == stamp:
        return known.sha256
    settled = time.time() - path.stat().st_ctime > CLOCK_TICK  # or a second write could keep the stamp
    sha256 = file_sha256(path)
    if settled:
        with suppress(OSError):  # results can be read with a cache that cannot be written
            write_text(note, _Hashed(stamp=stamp, sha256=sha256).model_dump_json())
    return sha256


def seal(folder: Path) -> None:
    """Note the state of a finished folder of the cache, beside it."""
    write_text(folder.with_name(f"{folder.name}.seal"), _state_of(folder))


def is_sealed(folder: Path) -> bool:
    """False if any of its files was lost or touched since `seal`."""
    note = folder.with_name(f"{folder.name}.seal")
    return note.is_file() and note.read_bytes() == _state_of(folder).encode()


def _state_of(folder: Path) -> str:
    files = {path.relative_to(folder).as_posix(): path.stat() for path in folder.rglob("*") if path.is_file()}
    return key_of({name: (status.st_size, status.st_mtime_ns) for name, status in files.items()})


def key_of(*parts: Any, length: int = 24) -> str:
    """A short name for JSON-able parts, the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:length]


@functools.cache
def source_key(*patterns: str) -> str:
    """A name for the matching code of this package, so that nothing made by other code is taken from the cache."""
    matches = [sorted(PACKAGE.glob(f"{pattern}.py"), key=Path.as_posix) for pattern in patterns]
    if not all(matches):
        raise FileNotFoundError(f"No source file matches {patterns[matches.index([])]!r}.")
    return key_of([file.read_text(encoding="utf-8") for files in matches for file in files])


def function_named(name: str) -> Any:
    """Such as "export.onnx.from_torch:write", within this package."""
    return pkgutil.resolve_name(f"workbench.{name}")


def read_checked(kind: type[Stored], path: Path) -> Stored | None:
    """A cache entry, or None if it is absent or damaged and must be made again."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch file that becomes `path` if the block ends well. Otherwise `path` stays as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")
