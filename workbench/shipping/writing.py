"""From measured rows to one folder that runs them on a device."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from workbench.analysis.class_thresholds import Target, class_thresholds, doubts, pooled_threshold
from workbench.analysis.folder import command_to_repeat
from workbench.analysis.wording import listing
from workbench.datasets.classes import has_class
from workbench.device.schema.artifact import ArtifactFile, TensorSpec, last_seen
from workbench.device.schema.row import Row
from workbench.device.shipped import check
from workbench.device.shipped.shipment import INDEX, Shipment, ShippedRow
from workbench.device.system.errors import InputError, UnavailableError
from workbench.device.system.hardware import usable_cores
from workbench.device.system.host import using_host
from workbench.device.system.progress import say
from workbench.device.system.storage import file_stem, write_text
from workbench.device.system.worker import StandingWorker, WorkerError
from workbench.models.origin import changed_file, given_files
from workbench.runtimes import RUNTIMES
from workbench.shipping.copies import NO_FILE, Copies
from workbench.shipping.device_files import hashes_in, write_device_files
from workbench.shipping.replacement import replacing_shipment


def write_shipment(rows: Sequence[Row], target: Path, aim: Target | None = None) -> None:
    """The first row is the folder's default. With an `aim`, each class gets a threshold of its own."""
    distinct: dict[object, tuple[Row, ArtifactFile]] = {}
    for row in rows:  # The same file at another thread count, or on another host, is nothing more to ship.
        file = _named_as_scored(measured_file(row), row)
        distinct.setdefault((row.model, row.runtime, file.key), (_for_strangers(row), file))
    with replacing_shipment(target) as folder, contextlib.closing(StandingWorker()) as helper:
        check.draw_photo(folder)
        copies, shipped = Copies(folder), dict[str, ShippedRow]()
        for row, file in distinct.values():
            name = file_stem(row.model, row.runtime, row.precision)
            name += f"-{len(shipped) + 1}" if name in shipped else ""
            thresholds, copy = _thresholds(row, aim) if aim else {}, copies.add(row.model, file)
            shipped[name] = ShippedRow(
                name=name,
                file=copy.path.name,
                record=row.having(timing=None, profile=None),
                expected=_write_check(row, name, copy, helper),
                fps=1000 / row.timing.end_to_end.value if row.timing else None,
                classes=file.manifest.classes,
                thresholds=thresholds,
            )
        write_device_files(folder, [row for row, _ in distinct.values()], list(shipped.values()), aim)
        write_text(folder / INDEX, Shipment(rows=list(shipped.values()), files=hashes_in(folder)).model_dump_json())


def measured_file(row: Row) -> ArtifactFile:
    """The very file behind the row's figures, or else an error that says why the row cannot be shipped."""
    name, runtime = f"{row.model} on {row.runtime}", RUNTIMES[row.runtime]
    if not row.ok or row.artifact is None:
        raise InputError(f"{name} is {row.status}, so it cannot be shipped: {row.cause}")
    if not runtime.format.inspector:
        raise InputError(NO_FILE)
    if row.host.versions.get(runtime.library, "").startswith("1.5.") and row.artifact.method:
        raise InputError("Before 1.6, ExecuTorch's Python extension needs torch. Upgrade it, and measure again.")
    if changed := changed_file(row):
        cause = f"{changed} has changed since it was measured"
    elif not ((seen := last_seen(row.artifact)) and seen.is_intact()):
        cause = "Its file is not on this machine, or the cache was cleared or damaged"
    elif row.accuracy and not row.accuracy.class_of_slot and "--class-map" in row.command:
        cause = "The release that scored it did not store its class map"
    else:
        if row.stale:
            say(f"{name} is out of date: later rows of its name come from other weights.")
        return seen
    raise InputError(f"Cannot ship {name}. {cause}. {how_to_remake(row)}")


def how_to_remake(row: Row) -> str:
    return f"This makes and measures it again:\n  {command_to_repeat(row)}"


def _for_strangers(row: Row) -> Row:
    """Without its command and its search, which name the user's folders even where their paths are relative."""
    name, files = row.model, given_files(row)
    if row.format < 4 and files and files[0].stem in ("model", "inference_model"):  # then named after its folder
        name = re.sub(f"^{re.escape(files[0].parent.name)}(?=$|[@#])", files[0].name, name)
    return row.shareable().having(model=name, command="", search=None)


def _named_as_scored(file: ArtifactFile, row: Row) -> ArtifactFile:
    """With the data's name for each class that a class map renamed. Another spelling of one name stays the model's."""
    scored, classes = row.accuracy.class_of_slot if row.accuracy else {}, dict(file.manifest.classes)
    for slot, name in scored.items():
        if classes[slot] in scored.values() or not has_class({slot: name}, classes[slot]):
            classes[slot] = name
    return file.with_classes(classes)


def _thresholds(row: Row, aim: Target) -> dict[int, float]:
    if not ((accuracy := row.accuracy) and row.artifact):
        raise InputError(f"{row.model} has no AP, so no threshold can be set for {aim}.")
    lines = class_thresholds(accuracy, aim)
    if said := doubts(lines):
        say(f"For {aim}: {said}")
    by_class, others = {line.category: line.threshold for line in lines}, pooled_threshold(accuracy, aim)
    if unscored := accuracy.unmatched_model_classes:
        say(f"The data lacks {listing(unscored)}, which got {others:.7g}.")
    return {slot: by_class.get(accuracy.class_of_slot.get(slot, ""), others) for slot in row.artifact.manifest.classes}


def _write_check(row: Row, name: str, copy: ArtifactFile, helper: StandingWorker) -> list[TensorSpec]:
    threads = min(row.threads, usable_cores())
    try:
        with using_host(alone=False):
            return helper.get().call(check.write_check, copy.path.parent, name, copy, row.runtime, threads)
    except WorkerError as error:
        raise UnavailableError(f"Cannot run {name} here, which its check needs: {error}") from None
