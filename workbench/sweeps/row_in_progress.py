"""A variant on one host at one thread count, and its record so far."""

import itertools
from typing import Any, NamedTuple

from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.notice import Kind, Notice
from workbench.device.schema.results_folder import ResultsFolder
from workbench.device.schema.row import Row
from workbench.device.system.errors import InputError, UnavailableError, status_of
from workbench.device.system.host import describe_host
from workbench.device.system.progress import say
from workbench.device.system.worker import WorkerError
from workbench.models.origin import remember_origin
from workbench.sweeps.planned_variant import Failure, Ready
from workbench.sweeps.settings import Settings
from workbench.sweeps.step1_plan import Plan, not_installed

ROW_ERRORS = (WorkerError, InputError, UnavailableError, OSError)


class Pending(NamedTuple):
    record: Row
    artifact: ArtifactFile

    def having(self, **fields: Any) -> "Pending":
        return Pending(self.record.model_copy(update=fields), self.artifact)


Rows = list[Pending | Row]  # a bare record is finished


def rows_of(plan: Plan, folder: ResultsFolder) -> Rows:
    rows: Rows = []
    for variant, host in itertools.product(plan.variants, plan.hosts):
        for threads in plan.threads(host):
            names: dict[str, Any] = variant.row_id(threads, host)._asdict() | {"host": host}
            record = Row(
                **names, command=plan.settings.command(), position=len(rows), max_ap_loss=plan.settings.max_ap_loss
            )
            record = record.having(search=variant.search)
            state = variant.state if variant.runtime.library in host.versions else not_installed(variant.runtime)
            if isinstance(state, Failure):
                rows.append(fail(record, state.stage, state.error, folder))
            elif isinstance(state, Ready):
                rows.append(_with_file(record, state, plan.settings))
    return rows


def fail(record: Row, stage: str, error: Exception, folder: ResultsFolder) -> Row:
    status, cause = status_of(error), str(error)
    if status == "unavailable" and record.model_key and record.artifact:
        cause += " The exported file is kept in the cache: see the row's `file`."
    say(f"{record.model} on {record.runtime}, {record.precision}: {status}. {cause}")
    if isinstance(error, WorkerError) and error.log:
        folder.save_log(record, error.log)
    return folder.save(record.model_copy(update={"status": status, "stage": stage, "cause": cause}))


def _with_file(record: Row, ready: Ready, settings: Settings) -> Pending:
    (artifact, recipe), host, notices = ready, record.host, []
    if record.threads > host.cores:
        notices.append(Notice(Kind.SLOW, f"{record.threads} threads share {host.cores} usable cores."))
    if recipe and recipe.convolution and settings.convolution == "auto" and host.cpu != describe_host().cpu:
        text = "The form of convolution was chosen on another kind of CPU. Try each `convolution`."
        notices.append(Notice(Kind.SLOW, text))
    made_from = {"model_key": recipe.weights_key, "origin": remember_origin(recipe.source)} if recipe else {}
    return Pending(record, artifact).having(
        artifact=artifact.remembered(), notices=notices, exif=settings.exif, **made_from
    )
