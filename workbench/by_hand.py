"""A sweep's stages one at a time, for one model. notebooks/by_hand.ipynb shows them."""

import contextlib
import functools
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.analysis.breakdown import CURVE, class_ap, threshold_curve
from workbench.analysis.comparison import contrast
from workbench.analysis.frame import frame_of
from workbench.analysis.standing import with_standing
from workbench.device.detector import Detector, named
from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.results_folder import ResultsFolder
from workbench.device.schema.row import VARIANT, Row
from workbench.device.system.errors import InputError, SweepError, stoppable
from workbench.device.system.host import describe_host, using_host
from workbench.device.system.progress import progress
from workbench.device.system.storage import cache_in_use, home_expanded
from workbench.device.system.validation import validated
from workbench.device.system.worker import Worker
from workbench.device.timing.machines import Machines
from workbench.measure.accuracy_pass import AccuracyPass
from workbench.models.custom import Model
from workbench.processing.boxes import BOX
from workbench.processing.decoders import OwnDecoder, postprocess
from workbench.processing.photos import AnyPhoto, read_photo
from workbench.runtimes import RUNTIMES
from workbench.runtimes.protocol import Session
from workbench.scoring.scores import METRICS
from workbench.shipping.copies import NO_FILE, Copies
from workbench.sweeps.machines_and_data import STAGE_SECONDS, connect, first_photo, open_data
from workbench.sweeps.planned_variant import Failure, Ready
from workbench.sweeps.row_in_progress import Pending, Rows, rows_of
from workbench.sweeps.settings import Settings
from workbench.sweeps.step1_plan import Plan, make_plan
from workbench.sweeps.step2_recipes import find_weights
from workbench.sweeps.step3_export import export_missing
from workbench.sweeps.step4_timing import time_rows


@stoppable()
def export_model(
    model: str | Path | Model,
    runtime: str,
    out: str | Path = "exports",
    *,
    precision: str | None = None,
    **settings: Any,
) -> Path:
    """Export one model for one runtime into the folder `out`, and return the file. Its manifest lies beside it.

    settings: Those of `wb.sweep` that bear on an export, such as `calibration` and `untrained`.
    """
    plan, artifact = _prepared(model, runtime, precision, settings)
    if not (variant := plan.variants[0]).runtime.format.inspector:
        raise InputError(NO_FILE)
    (folder := home_expanded(out)).mkdir(parents=True, exist_ok=True)
    return Copies(folder).add(variant.model, artifact).path


