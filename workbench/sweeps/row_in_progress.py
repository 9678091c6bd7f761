"""A variant on one host at one thread count, and its record so far."""

import itertools
from typing import Any, NamedTuple

from workbench.measure.this_host import describe_host
from workbench.models.origin import remember_origin
from workbench.schema.artifact import ArtifactFile
from workbench.schema.notice import Kind, Notice
from workbench.schema.record import Record
from workbench.schema.results_folder import ResultsFolder
from workbench.sweeps.planned_variant import Failure, Ready
from workbench.sweeps.settings import Settings
from workbench.sweeps.step1_plan import Plan, not_installed
from workbench.system.errors import InputError, UnavailableError, status_of
from workbench.system.progress import say
from workbench.system.worker import WorkerError

ROW_ERRORS = (WorkerError, InputError, UnavailableError, OSError)


class Row(NamedTuple):
    record: Record
    artifact: ArtifactFile

    def having(self, **fields: Any) -> "Row":
        return Row(self.record.model_copy(update=fields), self.artifact)


Rows = list[Row | Record]  # a bare record is finished


def rows_of(plan: Plan, folder: ResultsFolder) -> Rows:
    rows: Rows = []
    for variant, host in itertools.product(plan.variants, plan.hosts):
        for threads in plan.threads(host):
            names: dict[str, Any] = variant.row_id(threads, host)._asdict() | {"host": host}
            record = Record(
                **names, command=plan.settings.command(), position=len(rows), max_ap_loss=plan.settings.max_ap_loss
            )
            record.search = variant.search
            state = variant.state if variant.runtime.library in host.versions else not_installed(variant.runtime)
            if isinstance(state, Failure):
                rows.append(fail(record, state.stage, state.error, folder))
            elif isinstance(state, Ready):
                rows.append(_with_file(record, state, plan.settings))
    return rows


def fail(record: Record, stage: str, error: Exception, folder: ResultsFolder) -> Record:
    status, cause = status_of(error), str(error)
    if status == "unavailable" and record.model_key and record.artifact:
        cause += " The exported file is kept in the cache: see the row's `file`."
    say(f"{record.model} on {record.runtime}, {record.precision}: {status}. {cause}")
    if isinstance(error, WorkerError) and error.log:
        folder.save_log(record, error.log)
    return folder.save(record.model_copy(update={"status": status, "stage": stage, "cause": cause}))


def _with_file(record: Record, ready: Ready, settings: Settings) -> Row:
    (artifact, recipe), host, notices = ready, record.host, []
    if record.threads > host.cores:
        notices.append(Notice(Kind.SLOW, f"{record.threads} threads share {host.cores} usable cores."))
    if recipe and recipe.convolution and settings.convolution == "auto" and host.cpu != describe_host().cpu:
        text = "The form of convolution was chosen on another kind of CPU. Try each `convolution`."
        notices.append(Notice(Kind.SLOW, text))
    made_from = {"model_key": recipe.weights_key, "origin": remember_origin(recipe.source)} if recipe else {}
    return Row(record, artifact).having(
        artifact=artifact.remembered(), notices=notices, exif=settings.exif, **made_from
    )
