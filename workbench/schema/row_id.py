"""What makes two rows the same row."""

from typing import Any, NamedTuple


class RowId(NamedTuple):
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
VARIANT = IDENTITY[:3]  # what decides the file. The other two say where it runs
