"""Records as a plain DataFrame, and the way back from a row to its record."""

import functools
import math
import re
import statistics
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.analysis.standing import with_standing
from workbench.device.schema import latency
from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.notice import Kind, Notice
from workbench.device.schema.precision import PRECISIONS
from workbench.device.schema.row import VARIANT, NewerFormatError, Row, read_record
from workbench.device.system.errors import InputError, unknown
from workbench.device.system.storage import home_expanded, replacing, stamp_of
from workbench.runtimes import RUNTIMES
from workbench.scoring import bootstrap
from workbench.scoring.scores import METRICS

_PROCESS_COSTS = ["preprocess_ms", "postprocess_ms", "load_ms", "first_call_ms", "import_memory_mb"]
_LATENCIES = ["latency_ms", "latency_low", "latency_high", "p90_ms", "p90_low", "p90_high"]
_END_TO_END = ["end_to_end_ms", "end_to_end_low", "end_to_end_high", "end_to_end_p90_ms"]
_NUMBERS = [*_LATENCIES, "ap", "ap_low", "ap_high", *METRICS[1:], *_END_TO_END, *_PROCESS_COSTS]
_NUMBERS += ["peak_memory_mb", "size_mb", "height", "width", "images", "processes", "rounds", "partitions", "arena_mb"]
_THRESHOLD = ["threshold", "threshold_precision", "threshold_recall", "f1"]
_LOSS = ["ap_loss", "ap_loss_low", "ap_loss_high"]
_NUMBERS += [*_THRESHOLD, *_LOSS, "max_detections"]
_TEXTS = ["artifact_sha256", "family", "licence", "weights", "data", "host", "runtime_version", "stage", "cause"]
_TEXTS += ["warnings", "warning_kinds", "measured_at", "file", "record"]
COLUMNS = ["model", "runtime", "precision", "threads", "status", *_NUMBERS, *_TEXTS, "stale", "on_device"]
_NEWEST = {"warning_kinds": "", "on_device": False}


def load(*folders: str | Path | Sequence[str | Path]) -> pd.DataFrame:
    """Every row in one or more results folders, failed rows included. docs/results.md lists the columns."""
    paths = [path for given in folders for path in ([given] if isinstance(given, str | Path) else given)]
    found, damaged = [], []
    for folder in dict.fromkeys(home_expanded(path).resolve() for path in paths):
        if not (files := sorted((folder / "records").glob("[!.]*.json"))):
            raise InputError(f"{folder} holds no results: there are no files in its `records` folder.")
        records = []
        for file in files:
            try:
                if (stored := _read(file)).record.status == "ok" and not stored.columns.get("latency_ms", 0) > 0:
                    raise _senseless(file)
                records.append(stored.record)
            except NewerFormatError:
                raise
            except InputError as error:
                damaged.append(str(error))
        found += sorted(records, key=lambda row: row.position)
    if not found:
        raise InputError("\n".join(damaged) or "Give at least one results folder.")
    for problem in damaged:
        warnings.warn(problem, stacklevel=2)
    runs = frame_of(with_standing(found))
    if damaged:
        runs.attrs["damaged_records"] = len(damaged)
    return runs


def rows_of(given: Any) -> list[Row]:
    """The rows behind a DataFrame of `load` or `sweep`, or behind one of its lines."""
    rows = []
    for line in as_runs(given).itertuples():
        row = record_of(line)
        file = ArtifactFile(**dict(row.artifact), path=Path(line.file)) if row.artifact and line.file else None
        loss = None if pd.isna(line.ap_loss) else (line.ap_loss, line.ap_loss_low, line.ap_loss_high)
        rows.append(row.having(file=file, stale=bool(line.stale), ap_loss=loss, remarks=notices_of(line)))
    return rows


def frame_of(saved: Sequence[Row]) -> pd.DataFrame:
    """Of rows that have their standing."""
    paths = [row.path_in(row.folder or Path()) for row in saved]
    rows = [
        _read(path).columns | _standing_columns(row) | {"record": str(path)}
        for row, path in zip(saved, paths, strict=True)
    ]
    runs = pd.DataFrame(rows, columns=COLUMNS).astype(dict.fromkeys(_NUMBERS, float))
    runs[_TEXTS] = runs[_TEXTS].astype(object).fillna("").astype(str)
    return runs


def as_runs(given: Any) -> pd.DataFrame:
    """Rows of `load` or `sweep`, or one of them."""
    runs = pd.DataFrame([given]) if isinstance(given, pd.Series) else given
    # A table that a release saved lacks the newest columns.
    if isinstance(runs, pd.DataFrame):
        runs = runs.assign(**{name: blank for name, blank in _NEWEST.items() if name not in runs})
    if missing := [column for column in COLUMNS if column not in getattr(runs, "columns", [])]:
        raise InputError(
            f"This needs rows from workbench.load or workbench.sweep, with all columns: {missing[0]}, too."
        )
    return runs


def as_row(given: Any) -> Any:
    if isinstance(given, tuple):  # from itertuples
        return given
    if len(runs := as_runs(given)) != 1:
        raise InputError(f"This needs one row, such as runs.iloc[0], and got {len(runs)}.")
    return runs.iloc[0]


def record_of(row: Any) -> Row:
    """The whole record behind a row of `load` or `sweep`."""
    record = _read(Path(row.record)).record
    if record.measured_at != row.measured_at:
        raise InputError(f"{row.model} was measured again since this table was loaded. Load it again.")
    return record


