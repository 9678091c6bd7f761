"""The work of an export process: write a recipe's file, and check it against what it was made from."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from workbench import lowering
from workbench.device.detector import Detector
from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.format import PRECISIONS
from workbench.device.system.errors import InputError, UnavailableError
from workbench.device.system.storage import function_named
from workbench.export.checking import Check
from workbench.export.int8.quantize import quantize
from workbench.export.pixels import on_pixels
from workbench.export.recipe import Job, Recipe
from workbench.models.exported_files import artifact_of
from workbench.models.signature import Signature, read_signatures
from workbench.processing.photos import PhotoFile

OUR_RECIPES = ("tuned", "onnx", "nncf")


@contextlib.contextmanager
def our_errors() -> Iterator[None]:
    """The lowering stands alone, so it has errors of its own."""
    try:
        yield
    except lowering.RefusedError as error:
        raise InputError(str(error)) from None
    except lowering.UnsupportedError as error:
        raise UnavailableError(str(error)) from None


def steps(recipe: Recipe, photos: Sequence[PhotoFile], path: Path, threads: int) -> Iterator[str | list[ArtifactFile]]:
    """Write `path`. Yields progress, and last an artifact for each of the recipe's sizes."""
    source = recipe.source
    with our_errors():
        model, checks = _originals(recipe, photos)  # first, so that a manifest that does not fit fails early
        started = time.perf_counter()
        manifests = {method: check.manifest for method, check in checks.items()}
        folded = dict(manifests) if _folds(recipe) else {}
        manifests |= {method: on_pixels(manifest) for method, manifest in folded.items()}
        job = Job(recipe, model, folded, next(iter(manifests.values())), path, threads)
        if PRECISIONS[recipe.precision].calibrated:
            notes, notices = yield from quantize(job)
        else:
            notes, notices = function_named(recipe.runtime.format.exporter)(job), []
    if settings := job.manifest.export.get("folded"):  # now, or by the export that made the source
        notes["folded"] = settings
    notes = {"recipe": recipe.name, **notes, "seconds": round(time.perf_counter() - started, 1)}
    inherited = source.notices if isinstance(source, ArtifactFile) else []
    free_size = source.free_size if isinstance(source, ArtifactFile) else source.loader != "module"

    read = read_signatures(path) if recipe.runtime.format.inspector else [Signature(inputs=[], outputs=[])]
    signatures = {signature.method or "forward": signature for signature in read}
    artifacts = []
    for method, check in checks.items():
        if refusal := signatures[method].refusal:
            raise InputError(f"The program cannot be run repeatedly on fixed buffers: {refusal}.")
        if (precision := signatures[method].precision) != recipe.precision:
            raise UnavailableError(f"This model cannot be exported in {recipe.precision}: its file is {precision}.")
        manifest = manifests[method].model_copy(update={"precision": precision, "export": notes})
        artifact = artifact_of(path, signatures[method], manifest, inherited + notices)
        artifact.notices = list(dict.fromkeys(artifact.notices + check.notices(artifact, recipe.runtime.name)))
        artifacts.append(artifact.model_copy(update={"free_size": free_size}))
    yield artifacts


def _folds(recipe: Recipe) -> bool:
    """A vendor's recipe keeps its inputs, and so does a file that takes integers already."""
    if not isinstance(source := recipe.source, ArtifactFile):
        return recipe.name in OUR_RECIPES
    image = read_signatures(source.path)[0].inputs[source.manifest.image_input]
    return recipe.name in OUR_RECIPES and image.dtype in ("float32", "float16")


def _originals(recipe: Recipe, photos: Sequence[PhotoFile]) -> tuple[Any, dict[str, Check]]:
    """What the exporter takes, and the check of each method."""
    source = recipe.source
    pixels = [photo.pixels() for photo in photos]
    if isinstance(source, ArtifactFile) and not recipe.converts:
        return source.path, {"forward": Check("the ONNX file", Detector.load(source, "onnxruntime", 1), pixels)}
    from workbench.export import eager  # here, because quantising an ONNX file needs no torch

    return eager.from_onnx(source, pixels) if isinstance(source, ArtifactFile) else eager.from_source(recipe, pixels)
