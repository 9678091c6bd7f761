"""The sweep: export, time, profile and score, in that order, saving each row as it ends."""

import contextlib
import itertools
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm import tqdm

from workbench.analysis.frame import frame_of, load, write_csv
from workbench.coco.dataset import Dataset
from workbench.measure.accuracy import AccuracyPass, match_model, peers
from workbench.measure.gallery import gallery_path
from workbench.measure.jobs import Shot
from workbench.measure.machines import Machines, profile_alone
from workbench.measure.rounds import Entrant
from workbench.measure.timing import METHOD, time_side_by_side
from workbench.models.custom import Model
from workbench.schema.artifact import Artifact, ArtifactFile
from workbench.schema.record import Accuracy, Record
from workbench.sweeps.folder import ResultsFolder
from workbench.sweeps.plan import Plan, make_plan, not_installed
from workbench.sweeps.preparation import check_calibration, find_weights
from workbench.sweeps.settings import Settings
from workbench.sweeps.stages import STAGE_SECONDS, connect, export_missing, first_shot, open_data
from workbench.sweeps.variant import Variant
from workbench.system.errors import InputError, UnavailableError
from workbench.system.host import Host, describe_host
from workbench.system.storage import cache_in_use, key_of
from workbench.system.validation import validated
from workbench.system.worker import WorkerError

ROW_ERRORS = (WorkerError, InputError, UnavailableError, OSError)
SECONDS_PER_IMAGE = 10


def sweep(models: Sequence[str | Path | Model] | str | Path | Model | None = None, **parameters: Any) -> pd.DataFrame:
    """Measure every model on every runtime, and return the rows. Run it again to resume.

    The parameters are those of `workbench run --help`, with underscores: runtimes, precisions, threads, data, images,
    calibration, untrained, cluster, out, and so on.
    """
    return run_sweep(validated(Settings, {"models": models, **parameters}))


def run_sweep(settings: Settings) -> pd.DataFrame:
    folder = ResultsFolder(settings.folder)
    with cache_in_use(), contextlib.closing(connect(settings)) as machines:
        plan = make_plan(settings, machines.hosts)
        dataset = open_data(settings) if plan.scores_anything else None
        calibration = check_calibration(plan, dataset)
        with folder.claimed():
            find_weights(plan, dataset, calibration, download=True)
            folder.save_options(settings)
            records = _Sweep(plan, machines, dataset, folder).run()
            folder.drop_drafts()
            write_csv(load(folder.path), folder.path / "results.csv")
    return frame_of([(record, record.path_in(folder.path)) for record in records])


@dataclass
class _Row:
    variant: Variant
    record: Record

    @property
    def artifact(self) -> ArtifactFile:
        assert self.variant.artifact is not None
        return self.variant.artifact


