"""The work of an export process for a user's own float file."""

import time
from collections.abc import Iterator
from pathlib import Path

from workbench.export.int8.quantize import Job, quantize
from workbench.export.recipe import Recipe
from workbench.models.exported_files import artifact_of
from workbench.models.signature import read_signatures
from workbench.schema.artifact import ArtifactFile


def steps(recipe: Recipe, given: ArtifactFile, path: Path, threads: int) -> Iterator[str | list[ArtifactFile]]:
    """Write `path`. Yields progress, and last the artifact."""
    started = time.perf_counter()
    notes, notices = yield from quantize(Job(recipe, given.path, given.manifest, path, threads))
    notes = {"recipe": recipe.name, **notes, "seconds": round(time.perf_counter() - started, 1)}
    [signature] = read_signatures(path)
    manifest = given.manifest.model_copy(update={"precision": signature.precision, "export": notes})
    yield [artifact_of(path, signature, manifest, given.notices + notices)]
