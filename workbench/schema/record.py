"""One row's measurements, as they are stored. docs/results.md describes the format."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from workbench.schema.accuracy import Accuracy
from workbench.schema.artifact import Artifact
from workbench.schema.notice import Noticed
from workbench.schema.row_id import RowId
from workbench.schema.search import SizeSearch
from workbench.system.errors import InputError
from workbench.system.host import Cpu, Host
from workbench.system.storage import key_of, write_text

FORMAT = 3  # each format adds fields to the one before, with defaults
FROM_FILE = "file:"  # before a hash, the `model_key` of a row that was converted from the user's own file


class ProcessRun(BaseModel):
    """All that one timing process measured. Rows of one session took turns in rounds of the same position."""

    rounds: list[list[float]]  # milliseconds for each call
    batch: int = 0  # rows that do not fit in memory together take turns only within their batch
    threads: int
    load_ms: float
    first_call_ms: float
    peak_memory_mb: float
    import_memory_mb: float
    preprocess_ms: float
    postprocess_ms: float
    yardstick_ms: float  # a fixed piece of arithmetic, which shows how fast the machine was at the time


class Timing(Noticed):
    key: str
    method: int
    session: str
    processes: list[ProcessRun]


class OperatorTotal(BaseModel):
    operator: str
    provider: str
    calls: int
    ms: float


class Record(Noticed):
    format: int = FORMAT
    model: str
    runtime: str
    precision: str
    threads: int
    host: Host
    command: str
    position: int  # in the order in which the sweep asked for its rows
    measured_at: str = ""
    model_key: str | None = None  # the same for all exports of the same weights
    origin: str | None = None  # finds those weights on this machine, if they are the user's own
    status: Literal["ok", "failed", "unavailable"] = "ok"
    stage: str | None = None
    cause: str | None = None
    artifact: Artifact | None = None
    timing: Timing | None = None
    profile: list[OperatorTotal] | None = None
    accuracy: Accuracy | None = None
    scored_on: Cpu | None = None  # if the accuracy was taken over from the same bytes on another host
    on_device: bool = False  # timed on its sweep's `device`, whose verdict is the one to follow
    max_ap_loss: float | None = None  # of its sweep
    search: SizeSearch | None = None
    exif: Literal["apply", "ignore"] = "apply"

    @property
    def id(self) -> RowId:
        return RowId(self.model, self.runtime, self.precision, self.threads, self.host.name)

    @property
    def slot(self) -> str:
        """The record's file name: readable, safe on any file system, and different for every row."""
        *row, host = self.id
        words = "".join(c if c.isascii() and c.isalnum() else "-" for c in f"{self.model[:40]} {row[1:]}").split("-")
        return "-".join([*filter(None, words), key_of(host, row, length=8)])

    def path_in(self, folder: Path) -> Path:
        return folder / "records" / f"{self.slot}.json"

    def save(self, folder: Path) -> None:
        write_text(self.path_in(folder), self.model_dump_json())


def read_record(path: Path) -> Record:
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format"]) <= FORMAT:
            return Record.model_validate(fields)
    except (ValueError, KeyError, TypeError, RecursionError, IsADirectoryError):
        raise InputError(f"{path} is truncated or damaged. Run its sweep again to measure that row anew.") from None
    raise NewerFormatError(f"{path} has format {version}, and this workbench reads up to {FORMAT}. Upgrade it.")


class NewerFormatError(InputError):
    """A record from a later release, which must be neither skipped nor overwritten."""