class Runner:
    """One model, loaded in one runtime. That lives in a process of its own, so a crash leaves the kernel alone.

    model: A file, or anything else that `wb.sweep` takes, which is then exported.
    runtime: The default is ONNX Runtime or, for a .pte, ExecuTorch.
    settings: Those of `wb.sweep`, such as `threads`, `calibration` and `exif`.
    """

    @stoppable()
    def __init__(
        self, model: str | Path | Model, runtime: str | None = None, *, precision: str | None = None, **settings: Any
    ) -> None:
        self._plan, self._artifact = _prepared(model, runtime, precision, settings)
        self.model, self.runtime = self._plan.variants[0].model, self._plan.variants[0].runtime.name
        self.manifest, self.threads = self._artifact.manifest, self._plan.threads(self._plan.hosts[0])[0]
        self._worker = self._load()

    def __repr__(self) -> str:
        return f"<Runner of {self.model} on {self.runtime}: {self.manifest.precision}, threads={self.threads}>"

    def inputs(self, photo: AnyPhoto) -> list[np.ndarray]:
        """What the model is fed for a photo, which is a path or a (height, width, 3) array of RGB uint8."""
        return self._detector().prepare(photo).inputs

    @stoppable()
    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The model's raw outputs."""
        if not self._worker.alive:
            self._worker = self._load()
        self._worker.seconds_used = 0
        try:
            with using_host(alone=False):
                return self._worker.call("run", list(inputs))
        except KeyboardInterrupt:  # or the next call would get this one's answer
            self.close()
            raise

    def detect(self, photo: AnyPhoto, threshold: float = 0.5, *, decoder: OwnDecoder | None = None) -> pd.DataFrame:
        """A line for each detection, best first: category, score, and x, y, width and height in the photo's pixels.

        decoder: A function in place of the manifest's decoder. It takes the outputs as its arguments, and returns
            boxes (n, 4) as x1, y1, x2, y2 in the input's pixels, scores (n,) and class slots (n,).
        """
        found = named(self._detector()(photo, threshold, decoder), self.manifest)
        lines = [(each["category"], each["score"], *each["bbox"]) for each in found]
        return pd.DataFrame(lines, columns=["category", "score", *BOX]).astype(dict.fromkeys(["score", *BOX], float))

    def decode(self, *outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The manifest's decoder in the form of one of your own, to start from: corners, scores and class slots."""
        found = postprocess(outputs, self.manifest.size, self.manifest)
        return np.hstack([found.boxes[:, :2], found.boxes[:, :2] + found.boxes[:, 2:]]), found.scores, found.classes

    def close(self) -> None:
        """Free its process. The next call starts another."""
        self._worker.close()

    def _detector(self) -> Detector:
        return Detector(self.manifest, self.run, self._plan.settings.exif)

    def _load(self) -> Worker:
        self._artifact.verify()
        worker = Worker(self._plan.settings.time_limit or STAGE_SECONDS)
        weakref.finalize(self, worker.close)
        worker.hold(_session, self._artifact, self.runtime, self.threads)
        return worker


@stoppable()
def time_runners(*runners: Runner, time_budget: float = 20) -> pd.DataFrame:
    """Latency with 95% intervals, and its ratio to the first runner's. They take turns, as in a sweep.

    time_budget: Seconds of timing for each.
    """
    if not runners:
        raise InputError("Give at least one Runner to time.")
    settings = validated(Settings, {"time_budget": time_budget, "profile": False})
    with _stage(runners, settings) as (rows, machines, folder):
        timed = time_rows(rows, settings, machines, first_photo(), folder)
        runs = _frame([row if isinstance(row, Row) else folder.save(row.record) for row in timed], folder)
        ratios = pd.DataFrame([contrast(row, runs.iloc[0]) for row in runs.itertuples()]).iloc[1:, :4]
    names = [*VARIANT, "threads", "latency_ms", "latency_low", "latency_high", "p90_ms"]
    return runs[names].assign(model=[runner.model for runner in runners]).join(ratios).join(runs.warnings)


@dataclass(frozen=True)
class Evaluation:
    metrics: pd.Series  # COCO's twelve, AP's 95% interval, and the threshold of best F1
    by_class: pd.DataFrame
    curve: pd.DataFrame
    notes: list[str]  # the first names the data

    def __repr__(self) -> str:
        return "\n".join([*self.notes, self.metrics.round(3).to_string()])


@stoppable()
def evaluate(
    runner: Runner,
    data: str | Path = "sample",
    images: int | None = None,
    *,
    decoder: OwnDecoder | None = None,
    **settings: Any,
) -> Evaluation:
    """Score a runner on a dataset, or on its first `images`, as a sweep does.

    decoder: A function of your own, as for `Runner.detect`.
    settings: Those of `wb.sweep` that bear on scoring, such as `class_map`, `seed` and `max_detections`.
    """
    if not runner.manifest.trained:
        raise InputError(f"{runner.model} has untrained weights, so it has no AP.")
    chosen = validated(Settings, {"data": data, "images": images, "exif": runner._plan.settings.exif} | settings)
    with _stage([runner], chosen) as ([row], machines, folder):
        assert isinstance(row, Pending)  # or the runner would not have loaded
        dataset = open_data(chosen)
        job = AccuracyPass(row.artifact, runner.runtime, machines.hosts, dataset, chosen.class_map)
        photos = progress(dataset.photos, f"{runner.model} on {runner.runtime}", unit="image")
        found = [runner._detector()(read_photo(photo.path, dataset.exif), decoder=decoder) for photo in photos]
        row.artifact.verify()
        accuracy = job.score(found, folder.path)
        runs = _frame([folder.save(row.having(accuracy=accuracy).record)], folder)
        return Evaluation(
            runs.loc[0, ["ap", "ap_low", "ap_high", *METRICS[1:], *CURVE]].astype(float),
            class_ap(runs)[["category", "ap", "objects"]],
            threshold_curve(runs)[CURVE],
            [f"On {accuracy.data}.", *accuracy.notes, *accuracy.warnings],
        )


def _session(artifact: ArtifactFile, runtime: str, threads: int) -> Session:
    return RUNTIMES[runtime].session_class()(artifact, threads)


def _prepared(
    model: str | Path | Model, runtime: str | None, precision: str | None, more: dict[str, Any]
) -> tuple[Plan, ArtifactFile]:
    """A plan of one variant, with its file."""
    settings = validated(Settings, {"models": [model], "runtimes": runtime, "precisions": precision} | more)
    with cache_in_use():
        plan = make_plan(settings, [describe_host()])
        if len({variant.model for variant in plan.variants}) > 1 or len(settings.threads) > 1:
            raise InputError("This takes one model, at one size and thread count. `wb.sweep` takes several.")
        if runtime and plan.left_out:
            raise InputError(plan.left_out[0])
        wanted = [each for each in plan.variants if not runtime or each.runtime.name == settings.runtimes[0]]
        wanted = [each for each in wanted if not precision or each.precision == settings.precisions[0]]
        if not wanted:
            raise InputError(f"{plan.variants[0].model} is {plan.variants[0].precision}, and not {precision}.")
        plan = export_missing(find_weights(replace(plan, variants=wanted[:1]), None, download=True))
    if isinstance(state := plan.variants[0].state, Failure):
        raise state.error
    assert isinstance(state, Ready)
    return plan, state.artifact


@contextlib.contextmanager
def _stage(runners: Sequence[Runner], settings: Settings) -> Iterator[tuple[Rows, Machines, ResultsFolder]]:
    """The runners as rows of a sweep whose folder is thrown away."""
    with cache_in_use(), tempfile.TemporaryDirectory() as scratch, contextlib.closing(connect(settings)) as machines:
        folder, rows = ResultsFolder(Path(scratch)), Rows()
        for number, runner in enumerate(runners):
            twin = any(other.model == runner.model and other.runtime == runner.runtime for other in runners[:number])
            name = f"{runner.model} #{number + 1}" if twin else runner.model  # each needs a record of its own
            [row] = rows_of(runner._plan.after(functools.partial(replace, model=name)), folder)
            rows.append(row if isinstance(row, Row) else row.having(position=number))
        yield rows, machines, folder


def _frame(records: list[Row], folder: ResultsFolder) -> pd.DataFrame:
    for record in records:
        if record.status != "ok":
            raise SweepError(f"{record.model} on {record.runtime}: {record.cause}")
    records = sorted(records, key=lambda record: record.position)
    return frame_of(with_standing(records))
