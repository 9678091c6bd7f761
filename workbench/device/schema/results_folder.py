"""A results folder, as one sweep writes to it."""

import contextlib
import shutil
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import filelock

from workbench.device.schema.row import NewerFormatError, Row, read_record
from workbench.device.system.errors import InputError
from workbench.device.system.storage import write_text


class ResultsFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._drafts = path / "unfinished"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".sweep.lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another sweep is writing to {self.path}. Wait for it, or choose another `out`."
            ) from None
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"Cannot write results to {self.path}: {error.strerror}.") from None
        with lock:
            yield

    def earlier(self, row: Row) -> list[Row]:
        """What earlier runs left of this row, finished or not."""
        return [record for folder in (self.path, self._drafts) if (record := _read(row.path_in(folder)))]

    def save_draft(self, row: Row) -> None:
        row.save(self._drafts)

    def save(self, row: Row) -> Row:
        """A finished row is never lost: one that other measurements replace moves to `replaced/`."""
        old = _read(row.path_in(self.path))
        asked = {"measured_at", "command", "position", "max_ap_loss", "search"}
        same = old is not None and old.model_dump(exclude=asked) == row.model_dump(exclude=asked)
        moment = old.measured_at if old and same else datetime.now(UTC).isoformat(timespec="milliseconds")
        row = row.having(measured_at=moment, folder=self.path.resolve())
        if old and not same and old.status == "ok":
            old.save(self.path / "replaced")
        if not old or old.model_dump() != row.model_dump():
            row.save(self.path)
        row.path_in(self._drafts).unlink(missing_ok=True)
        return row

    def save_log(self, row: Row, log: str) -> None:
        write_text(self.path / "logs" / f"{row.slot}.log", log)

    def drop_drafts(self) -> None:
        shutil.rmtree(self._drafts, ignore_errors=True)


def _read(path: Path) -> Row | None:
    try:
        return read_record(path)
    except NewerFormatError:
        raise
    except (FileNotFoundError, InputError):  # a damaged record is measured again
        return None
