"""Cheap measurements of one model at any size, made with the sweep's own steps and kept in its caches."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from workbench.datasets.dataset import Dataset, spread
from workbench.device.schema import latency
from workbench.device.schema.accuracy import Resamples
from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.latency import Timing
from workbench.device.schema.precision import FULL, PRECISIONS
from workbench.device.schema.results_folder import ResultsFolder
from workbench.device.schema.row import Row
from workbench.device.system.errors import SizeError
from workbench.device.system.host import using_host
from workbench.device.system.storage import key_of, read_checked, write_text
from workbench.device.system.worker import StandingWorker, WorkerError
from workbench.device.timing.machines import Machines
from workbench.device.timing.rounds import Configuration
from workbench.device.timing.side_by_side import time_side_by_side
from workbench.measure.accuracy_pass import AccuracyPass
from workbench.models.spec import Spec
from workbench.scoring import bootstrap, scores
from workbench.sweeps.machines_and_data import STAGE_SECONDS, first_photo
from workbench.sweeps.planned_variant import Failure, Ready, Variant
from workbench.sweeps.size_search.ladders import Size
from workbench.sweeps.step1_plan import Plan, make_plan
from workbench.sweeps.step2_recipes import find_weights
from workbench.sweeps.step3_export import make_files

RESAMPLES = 200
SECONDS_OF_TIMING = 2  # for each row


class Option(NamedTuple):
    """A way to run any one size."""

    runtime: str
    precision: str

    @property
    def calibrated(self) -> bool:
        """Whether its file takes long to make."""
        return PRECISIONS[self.precision].calibrated


PLAIN = Option("onnxruntime", FULL)  # AP in fp32 is the same on every runtime, so this one scouts for all
Candidate = tuple[Size, Option]


class Costs(BaseModel):
    latency_ms: float
    p90_ms: float
    processing_ms: float
    peak_memory_mb: float
    size_mb: float


class Scout:
    def __init__(self, spec: Spec, plan: Plan, dataset: Dataset, machines: Machines, folder: ResultsFolder) -> None:
        self.spec, self.plan, self.dataset = spec, plan, dataset
        self._machines, self._folder = machines, folder
        self._helper = StandingWorker()
        self.variants: dict[Candidate, Variant] = {}
        self._scores: dict[tuple[Size, int], Resamples | None] = {}

    def close(self) -> None:
        self._helper.close()

    def make(self, wanted: Sequence[Candidate], *, finalists: bool = False) -> None:
        """Export these, side by side. Raises SizeError if the model needs another step between its sizes."""
        wanted = [row for row in wanted if finalists or row not in self.variants]
        self.variants |= self._made(wanted, finalists=finalists)

    def _made(
        self, wanted: Sequence[Candidate], *, finalists: bool = False, drafts: bool = False
    ) -> dict[Candidate, Variant]:
        planned: dict[Candidate, Variant] = {}
        for size in dict.fromkeys(size for size, _ in wanted):
            planned |= {
                (size, option): variant for option, variant in self._planned(size).items() if (size, option) in wanted
            }
        plan = replace(self.plan, variants=list(planned.values()))
        plan = find_weights(plan, self.dataset, download=True, drafts=drafts)
        made = make_files(plan, self.dataset if finalists else None).variants
        for variant in made:
            if isinstance(variant.state, Failure) and isinstance(variant.state.error, SizeError):
                raise variant.state.error
        return dict(zip(planned, made, strict=True))

    def _planned(self, size: Size) -> dict[Option, Variant]:
        settings = self.plan.settings
        asked: dict[str, object] = {
            "models": [str(self.spec.at(size))],
            "runtimes": [*{PLAIN.runtime, *settings.runtimes}],
        }
        asked["precisions"] = [*{FULL, *settings.precisions}]
        variants = make_plan(settings.model_copy(update=asked), self.plan.hosts, helper=self._helper).variants
        # The user's own file runs as it is, also in fp16 or int8, and then stands in for fp32.
        as_given = {
            Option(each.runtime.name, FULL): each
            for each in variants
            if isinstance(each.state, Ready) and each.precision != "bf16"
        }
        return as_given | {Option(each.runtime.name, each.precision): each for each in variants}

    def score(self, size: Size, photos: int) -> Resamples | None:
        """On that many photos from all over the dataset. None if the model does not run at this size."""
        if (size, photos) not in self._scores:
            artifact = _file(self.variants.get((size, PLAIN)))
            self._scores[size, photos] = self._scored(artifact, photos) if artifact else None
        return self._scores[size, photos]

    def _scored(self, artifact: ArtifactFile, photos: int) -> Resamples | None:
        settings, part = self.plan.settings, self.dataset.part(spread(range(len(self.dataset.photos)), photos))
        job = AccuracyPass(artifact, PLAIN.runtime, self.plan.hosts[:1], part, settings.class_map)
        try:
            found = job.detections(self._machines, str(self.spec), settings.time_limit or STAGE_SECONDS)
        except WorkerError:
            return None
        with using_host(alone=False):
            matches = scores.evaluate(job.dataset, [each.relabelled(job.classes.index) for each in found]).matches
            return bootstrap.resample(matches, RESAMPLES)

    def costs(self, rows: Sequence[Candidate], *, drafts: bool = False) -> dict[Candidate, Costs]:
        """Briefly timed side by side, each at its best thread count. Drafts are made for this, and never scored."""
        trials = self._trials(rows, self._made(rows, drafts=True) if drafts else self.variants)
        settings = self.plan.settings
        if not read_checked(_Timed, path := self._kept_at(trials, "brief")):
            timings = time_side_by_side(
                self._machines,
                self.plan.hosts[0],
                [trial.file for trial in trials],
                [Configuration(trial.row[1].runtime, trial.threads) for trial in trials],
                first_photo(self.dataset),
                key=path.stem,
                time_budget=min(SECONDS_OF_TIMING, settings.time_budget),
                time_limit=settings.time_limit or STAGE_SECONDS,
            )
            _keep(path, trials, timings)
        return _kept(path, trials)

    def full_costs(self, rows: Collection[Candidate], timed: Sequence[Row]) -> dict[Candidate, Costs]:
        """From the sweep's timing of these rows: the one given, or else an earlier run's. Empty if there is none."""
        trials = self._trials(rows, self.variants)
        path = self._kept_at(trials, self.plan.settings.time_budget)
        if timed:
            timings = {record.id: record.timing for record in timed}
            ids = [self.variants[trial.row].row_id(trial.threads, self.plan.hosts[0]) for trial in trials]
            _keep(path, trials, list(map(timings.get, ids)))
        return _kept(path, trials)

    def _trials(self, rows: Collection[Candidate], variants: Mapping[Candidate, Variant]) -> list["_Trial"]:
        counts = self.plan.threads(self.plan.hosts[0])
        return [_Trial(row, file, threads) for row in rows if (file := _file(variants.get(row))) for threads in counts]

    def _kept_at(self, trials: list["_Trial"], effort: str | float) -> Path:
        """Timings stay in the results folder, so that a resumed search takes the same turns."""
        timed = [(trial.row, trial.file.key, trial.threads) for trial in trials]
        key = key_of(self.plan.hosts[0].model_dump(), first_photo(self.dataset).sha256, timed, effort)
        return self._folder.path / "search" / f"{key}.json"


class _Trial(NamedTuple):
    row: Candidate
    file: ArtifactFile
    threads: int


class _Timed(BaseModel):
    costs: list[Costs | None]


def _file(variant: Variant | None) -> ArtifactFile | None:
    return variant.state.artifact if variant and isinstance(variant.state, Ready) else None


def _keep(path: Path, trials: list[_Trial], timings: Sequence[Timing | Exception | None]) -> None:
    pairs = zip(trials, timings, strict=True)
    costs = [_costs(timing, trial.file) if isinstance(timing, Timing) else None for trial, timing in pairs]
    write_text(path, _Timed(costs=costs).model_dump_json())


def _kept(path: Path, trials: list[_Trial]) -> dict[Candidate, Costs]:
    if (stored := read_checked(_Timed, path)) is None:
        return {}
    timed = [(trial.row, costs) for trial, costs in zip(trials, stored.costs, strict=True) if costs]
    return dict(sorted(timed, key=lambda pair: -pair[1].latency_ms))  # so that each row's fastest stays


def _costs(timing: Timing, file: ArtifactFile) -> Costs:
    processes = timing.processes
    calls, whole = latency.samples(processes), latency.samples(processes, end_to_end=True)
    return Costs(
        latency_ms=float(np.median(calls)),
        p90_ms=float(np.percentile(calls, 90)),
        processing_ms=float(np.median(whole) - np.median(calls)),
        peak_memory_mb=max(process.peak_memory_mb for process in processes),
        size_mb=file.size_bytes / 1e6,
    )
