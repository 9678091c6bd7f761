"""The unit of a plan. Each stage takes a variant, and returns it in its next state."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from workbench.export.recipe import Recipe
from workbench.models.source import Source
from workbench.runtimes import Runtime
from workbench.schema.artifact import ArtifactFile


class Ready(NamedTuple):
    artifact: ArtifactFile
    recipe: Recipe | None = None  # None for the user's own file


class Failure(NamedTuple):
    error: Exception
    stage: str = "load"


State = Source | Recipe | Ready | Failure


@dataclass(frozen=True)
class Variant:
    """A model on a runtime at a precision. It gets one artifact, and a row for each host and thread count."""

    model: str
    runtime: Runtime
    precision: str
    state: State

    def at(self, state: State) -> "Variant":
        return replace(self, state=state)

    @property
    def gets_ap(self) -> bool:
        match self.state:
            case Ready(artifact):
                return artifact.manifest.trained
            case (Source() as source) | Recipe(source=source):
                return source.trained
        return False
