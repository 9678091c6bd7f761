"""Where measuring happens. This machine is here; many machines are in cluster.py."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from workbench.device.detector import detect
from workbench.device.schema.artifact import ArtifactFile
from workbench.device.system.host import Host, describe_host, using_host
from workbench.device.system.worker import StandingWorker
from workbench.device.timing import jobs
from workbench.processing.boxes import Detections
from workbench.processing.photos import PhotoFile

Result = TypeVar("Result")


class Machines(Protocol):
    hosts: list[Host]

    def call(
        self, host: Host, function: Callable[..., Result], artifacts: Sequence[ArtifactFile], *rest: Any
    ) -> Result:
        """`function(helper, artifacts, *rest)` on that host, with the artifacts' files there."""

    def detect(
        self,
        hosts: Sequence[Host],
        artifact: ArtifactFile,
        runtime: str,
        photos: Sequence[PhotoFile],
        time_limit: float,
    ) -> Iterator[tuple[int, Detections]]:
        """Each photo's position and detections, in any order, from any of those hosts."""

    def close(self) -> None: ...


class ThisMachine:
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
