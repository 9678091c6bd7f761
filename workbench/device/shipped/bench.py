"""The sweep that a shipped folder runs on its device: the check and the timing, saved as ordinary records."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from workbench.device.schema.notice import Kind, Notice
from workbench.device.schema.results_folder import ResultsFolder
from workbench.device.schema.row import Row
from workbench.device.shipped.check import PHOTO
from workbench.device.shipped.detector import ShippedDetector
from workbench.device.shipped.shipment import Shipment
from workbench.device.system.errors import InputError, UnavailableError, status_of
from workbench.device.system.progress import say
from workbench.device.system.storage import file_sha256
from workbench.device.system.worker import StandingWorker, WorkerError
from workbench.device.timing.machines import ThisMachine
from workbench.device.timing.rounds import Configuration
from workbench.device.timing.side_by_side import time_side_by_side
from workbench.processing.photos import PhotoFile, check_photo

TIME_LIMIT = 1800


def bench(
    folder: Path, out: Path, time_budget: float, threads: Sequence[int], command: str, photo: Path | None
) -> list[Row]:
    """Each row keeps the AP of its bytes, unless this machine fails their check."""
    check_photo(photo := photo or folder / PHOTO)
    results, shipped = ResultsFolder(out), Shipment.of(folder).rows
    with (
        results.claimed(),
        contextlib.closing(ThisMachine()) as machine,
        contextlib.closing(StandingWorker()) as helper,
    ):
        [host], records, artifacts = machine.hosts, list[Row](), []
        for row in shipped:
            here: dict[str, object] = {"host": host, "command": command, "on_device": False}
            # What is wrong with the model or its data is wrong here too.
            here["notices"] = kept = [notice for notice in row.record.notices if notice.kind != Kind.SLOW]
            here["scored_on"] = row.record.scored_on or row.record.host.cpu
            try:
                (worker := helper.get(TIME_LIMIT)).hold(ShippedDetector, folder, row.name, 0)
                if fault := worker.call("check"):
                    withheld = Notice(Kind.COLLAPSED, f"{fault} Its AP is withheld.")
                    here |= {"accuracy": None, "notices": [*kept, withheld]}
            except (WorkerError, InputError, UnavailableError) as error:
                here |= _failure("load", error)
            for count in dict.fromkeys(threads or [min(row.record.threads, host.cores)]):
                records.append(row.record.model_copy(update=here | {"threads": count, "position": len(records)}))
                artifacts.append(row.artifact(folder))
        helper.close()
        ready = [record for record in records if record.status == "ok"]
        say(f"Timing {len(ready)} row(s), for about {time_budget * len(ready):g} s.")
        timings = time_side_by_side(
            machine,
            host,
            [artifacts[record.position] for record in ready],
            [Configuration(record.runtime, record.threads) for record in ready],
            PhotoFile(photo, file_sha256(photo), "apply"),
            key="",
            time_budget=time_budget,
            time_limit=TIME_LIMIT,
        )
        for record, timing in zip(ready, timings, strict=True):
            outcome = _failure("timing", timing) if isinstance(timing, Exception) else {"timing": timing}
            records[record.position] = record.model_copy(update=outcome)
        return list(map(results.save, records))


def _failure(stage: str, error: Exception) -> dict[str, object]:
    return {"status": status_of(error), "stage": stage, "cause": str(error), "accuracy": None}
