"""Where measuring happens. This machine is here; many machines are in measure/cluster.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from workbench.device.detector import detect
from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.row import Row
from workbench.device.system.errors import InputError, UnavailableError
from workbench.device.system.host import Host, describe_host, using_host
from workbench.device.system.worker import StandingWorker, WorkerError
from workbench.device.timing import jobs
from workbench.device.timing.side_by_side import Progress, Until, take_turns
from workbench.processing.boxes import Detections
from workbench.processing.photos import PhotoFile

STAGE_SECONDS = 1800  # the default of `time_limit`
ROW_ERRORS = (WorkerError, InputError, UnavailableError, OSError)  # which fail one row, and not the sweep
Result = TypeVar("Result")


class Machines(ABC):
    hosts: list[Host]

    @abstractmethod
    def call(
        self, host: Host, function: Callable[..., Result], artifacts: Sequence[ArtifactFile], *rest: Any
    ) -> Result:
        """`function(helper, artifacts, *rest)` on that host, with the artifacts' files there."""

    @abstractmethod
    def detect(
        self,
        hosts: Sequence[Host],
        artifact: ArtifactFile,
        runtime: str,
        photos: Sequence[PhotoFile],
        time_limit: float,
    ) -> Iterator[tuple[int, Detections]]:
        """Each photo's position and detections, in any order, from any of those hosts."""

    @abstractmethod
    def close(self) -> None: ...

    def take_turns(self, rows: Sequence[Row], photo: PhotoFile, until: Until, show: Progress) -> list[Row]:
        return take_turns(self.call, rows, photo, until, show)


class ThisMachine(Machines):
    def __init__(self) -> None:
        self.hosts = [describe_host()]
        self._helper = StandingWorker()

    def call(
        self, host: Host, function: Callable[..., Result], artifacts: Sequence[ArtifactFile], *rest: Any
    ) -> Result:
        return function(self._helper, artifacts, *rest)

    def detect(
        self,
        hosts: Sequence[Host],
        artifact: ArtifactFile,
        runtime: str,
        photos: Sequence[PhotoFile],
        time_limit: float,
    ) -> Iterator[tuple[int, Detections]]:
        with using_host(alone=False):
            found = self._helper.get(time_limit).stream(detect, artifact, runtime, hosts[0].cores, photos)
            try:
                yield from enumerate(found)
            except GeneratorExit:  # the child is still in the middle of the photos
                self._helper.close()
                raise

    def close(self) -> None:
        self._helper.close()


def profile_alone(
    helper: StandingWorker,
    artifacts: Sequence[ArtifactFile],
    runtime: str,
    threads: int,
    photo: PhotoFile,
    limit: float,
) -> Any:
    with using_host(alone=True):
        return helper.get(limit).call(jobs.profile, artifacts[0], runtime, threads, photo)
