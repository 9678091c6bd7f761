"""Detections in the cache, photo by photo, so that an interrupted or a larger run does only the new ones."""

import contextlib
import json
import pickle
import sqlite3
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from workbench.datasets.dataset import Photo
from workbench.device.system.storage import cache_dir
from workbench.processing.boxes import Detections

CHECKPOINT_SECONDS = 1


class DetectionStore:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._saved_at = time.monotonic()

    def get(self, photo: Photo) -> Detections | None:
        row = self._database.execute("SELECT boxes, crc FROM photos WHERE photo = ?", [_name(photo)]).fetchone()
        whole = row and isinstance(row[0], bytes) and zlib.crc32(row[0]) == row[1]  # SQLite checks only its structure
        return pickle.loads(row[0]) if whole else None

    def put(self, photo: Photo, detections: Detections) -> None:
        stored = pickle.dumps(detections)  # The store's key names the code of their class.
        self._database.execute("REPLACE INTO photos VALUES (?, ?, ?)", [_name(photo), stored, zlib.crc32(stored)])
        if time.monotonic() - self._saved_at > CHECKPOINT_SECONDS:
            self._database.commit()
            self._saved_at = time.monotonic()


def _name(photo: Photo) -> str:
    return json.dumps([str(photo.id), photo.sha256])


@contextlib.contextmanager
def open_store(key: str) -> Iterator[DetectionStore]:
    """Waits while another sweep has the same store open, and then finds that sweep's work in it."""
    path = cache_dir() / "detections" / f"{key}.sqlite"
    with filelock.FileLock(path.with_suffix(".lock")):
        if not _is_whole(path):
            path.unlink()
        try:
            with contextlib.closing(sqlite3.connect(path)) as database:
                database.execute("CREATE TABLE IF NOT EXISTS photos (photo TEXT PRIMARY KEY, boxes BLOB, crc INT)")
                try:
                    yield DetectionStore(database)
                finally:
                    database.commit()
        except sqlite3.OperationalError as error:
            raise OSError(f"Cannot store detections in {path.parent}: {error}") from None


def _is_whole(path: Path) -> bool:
    with contextlib.suppress(sqlite3.DatabaseError), contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute("PRAGMA quick_check").fetchone() == ("ok",)
    return False
