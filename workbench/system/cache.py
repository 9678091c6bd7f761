"""What the cache holds, and clearing it."""

from pathlib import Path

from workbench.device.system.storage import cache_dir

PARTS = ["artifacts", "detections", "datasets", "modules", "signatures", "host"]
# These say where the user's own files lie. They take no room, and results need them to ship or to go out of date.
POINTERS = ("artifacts/places", "artifacts/origins")


def files_of(part: str) -> list[Path]:
    pointers = [cache_dir() / folder for folder in POINTERS]
    return [path for path in (cache_dir() / part).rglob("*") if path.is_file() and path.parent not in pointers]


def clear(part: str) -> None:
    for file in files_of(part):
        file.unlink()
    for folder in sorted((cache_dir() / part).rglob("*/"), reverse=True):
        if not any(folder.iterdir()):
            folder.rmdir()
