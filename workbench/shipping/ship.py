"""From measured rows to one folder that runs them on a device."""

import contextlib
import shlex
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.analysis import stored_verdict
from workbench.analysis.class_thresholds import Target, class_thresholds, doubts, pooled_threshold
from workbench.analysis.frame import as_runs, folder_of, record_of
from workbench.analysis.standing import changed_file
from workbench.analysis.stored_verdict import StoredVerdict
from workbench.analysis.wording import listing, row_label
from workbench.runtimes import RUNTIMES
from workbench.schema.artifact import ArtifactFile, last_seen
from workbench.schema.options import Limits
from workbench.schema.row_id import RowId
from workbench.shipping import check
from workbench.shipping.copies import NO_FILE, Copies
from workbench.shipping.device_files import hashes_in, write_device_files
from workbench.shipping.replacement import replacing_shipment
from workbench.shipping.shipment import INDEX, Shipment, ShippedRow
from workbench.system.errors import InputError, UnavailableError, stoppable
from workbench.system.hardware import usable_cores
from workbench.system.host import using_host
from workbench.system.progress import say
from workbench.system.storage import file_stem, home_expanded, read_checked, write_text
from workbench.system.validation import validated
from workbench.system.worker import StandingWorker, WorkerError
from workbench.system.written import Written


@stoppable()
def ship(
    rows: pd.Series | pd.DataFrame,
    out: str | Path,
    *,
    min_precision: float | None = None,
    min_recall: float | None = None,
) -> Path:
    """Write a folder that runs these rows on a device, and return its path.

    rows: One row, such as `recommend(runs).best`, or a DataFrame of several, of which the first is the default.
    out: A new or empty folder, or one that `ship` wrote before. Files that you added to it stay.
    min_precision, min_recall: One of them, from 0 to 1, gives each class the threshold at which it reaches that.
    """
    if rows is None or (runs := as_runs(rows)).empty:
        raise InputError("There is no row to ship.")
    aim = Target.of(validated(Limits, {"min_precision": min_precision, "min_recall": min_recall}))
    write_shipment(runs, target := home_expanded(out), aim)
    _say_if_not_the_verdict(runs.iloc[0])
    return Written.at(target, "A folder that runs on a device", target / "README.md")


def write_shipment(runs: pd.DataFrame, target: Path, aim: Target | None = None) -> None:
    artifacts = [measured_file(row) for row in runs.itertuples()]
    thresholds = [_thresholds(row, aim) if aim else {} for row in runs.itertuples()]
    with replacing_shipment(target) as folder, contextlib.closing(StandingWorker()) as helper:
        check.draw_photo(folder)
        copies, shipped, described = Copies(folder), dict[object, ShippedRow](), []
        for row, artifact, by_slot in zip(runs.itertuples(), artifacts, thresholds, strict=True):
            # The same file at another thread count, or on another host, is nothing more to ship.
            if (identity := (row.model, row.runtime, artifact.key)) not in shipped:
                name = file_stem(row.model, row.runtime, row.precision)
                name += f"-{len(shipped) + 1}" if any(name == other.name for other in shipped.values()) else ""
                shipped[identity] = _shipped(row, name, copies.add(row.model, artifact), folder, helper)
                shipped[identity].thresholds = by_slot
                described.append((row, shipped[identity]))
        write_device_files(folder, described, aim)
        write_text(folder / INDEX, Shipment(rows=list(shipped.values()), files=hashes_in(folder)).model_dump_json())


def measured_file(row: Any) -> ArtifactFile:
    record, name = record_of(row), f"{row.model} on {row.runtime}"
    if record.status != "ok" or record.artifact is None:
        raise InputError(f"{name} is {record.status}, so it cannot be shipped: {record.cause}")
    if not RUNTIMES[record.runtime].format.inspector:
        raise InputError(NO_FILE)
    if record.host.versions.get(RUNTIMES[record.runtime].library, "").startswith("1.5.") and record.artifact.method:
        raise InputError("Before 1.6, ExecuTorch's Python extension needs torch. Upgrade it, and measure again.")
    seen, changed = last_seen(record.artifact), changed_file(record)
    if seen and seen.is_intact() and not changed:
        if row.stale:
            say(f"{name} is out of date: later rows of its name come from other weights.")
        return seen
    cause = "Its file is not on this machine, or the cache was cleared or damaged"
    if changed:
        cause = f"{changed} has changed since it was measured"
    raise InputError(f"Cannot ship {name}. {cause}. {how_to_remake(row)}")


def how_to_remake(row: Any) -> str:
    command = record_of(row).command
    if " --out " not in command:
        command += f" --out {shlex.quote(str(folder_of(row)))}"
    return f"This makes and measures it again:\n  {command}"


def _thresholds(row: Any, aim: Target) -> dict[int, float]:
    record = record_of(row)
    if not (record.accuracy and record.artifact):
        raise InputError(f"{row.model} has no AP, so no threshold can be set for {aim}.")
    lines = class_thresholds(record.accuracy, aim)
    if said := doubts(lines):
        say(f"For {aim}: {said}")
    by_class, others = {line.category: line.threshold for line in lines}, pooled_threshold(record.accuracy, aim)
    if unscored := record.accuracy.unmatched_model_classes:
        say(f"The data lacks {listing(unscored)}, which got {others:.7g}.")
    return {
        slot: by_class.get(record.accuracy.class_of_slot.get(slot, ""), others)
        for slot in record.artifact.manifest.classes
    }


def _say_if_not_the_verdict(row: pd.Series) -> None:
    verdict = read_checked(StoredVerdict, folder_of(row) / stored_verdict.FILE)
    if (best := verdict and verdict.decision and verdict.decision.best) and RowId.of(best) != RowId.of(row):
        both = pd.DataFrame([RowId.of(best), RowId.of(row)])
        say(f"This is another row than the report's: {row_label(row, both)}, where it names {row_label(best, both)}.")


def _shipped(row: Any, name: str, artifact: ArtifactFile, folder: Path, helper: StandingWorker) -> ShippedRow:
    record = record_of(row).model_copy(update={"timing": None, "profile": None})
    try:
        with using_host(alone=False):
            threads = min(record.threads, usable_cores())
            expected = helper.get().call(check.write_check, folder, name, artifact, record.runtime, threads)
    except WorkerError as error:
        raise UnavailableError(f"Cannot run {name} here, which its check needs: {error}") from None
    return ShippedRow(
        name=name, file=artifact.path.name, record=record, expected=expected, fps=1000 / row.end_to_end_ms
    )
