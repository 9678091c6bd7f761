"""The unit of a plan."""

from dataclasses import dataclass

from workbench.export.recipe import Recipe
from workbench.models.source import Source
from workbench.runtimes import Runtime
from workbench.schema.artifact import ArtifactFile


@dataclass
class Variant:
    """A model on a runtime at a precision. It has one artifact, and a row for each host and thread count."""

    model: str
    runtime: Runtime
    precision: str
    source: Source | None = None
    artifact: ArtifactFile | None = None
    recipe: Recipe | None = None
    error: Exception | None = None
    stage: str = "load"

    @property
    def gets_ap(self) -> bool:
        described = self.artifact.manifest if self.artifact else self.source
        return self.error is None and described is not None and described.trained
