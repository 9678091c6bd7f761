"""The work of an export process: load a model, export it, and check the file against eager PyTorch."""

import functools
import pickle
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from workbench.detector import Detector, Prepared, prepare
from workbench.export.int8.quantize import Job, quantize
from workbench.export.recipe import Recipe
from workbench.models.exported_files import artifact_of
from workbench.models.loading import load_module
from workbench.models.signature import Signature, read_signatures
from workbench.models.source import Source
from workbench.processing.photos import read_photo
from workbench.schema.artifact import ArtifactFile
from workbench.schema.detections import Detections
from workbench.schema.manifest import Manifest
from workbench.schema.notice import Kind, Notice
from workbench.schema.precision import PRECISIONS
from workbench.scoring.agreement import count_pairs, overlaps, share_reproduced
from workbench.system.errors import InputError, UnavailableError
from workbench.system.storage import function_named

MIN_REPRODUCED = 0.9
CHECKED_DETECTIONS = 10


def steps(recipe: Recipe, photo_path: Path, path: Path, threads: int) -> Iterator[str | list[ArtifactFile]]:
    """Write `path`. Yields progress, and last an artifact for each of the recipe's sizes."""
    assert isinstance(recipe.source, Source)
    torch.set_num_threads(1)  # other exports run beside this one
    photo = read_photo(photo_path)
    models = [_load(pickle.dumps((recipe.source, recipe.weights, size)), recipe.weights_key) for size in recipe.sizes]
    prepared = [prepare(photo, manifest) for _, manifest in models]
    examples = [torch.from_numpy(each.inputs[0]) for each in prepared]
    methods = {
        "forward" if len(models) == 1 else "forward_{}x{}".format(*manifest.size): (module, (example,))
        for (module, manifest), example in zip(models, examples, strict=True)
    }
    with torch.no_grad():
        expected = [[output.numpy() for output in module(example.clone())] for module, (example,) in methods.values()]
    for outputs, each, (_, manifest) in zip(expected, prepared, models, strict=True):
        _decoded(outputs, each, manifest)  # a manifest that does not fit fails before the long work

    started = time.perf_counter()
    if PRECISIONS[recipe.precision].calibrated:
        notes, notices = yield from quantize(Job(recipe, methods, models[0][1], path, threads))
    else:
        notes, notices = function_named(recipe.runtime.format.exporter)(recipe, methods, path), []
    notes = {"recipe": recipe.name, **notes, "seconds": round(time.perf_counter() - started, 1)}

    read = read_signatures(path) if recipe.runtime.format.inspector else [Signature(inputs=[], outputs=[])]
    signatures = {signature.method or "forward": signature for signature in read}
    artifacts = []
    for method, (_, manifest), each, outputs in zip(methods, models, prepared, expected, strict=True):
        if refusal := signatures[method].refusal:
            raise InputError(f"The program cannot be run repeatedly on fixed buffers: {refusal}.")
        if (precision := signatures[method].precision) != recipe.precision:
            raise UnavailableError(f"This model cannot be exported in {recipe.precision}: its file is {precision}.")
        manifest = manifest.model_copy(update={"precision": recipe.precision, "export": notes})
        artifact = artifact_of(path, signatures[method], manifest, notices)
        artifact.notices += _check(artifact, recipe, each, outputs)
        artifacts.append(artifact)
    yield artifacts


@functools.lru_cache(maxsize=1)
def _load(pickled_arguments: bytes, weights_key: str) -> tuple[torch.nn.Module, Manifest]:
    return load_module(*pickle.loads(pickled_arguments))


def _decoded(outputs: Sequence[np.ndarray], photo: Prepared, manifest: Manifest) -> Detections:
    return Detector(manifest, lambda inputs: outputs)(photo)


def _check(artifact: ArtifactFile, recipe: Recipe, photo: Prepared, expected: list[np.ndarray]) -> list[Notice]:
    """Raise if a float file does not compute what eager PyTorch does."""
    manifest = artifact.manifest
    try:
        outputs = Detector.load(artifact, recipe.runtime.name, 1).run(photo.inputs)
    except UnavailableError:
        text = "The file was not checked against eager PyTorch, because its backend was missing at export."
        return [Notice(Kind.OTHER, text)]
    wanted, found = (_decoded(arrays, photo, manifest) for arrays in (expected, outputs))
    if PRECISIONS[recipe.precision].reduced:
        best = wanted[:CHECKED_DETECTIONS]
        lost = manifest.trained and count_pairs(overlaps(best, found) >= 0.5) < len(best) / 2
        text = f"In {recipe.precision} it misses most of its best float detections on the check photo."
        return [Notice(Kind.UNSURE_AP, text)] if lost else []
    close = [output.shape for output in outputs] == [output.shape for output in expected] and all(
        np.allclose(output, reference, rtol=1e-3, atol=1e-3)
        for output, reference in zip(outputs, expected, strict=True)
    )
    if not close and (share := share_reproduced(wanted, found)) < MIN_REPRODUCED:
        raise RuntimeError(f"The export differs from eager PyTorch: it finds {share:.0%} of its detections on a photo.")
    return []