def notices_of(row: Any, *kinds: Kind) -> list[Notice]:
    """Those of these kinds, or all."""
    lines = zip(row.warning_kinds.splitlines(), row.warnings.splitlines(), strict=False)
    return [Notice(Kind(kind), text) for kind, text in lines if kind in kinds or not kinds]


def named(runs: pd.DataFrame, names: dict[str, Any]) -> pd.DataFrame:
    """The rows that have these values in these columns. None stands for any."""
    for column, name in names.items():
        if name is not None and (found := runs[runs[column].astype(str) == str(name)]).empty:
            raise unknown(column, str(name), runs[column].astype(str).unique())
        runs = runs if name is None else found
    return runs


def find_row(runs: pd.DataFrame, model: str, runtime: str, precision: str, threads: Sequence[int] = ()) -> pd.Series:
    """The row with these names, at the highest of the thread counts given or measured."""
    runs = runs[runs.threads.isin(threads)] if threads else runs
    return named(runs, dict(zip(VARIANT, (model, runtime, precision), strict=True))).sort_values("threads").iloc[-1]


def dataset_keys(runs: pd.DataFrame) -> pd.Series:
    """Equal for rows that were scored on the same photos and boxes, and missing for rows that were not scored."""
    accuracies = [record_of(row).accuracy for row in runs.itertuples()]
    return pd.Series([accuracy and accuracy.resamples.dataset_key for accuracy in accuracies], runs.index, object)


def deciding(runs: pd.DataFrame) -> pd.DataFrame:
    """Where a sweep's `device` has timed rows, only those count."""
    return runs[on_device] if (on_device := runs.on_device.astype(bool)).any() else runs


def folder_of(row: Any) -> Path:
    return Path(row.record).parents[1]


def write_csv(runs: pd.DataFrame, path: Path) -> None:
    table = runs.drop(columns="record")
    table["file"] = table.file.str.replace(
        f"^{re.escape(str(Path.home()))}(?=[/\\\\])", "~", regex=True
    )  # it gets shared
    for column in table.select_dtypes(
        exclude=["number", "bool"]
    ):  # or a spreadsheet would run such a name as a formula
        table[column] = table[column].str.replace(r"^(\s*[=+\-@]|[\t\r])", r"'\1", regex=True)
    with replacing(path) as scratch:
        table.to_csv(scratch, index=False, float_format="%.6g", lineterminator="\n")


class _Stored(NamedTuple):
    record: Row
    columns: dict[str, Any]  # those that depend on no other row


def _read(path: Path) -> _Stored:
    if not path.is_file():
        raise InputError(f"There is no record {path}. Load its folder again, or run its sweep again.")
    return _read_unless_changed(path, stamp_of(path))


@functools.lru_cache(maxsize=4096)
def _read_unless_changed(path: Path, stamp: tuple[int, ...]) -> _Stored:
    record = read_record(path)
    if record.runtime not in RUNTIMES or record.precision not in PRECISIONS:
        raise InputError(
            f"{path} is left out: this workbench does not know {record.precision!r} on {record.runtime!r}."
        )
    try:
        with np.errstate(divide="raise"):
            return _Stored(record, _own_columns(record))
    except (ArithmeticError, LookupError, TypeError, ValueError):
        raise _senseless(path) from None


def _senseless(path: Path) -> InputError:
    return InputError(f"{path} is damaged: its measurements make no sense. Run its sweep again.")


def _standing_columns(standing: Row) -> dict[str, Any]:
    return dict(zip(_LOSS, standing.ap_loss or [math.nan] * 3, strict=True)) | {
        "warnings": "\n".join(" ".join(notice.text.split()) for notice in standing.remarks),
        "warning_kinds": "\n".join(notice.kind for notice in standing.remarks),
        "stale": standing.stale,
        "file": str(standing.file.path) if standing.file else "",
    }


def _own_columns(record: Row) -> dict[str, Any]:
    row = record.id._asdict() | record.model_dump(include={"status", "stage", "cause", "measured_at", "on_device"})
    row["runtime_version"] = record.host.versions.get(RUNTIMES[record.runtime].library)
    if artifact := record.artifact:
        manifest = artifact.manifest
        row |= {"artifact_sha256": artifact.sha256, "size_mb": artifact.size_bytes / 1e6, "licence": manifest.licence}
        row |= {"family": manifest.family or record.model, "weights": "trained" if manifest.trained else "untrained"}
        row |= {"height": manifest.size[0], "width": manifest.size[1]}
        if artifact.delegates is not None:
            row |= {"partitions": len(artifact.delegates), "arena_mb": (artifact.arena_bytes or 0) / 1e6}
    if record.status == "ok" and record.timing and record.artifact:
        processes = record.timing.processes
        row |= dict(zip(_LATENCIES, (*latency.median(processes), *latency.percentile(processes, 90)), strict=True))
        whole = (*latency.median(processes, True), latency.percentile(processes, 90, True).value)
        row |= dict(zip(_END_TO_END, whole, strict=True))
        row |= {cost: statistics.median(getattr(process, cost) for process in processes) for cost in _PROCESS_COSTS}
        row |= {"peak_memory_mb": max(process.peak_memory_mb for process in processes), "processes": len(processes)}
        row |= {"rounds": sum(len(process.rounds) for process in processes)}
    if accuracy := record.accuracy:
        row |= accuracy.metrics | {
            "data": accuracy.data,
            "images": accuracy.images,
            "max_detections": accuracy.max_detections,
        }
        row["ap_low"], row["ap_high"] = bootstrap.interval(accuracy.resamples)
        if best := accuracy.threshold:
            row |= dict(zip(_THRESHOLD, (best.value, best.precision, best.recall, best.f1), strict=True))
    return row
