"""From measured rows to one folder that runs them on a device."""

import contextlib
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workbench.analysis.class_thresholds import Target, class_thresholds, doubts, pooled_threshold
from workbench.analysis.frame import frame_of, record_of
from workbench.analysis.wording import listing
from workbench.device.schema.artifact import ArtifactFile, last_seen
from workbench.device.schema.row import Row
from workbench.device.shipped import check
from workbench.device.shipped.shipment import INDEX, Shipment, ShippedRow
from workbench.device.system.errors import InputError, UnavailableError
from workbench.device.system.hardware import usable_cores
from workbench.device.system.host import using_host
from workbench.device.system.progress import say
from workbench.device.system.storage import file_stem, write_text
from workbench.device.system.worker import StandingWorker, WorkerError
from workbench.models.origin import changed_file
from workbench.runtimes import RUNTIMES
from workbench.shipping.copies import NO_FILE, Copies
from workbench.shipping.device_files import hashes_in, write_device_files
from workbench.shipping.replacement import replacing_shipment


def write_shipment(rows: Sequence[Row], target: Path, aim: Target | None = None) -> None:
    runs, artifacts = frame_of(rows), list(map(measured_file, rows))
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


def measured_file(row: Row) -> ArtifactFile:
    record, name = row, f"{row.model} on {row.runtime}"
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


def how_to_remake(row: Row) -> str:
    command = row.command
    if " --out " not in command:
        command += f" --out {shlex.quote(str(row.folder))}"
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
