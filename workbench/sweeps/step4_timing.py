"""Step 4: time the rows side by side, and then profile them."""

from concurrent.futures import ThreadPoolExecutor

from workbench.device.schema.notice import Kind, Notice
from workbench.device.schema.results_folder import ResultsFolder
from workbench.device.schema.row import Row
from workbench.device.system.host import Host
from workbench.device.system.progress import progress
from workbench.device.system.storage import key_of
from workbench.device.system.worker import WorkerError
from workbench.device.timing.machines import Machines, profile_alone
from workbench.device.timing.rounds import Configuration
from workbench.device.timing.side_by_side import METHOD, time_side_by_side
from workbench.processing.photos import PhotoFile
from workbench.sweeps.machines_and_data import STAGE_SECONDS
from workbench.sweeps.row_in_progress import ROW_ERRORS, Pending, Rows, fail
from workbench.sweeps.settings import Settings


def time_rows(rows: Rows, settings: Settings, machines: Machines, photo: PhotoFile, folder: ResultsFolder) -> Rows:
    def on_host(host: Host) -> Rows:
        own = [row for row in rows if isinstance(row, Pending) and row.record.host == host]
        timed = _timed(own, host, settings, machines, photo, folder)
        if not (settings.profile and any(isinstance(row, Pending) and row.record.profile is None for row in timed)):
            return timed
        return [_profiled(row, settings, machines, photo, folder) for row in progress(timed, "Profiling", unit="row")]

    threads = ThreadPoolExecutor(len(machines.hosts))
    try:  # one host stays on this thread, which is the one that Ctrl-C reaches
        timed = (threads.map if len(machines.hosts) > 1 else map)(on_host, machines.hosts)
        return [row for row in rows if isinstance(row, Row)] + [row for own in timed for row in own]
    finally:
        threads.shutdown(wait=False)  # after Ctrl-C, closing the cluster is what ends them


def _timed(
    rows: list[Pending], host: Host, settings: Settings, machines: Machines, photo: PhotoFile, folder: ResultsFolder
) -> Rows:
    # Rows are compared only with those that took turns with them, so a change to any one times them all again.
    programs = sorted((record.slot, artifact.key) for record, artifact in rows)
    key = key_of(METHOD, host.model_dump(), programs, photo.sha256, photo.exif, settings.time_budget)
    done: Rows = []
    untimed = []
    for row in rows:
        same = [old for old in folder.earlier(row.record) if old.timing and old.timing.key == key]
        if same:
            done.append(row.having(timing=same[-1].timing, profile=same[-1].profile))
        else:
            untimed.append(row)
    if not untimed:
        return done
    artifacts = [row.artifact for row in untimed]
    configurations = [Configuration(row.record.runtime, row.record.threads) for row in untimed]
    limits = {"time_budget": settings.time_budget, "time_limit": settings.time_limit or STAGE_SECONDS}
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    try:
        with progress(None, f"Timing {len(untimed)} row(s)", 1, bar_format=layout) as bar:

            def show(share: float, note: str) -> None:
                bar.n = share
                bar.set_postfix_str(note)

            timings = time_side_by_side(
                machines, host, artifacts, configurations, photo, key=key, on_progress=show, **limits
            )
            bar.n = bar.total  # timing may end within its budget, and a notebook paints an unfinished bar red
    except WorkerError as error:  # the host is gone
        timings = [error] * len(untimed)
    for row, timing in zip(untimed, timings, strict=True):
        if isinstance(timing, Exception):
            done.append(fail(row.record, "timing", timing, folder))
        else:
            done.append(row := row.having(timing=timing))
            folder.save_draft(row.record)
    return done


def _profiled(
    row: Pending | Row, settings: Settings, machines: Machines, photo: PhotoFile, folder: ResultsFolder
) -> Pending | Row:
    if isinstance(row, Row) or (record := row.record).profile is not None:
        return row
    arguments = ([row.artifact], record.runtime, record.threads, photo, settings.time_limit or STAGE_SECONDS)
    try:
        row = row.having(profile=machines.call(record.host, profile_alone, *arguments))
    except ROW_ERRORS as error:  # the row's numbers stand without it
        row = row.having(notices=[*record.notices, Notice(Kind.OTHER, f"Profiling failed: {error}")])
    folder.save_draft(row.record)
    return row
