"""The row: one model at one size, on one runtime, in one precision, on one machine. Stored, it is called a record.

docs/results.md describes the format.
"""

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field

from workbench.device.schema.accuracy import Accuracy
from workbench.device.schema.artifact import Artifact, ArtifactFile
from workbench.device.schema.latency import Timing
from workbench.device.schema.notice import Notice, Noticed
from workbench.device.system.errors import InputError, status_of
from workbench.device.system.host import Cpu, Host
from workbench.device.system.storage import key_of, write_text

FORMAT = 4  # each format adds fields to the one before, with defaults
FROM_FILE = "file:"  # before a hash, the `model_key` of a row that was converted from the user's own file


class RowId(NamedTuple):
    """What makes two rows the same row."""

    model: str
    runtime: str
    precision: str
    threads: int
    host: str

    @classmethod
    def of(cls, row: Any) -> "RowId":
        """Of a line of a DataFrame."""
        return cls(row.model, row.runtime, row.precision, int(row.threads), row.host)


IDENTITY = list(RowId._fields)
VARIANT = IDENTITY[:3]  # what decides the file. The others say where it runs


class TriedSize(BaseModel):
    size: tuple[int, int]
    ap: float  # in fp32
    images: int  # fewer than all, if it was dropped early
    ms: float  # predicted for the fastest runtime and precision, and end to end if the limits were
    finalist: bool


class SizeSearch(BaseModel):
    """What a search of input sizes tried. Each of its finalists holds it."""

    model: str
    tried: list[TriedSize]
    stopped: str  # why, in a sentence
    flattery: float  # about how much AP the best size owes to having been chosen on the photos that score it
    limits: dict[str, Any] | None = None  # that it searched under, and that `stopped` speaks of. From format 4 on


class OperatorTotal(BaseModel):
    operator: str
    provider: str
    calls: int
    ms: float


class Row(Noticed):
    """`make` gives it its `artifact`, `score` its `accuracy` and `time` its `timing`, each in a new row.

    Where one of them cannot, `status`, `stage` and `cause` say why, and the others leave the row as it is.
    Untrained weights get no accuracy.
    """

    model_config = ConfigDict(frozen=True)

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
    # Records travel, so these are not stored.
    file: ArtifactFile | None = Field(None, exclude=True)  # the artifact, where it lies on this machine
    folder: Path | None = Field(None, exclude=True)  # of results, that it was saved in or read from
    # What analysis/standing.py finds on loading, from the other rows and from the files.
    stale: bool = Field(False, exclude=True)
    ap_loss: tuple[float, float, float] | None = Field(None, exclude=True)  # to fp32, with its paired interval
    remarks: list[Notice] = Field([], exclude=True)  # every notice that concerns the row

    def having(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)

    def failing(self, stage: str, error: Exception) -> Self:
        return self.having(status=status_of(error), stage=stage, cause=str(error), accuracy=None)

    @property
    def ok(self) -> bool:
        return self.status == "ok"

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


def read_record(path: Path) -> Row:
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format"]) <= FORMAT:
            return Row.model_validate(fields | {"folder": path.resolve().parents[1]})
    except (ValueError, KeyError, TypeError, RecursionError, IsADirectoryError):
        raise InputError(f"{path} is truncated or damaged. Run its sweep again to measure that row anew.") from None
    raise NewerFormatError(f"{path} has format {version}, and this workbench reads up to {FORMAT}. Upgrade it.")


class NewerFormatError(InputError):
    """A record from a later release, which must be neither skipped nor overwritten."""
