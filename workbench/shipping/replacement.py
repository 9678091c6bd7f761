"""Putting a new shipment in the place of an earlier one. No file of the user's is ever moved or touched."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from workbench.device.shipped.shipment import INDEX, Shipment
from workbench.device.system.errors import InputError
from workbench.device.system.storage import cache_dir, file_sha256, key_of, read_checked

SCRATCH = ".ship.partial"


@contextlib.contextmanager
def replacing_shipment(target: Path) -> Iterator[Path]:
    """A scratch folder whose files take the place of the earlier ones in `target`, if the block ends well."""
    target = target.resolve()
    with filelock.FileLock(cache_dir() / "host" / f"ship-{key_of(str(target))}.lock"):
        earlier = _earlier_files(target)
        scratch = target / SCRATCH if target.exists() else target.with_name(f".{target.name}{SCRATCH}")
        shutil.rmtree(scratch, ignore_errors=True)  # of a `ship` that was killed
        scratch.mkdir(parents=True)
        try:
            yield scratch
            if not target.exists():
                scratch.rename(target)
                return
            new = list(Shipment.of(scratch).files)
            for name in new:
                if name not in earlier and (target / name).exists():
                    raise InputError(f"{target / name} is in the way, and `ship` did not write it.")
            try:
                _move_in(scratch, target, earlier, new)
            except KeyboardInterrupt:  # Finishing takes a moment, and leaves a folder that runs.
                _move_in(scratch, target, earlier, new)
                raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _move_in(scratch: Path, target: Path, earlier: list[str], new: list[str]) -> None:
    """In this order, a kill never leaves old files beside new ones, or one of ours that the index does not name."""
    if (scratch / INDEX).exists():
        for name in earlier:
            (target / name).unlink(missing_ok=True)
    for name in [INDEX, *new]:
        if (scratch / name).exists():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).replace(target / name)


def _earlier_files(target: Path) -> list[str]:
    """What `ship` wrote there, once it is known that nothing of the user's would be lost."""
    if not (earlier := read_checked(Shipment, target / INDEX)):
        if target.exists() and (target.is_file() or any(target.glob("[!.]*"))):
            raise InputError(f"{target} exists, and `ship` did not write it. Choose another folder.")
        return []
    # An index may have been edited, and must not lead out of its folder.
    names = [name for name in earlier.files if not Path(name).is_absolute() and ".." not in Path(name).parts]
    for name in names:
        if (file := target / name).is_file() and file_sha256(file) != earlier.files[name]:
            raise InputError(f"{file} was edited since it was shipped. Move it away, or choose another folder.")
    return names
