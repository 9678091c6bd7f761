"""Work for a child process: everything around the timed call."""

import hashlib
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.detector import Detector, Prepared, prepare
from workbench.measure.stopwatch import wait_until_idle
from workbench.processing.decoders import postprocess
from workbench.processing.inputs import preprocess
from workbench.processing.photos import ExifPolicy, read_photo
from workbench.runtimes import RUNTIMES
from workbench.schema.artifact import ArtifactFile
from workbench.schema.detections import Detections
from workbench.schema.manifest import Processing
from workbench.schema.record import OperatorTotal
from workbench.system.errors import InputError

PHOTOS_AHEAD = 4
PROFILED_CALLS = 5
PROFILE_SECONDS = 10


class PhotoFile(NamedTuple):
    """A photo as a child gets it: a path on this machine, or the bytes for another."""

    source: Path | bytes
    sha256: str
    exif: ExifPolicy

    def content(self) -> bytes:
        return self.source.read_bytes() if isinstance(self.source, Path) else self.source

    def pixels(self) -> np.ndarray:
        if hashlib.sha256(content := self.content()).hexdigest() != self.sha256:
            name = self.source if isinstance(self.source, Path) else "A photo"
            raise InputError(f"{name} changed while the sweep was running. Run it again.")
        return read_photo(content, self.exif)


def inputs_for(photo: PhotoFile, processing: Processing) -> list[np.ndarray]:
    inputs = preprocess(photo.pixels(), processing)
    wait_until_idle()
    return inputs


def time_processing(photo: PhotoFile, processing: Processing, outputs: list[np.ndarray]) -> dict[str, float]:
    pixels, matrix = photo.pixels(), np.ones((384, 384), np.float32)
    return {
        "preprocess_ms": _median_ms(lambda: preprocess(pixels, processing)),
        "postprocess_ms": _median_ms(lambda: postprocess(outputs, pixels.shape[:2], processing)),
        "yardstick_ms": _median_ms(lambda: matrix @ matrix),
    }


def _median_ms(function: Callable[[], Any]) -> float:
    samples = []
    for _ in range(8):
        started = time.perf_counter()
        function()
        samples.append((time.perf_counter() - started) * 1000)
    return statistics.median(samples[1:])


def profile(artifact: ArtifactFile, runtime: str, threads: int, photo: PhotoFile) -> list[OperatorTotal]:
    """Each operator's time in a call, as the median of a few calls after the first."""
    check_files = artifact.watch()
    session = RUNTIMES[runtime].session_class()(artifact, threads, profiled=True)
    session.bind(inputs_for(photo, artifact.manifest))
    deadline = time.monotonic() + PROFILE_SECONDS
    for call in range(PROFILED_CALLS + 1):
        if call < 2 or time.monotonic() < deadline:
            session.rewind()
            session.execute()
    calls = session.operator_times()[1:]
    check_files()
    times: dict[tuple[str, str], list[list[float]]] = defaultdict(lambda: [[] for _ in calls])
    for index, operators in enumerate(calls):
        for operator, provider, ms in operators:
            times[operator, provider][index].append(ms)
    return [
        OperatorTotal(operator=operator, provider=provider, calls=len(ms[0]), ms=statistics.median(map(sum, ms)))
        for (operator, provider), ms in times.items()
    ]


def detect(artifact: ArtifactFile, runtime: str, threads: int, photos: Sequence[PhotoFile]) -> Iterator[Detections]:
    """For each photo in order. The next few are read and prepared while the model runs."""

    def prepared(photo: PhotoFile) -> Prepared:
        return prepare(photo.pixels(), artifact.manifest)

    with ThreadPoolExecutor(1) as reader:
        ahead = deque(reader.submit(prepared, photo) for photo in photos[:PHOTOS_AHEAD])
        check_files = artifact.watch()
        detector = Detector.load(artifact, runtime, threads)
        for index in range(PHOTOS_AHEAD, len(photos) + PHOTOS_AHEAD):
            photo = ahead.popleft().result()
            ahead.extend(reader.submit(prepared, later) for later in photos[index : index + 1])
            found = detector(photo)
            check_files()
            yield found
