"""Putting a new shipment in the place of an earlier one, so that an interruption leaves one or the other whole."""

import contextlib
import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import filelock

from workbench.device.shipped.shipment import INDEX, Shipment
from workbench.device.system.errors import InputError
from workbench.device.system.storage import cache_dir, file_sha256, key_of, read_checked

SCRATCH = ".ship.partial"
AT_FDCWD, RENAME_EXCHANGE = -100, 2  # from Linux's headers


@contextlib.contextmanager
def replacing_shipment(target: Path) -> Iterator[Path]:
    """A scratch folder that becomes `target` if the block ends well. Files that the user added there stay.

    Where it can, the system exchanges the two folders in one step. Otherwise the files move in one by one, and the
    scratch folder is the journal from which an interrupted move is finished.
    """
    target = target.resolve()
    inside, beside = target / SCRATCH, target.with_name(f".{target.name}{SCRATCH}")
    with filelock.FileLock(cache_dir() / "host" / f"ship-{key_of(str(target))}.lock"):
        _tidy(target, beside)
        earlier = _earlier_files(target)
        scratch = beside if not target.exists() or _can_exchange(target) else inside
        scratch.mkdir(parents=True)
        try:
            yield scratch
            if not target.exists():
                scratch.rename(target)
                return
            for name in Shipment.of(scratch).files.keys() - earlier:
                if (target / name).exists():
                    shutil.rmtree(scratch)
                    raise InputError(f"{target / name} is in the way, and `ship` did not write it.")
            if scratch == beside and not _exchanged(beside, target, earlier):
                beside.rename(inside)
            _tidy(target, beside)
        finally:  # again, in case that was interrupted
            _tidy(target, beside)


def _tidy(target: Path, beside: Path) -> None:
    """Finish moving in a complete shipment, and remove all scratch folders, also those of a `ship` that was killed."""
    if new := read_checked(Shipment, target / SCRATCH / INDEX):
        old = read_checked(Shipment, target / INDEX)
        for name in _inside(old.files.keys() - new.files.keys() if old else set()):
            (target / name).unlink(missing_ok=True)
        for name in [*_inside(set(new.files)), INDEX]:
            if (target / SCRATCH / name).exists():
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                (target / SCRATCH / name).replace(target / name)
    released = target.glob(f".{'[0-9a-f]' * 32}.partial")  # as earlier releases named theirs
    for folder in [beside, target / SCRATCH, *released]:
        shutil.rmtree(folder, ignore_errors=True)


def _inside(names: set[str]) -> list[str]:
    """An index may have been edited, and must not lead out of its folder."""
    return sorted(name for name in names if not Path(name).is_absolute() and ".." not in Path(name).parts)


def _earlier_files(target: Path) -> set[str]:
    """What `ship` wrote there, once it is known that nothing of the user's would be lost."""
    if not (earlier := read_checked(Shipment, target / INDEX)):
        if target.exists() and (target.is_file() or any(target.glob("[!.]*"))):
            raise InputError(f"{target} exists, and `ship` did not write it. Choose another folder.")
        return set()
    for name in _inside(set(earlier.files)):
        if (target / name).is_file() and file_sha256(target / name) != earlier.files[name]:
            raise InputError(
                f"{target / name} was edited since it was shipped. Move it away, or choose another folder."
            )
    return {*earlier.files, INDEX}


def _can_exchange(target: Path) -> bool:
    stands_in_it = Path.cwd().is_relative_to(target)
    return sys.platform == "linux" and os.access(target.parent, os.W_OK) and not (stands_in_it or target.is_mount())


def _exchanged(new: Path, target: Path, earlier: set[str]) -> bool:
    """Link the user's own files into `new`, and swap the two. False on a file system that cannot."""

    def ours(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(folder, name).relative_to(target).as_posix() in earlier]

    with contextlib.suppress(OSError, AttributeError):  # musl has no renameat2
        shutil.copytree(target, new, symlinks=True, ignore=ours, copy_function=os.link, dirs_exist_ok=True)
        return not ctypes.CDLL(None).renameat2(AT_FDCWD, bytes(new), AT_FDCWD, bytes(target), RENAME_EXCHANGE)
    return False