class _Sweep:
    def __init__(self, plan: Plan, machines: Machines, dataset: Dataset | None, folder: ResultsFolder) -> None:
        self.plan, self.settings, self.machines = plan, plan.settings, machines
        self.dataset, self.folder = dataset, folder
        self.time_limit = self.settings.time_limit or STAGE_SECONDS
        self.scored: dict[str, Accuracy] = {}
        self.rows = [
            _Row(variant, self._blank_record(variant, host, threads, position))
            for position, (variant, host, threads) in enumerate(
                (variant, host, threads)
                for variant, host in itertools.product(plan.variants, plan.hosts)
                for threads in plan.threads(host)
            )
        ]

    def run(self) -> list[Record]:
        self._take_artifacts()
        export_missing(self.plan)
        self._take_artifacts()
        if len(self.plan.hosts) == 1:
            self._time_on(self.plan.hosts[0])
        else:
            hosts = ThreadPoolExecutor(len(self.plan.hosts))
            try:
                list(hosts.map(self._time_on, self.plan.hosts))
            finally:
                hosts.shutdown(wait=False)  # after Ctrl-C, closing the cluster is what ends them
        for row in self._well():
            try:
                row.record.accuracy = self._score(row)
                if not row.variant.recipe:
                    row.artifact.verify()  # latency and AP must come from the same bytes
            except ROW_ERRORS as error:
                self._fail(row, "accuracy", error)
            else:
                self.folder.save(row.record)
        return [row.record for row in self.rows]

    def _blank_record(self, variant: Variant, host: Host, threads: int, position: int) -> Record:
        warnings = [f"{threads} threads share {host.cores} usable cores."] * (threads > host.cores)
        measured_choice = variant.recipe and variant.recipe.convolution and self.settings.convolution == "auto"
        if measured_choice and host.cpu != describe_host().cpu:
            warnings.append("The form of convolution was chosen on another kind of CPU. Try each `convolution`.")
        return Record(
            model=variant.model,
            runtime=variant.runtime.name,
            precision=variant.precision,
            threads=threads,
            host=host,
            command=self.settings.command(),
            position=position,
            model_key=variant.recipe.weights_key if variant.recipe else None,
            warnings=warnings,
        )

    def _well(self) -> list[_Row]:
        return [row for row in self.rows if row.record.status == "ok"]

    def _fail(self, row: _Row, stage: str, error: Exception) -> None:
        record = row.record
        record.status = "unavailable" if isinstance(error, UnavailableError) else "failed"
        record.stage, record.cause, record.accuracy = stage, str(error), None
        if record.status == "unavailable" and row.variant.recipe and row.variant.artifact:
            record.cause += f" The exported file is kept in the cache, as artifacts/{row.artifact.path.name}."
        tqdm.write(
            f"{record.model} on {record.runtime}, {record.precision}: {record.status}. {record.cause}", sys.stderr
        )
        self.folder.save(record)
        if isinstance(error, WorkerError) and error.log:
            self.folder.save_log(record, error.log)

    def _take_artifacts(self) -> None:
        for row in self._well():
            if row.variant.error:
                self._fail(row, row.variant.stage, row.variant.error)
            elif row.variant.runtime.library not in row.record.host.versions:
                self._fail(row, "load", not_installed(row.variant.runtime))
            elif row.variant.artifact and not row.record.artifact:
                row.record.artifact = Artifact(**dict(row.artifact))
                row.artifact.remember()

    def _time_on(self, host: Host) -> None:
        rows = [row for row in self._well() if row.record.host == host]
        shot = first_shot(self.dataset)
        # Rows are compared only with those that took turns with them, so a change to any one times them all again.
        programs = sorted(
            (
                row.record.slot,
                row.artifact.sha256,
                row.artifact.method or "",
                key_of(row.artifact.manifest.processing()),
            )
            for row in rows
        )
        key = key_of(METHOD, host.model_dump(), programs, shot.sha256, shot.exif, self.settings.time_budget)
        for row in rows:
            for earlier in self.folder.earlier(row.record):
                if earlier.timing and earlier.timing.key == key:
                    row.record.timing, row.record.profile = earlier.timing, earlier.profile
        if untimed := [row for row in rows if not row.record.timing]:
            self._time(host, untimed, shot, key)
        unprofiled = [row for row in rows if row.record.timing and row.record.profile is None and self.settings.profile]
        for row in tqdm(unprofiled, "Profiling", unit="row", disable=not unprofiled):
            arguments = ([row.artifact], row.record.runtime, row.record.threads, shot, self.time_limit)
            try:
                row.record.profile = self.machines.call(host, profile_alone, *arguments)
            except ROW_ERRORS as error:  # the row's numbers stand without it
                row.record.warnings.append(f"Profiling failed: {error}")
            self.folder.save_draft(row.record)

    def _time(self, host: Host, rows: list[_Row], shot: Shot, key: str) -> None:
        artifacts = [row.artifact for row in rows]
        entrants = [Entrant(row.record.runtime, row.record.threads) for row in rows]
        limits = {"time_budget": self.settings.time_budget, "time_limit": self.time_limit}
        try:
            timings = time_side_by_side(self.machines, host, artifacts, entrants, shot, key=key, **limits)
        except WorkerError as error:  # the host is gone
            timings = [error] * len(rows)
        for row, timing in zip(rows, timings, strict=True):
            if isinstance(timing, Exception):
                self._fail(row, "timing", timing)
            else:
                row.record.timing = timing
                self.folder.save_draft(row.record)

    def _score(self, row: _Row) -> Accuracy | None:
        manifest, record = row.artifact.manifest, row.record
        if not (self.dataset and manifest.trained):
            return None
        hosts = peers(record.host, self.plan.hosts, manifest.precision)
        classes = match_model(manifest.classes, self.dataset, self.settings.class_map)
        job = AccuracyPass(row.artifact, record.runtime, hosts, self.dataset, classes)
        if gallery_path(self.folder.path, job.key).exists():
            self.scored |= {old.accuracy.key: old.accuracy for old in self.folder.earlier(record) if old.accuracy}
        if job.key not in self.scored:
            limit = self.settings.time_limit or STAGE_SECONDS + SECONDS_PER_IMAGE * len(self.dataset.photos)
            detections = job.detections(self.machines, f"{record.model} on {record.runtime}, {record.precision}", limit)
            self.scored[job.key] = job.score(detections, self.folder.path)
        return self.scored[job.key]
