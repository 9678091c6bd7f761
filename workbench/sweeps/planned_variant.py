"""The unit of a plan. Each stage takes a variant, and returns it in its next state."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.notice import Notice
from workbench.device.schema.row import RowId, SizeSearch
from workbench.device.system.host import Host
from workbench.export.recipe import Recipe
from workbench.models.source import Source
from workbench.runtimes import Runtime


class Ready(NamedTuple):
    artifact: ArtifactFile
    recipe: Recipe | None = None  # None for the user's own file


class Failure(NamedTuple):
    error: Exception
    stage: str = "load"


# A bare file is the user's own, in float, and waits to be quantised.
State = Source | ArtifactFile | Recipe | Ready | Failure


@dataclass(frozen=True)
class Variant:
    """A model on a runtime at a precision. It gets one artifact, and a row for each host and thread count."""

    model: str
    runtime: Runtime
    precision: str
    state: State
    search: SizeSearch | None = None  # that chose its size

    @property
    def id(self) -> tuple[str, str, str]:
        """The part of a `RowId` that all its rows share."""
        return self.model, self.runtime.name, self.precision

    def row_id(self, threads: int, host: Host) -> RowId:
        return RowId(*self.id, threads, host.name)

    def at(self, state: State) -> "Variant":
        return replace(self, state=state)

    def noting(self, notices: list[Notice]) -> "Variant":
        if not (notices and isinstance(self.state, Ready)):
            return self
        artifact = self.state.artifact.model_copy(update={"notices": self.state.artifact.notices + notices})
        return self.at(self.state._replace(artifact=artifact))

    def ready(self, artifact: ArtifactFile, recipe: Recipe | None = None) -> "Variant":
        """The manifest tells a session the precision, which the bytes do not where they serve several."""
        if (stored := artifact.manifest.precision) == self.precision:
            return self.at(Ready(artifact, recipe))
        notes = artifact.manifest.export | {"weights": stored}
        manifest = artifact.manifest.model_copy(update={"precision": self.precision, "export": notes})
        return self.at(Ready(artifact.model_copy(update={"manifest": manifest}), recipe))

    @property
    def gets_ap(self) -> bool:
        match self.state:
            case Ready(artifact) | (ArtifactFile() as artifact) | Recipe(source=ArtifactFile() as artifact):
                return artifact.manifest.trained
            case (Source() as source) | Recipe(source=Source() as source):
                return source.trained
        return False
