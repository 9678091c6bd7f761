"""Detections in the cache, photo by photo, so that an interrupted or a larger run does only the new ones."""

import contextlib
import json
import pickle
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Sequence

import filelock

from workbench.datasets.dataset import Photo
from workbench.device.system.storage import cache_dir
from workbench.processing.boxes import Detections

Detect = Callable[[list[Photo]], Iterable[tuple[int, Detections]]]  # in any order, each with its photo's position


def cached_detections(key: str, photos: Sequence[Photo], detect: Detect) -> list[Detections]:
    """Waits while another sweep has the same store open, and then finds that sweep's work in it."""
    path = cache_dir() / "detections" / f"{key}.sqlite"
    with filelock.FileLock(path.with_suffix(".lock")):
        is_whole = False
        with contextlib.suppress(sqlite3.DatabaseError), contextlib.closing(sqlite3.connect(path)) as database:
            is_whole = database.execute("PRAGMA quick_check").fetchone() == ("ok",)
        if not is_whole:
            path.unlink()
        try:
            with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
                return _filled(database, photos, detect)
        except sqlite3.OperationalError as error:
            raise OSError(f"Cannot store detections in {path.parent}: {error}") from None


def _filled(database: sqlite3.Connection, photos: Sequence[Photo], detect: Detect) -> list[Detections]:
    database.execute("PRAGMA synchronous = OFF")  # Each photo is a commit. What a power cut spoils is found on reading.
    database.execute("CREATE TABLE IF NOT EXISTS photos (photo TEXT PRIMARY KEY, boxes BLOB, crc INT)")
    names, found = {photo: json.dumps([str(photo.id), photo.sha256]) for photo in photos}, {}
    for photo in photos:
        row = database.execute("SELECT boxes, crc FROM photos WHERE photo = ?", [names[photo]]).fetchone()
        if row and isinstance(row[0], bytes) and zlib.crc32(row[0]) == row[1]:  # SQLite checks only its structure
            found[photo] = pickle.loads(row[0])
    if new := [photo for photo in photos if photo not in found]:
        for position, detections in detect(new):
            found[new[position]] = detections
            stored = pickle.dumps(detections)  # The store's key names the code of their class.
            database.execute("REPLACE INTO photos VALUES (?, ?, ?)", [names[new[position]], stored, zlib.crc32(stored)])
    return [found[photo] for photo in photos]
