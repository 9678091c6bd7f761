"""The work of an export process: load a model, export it, and check the file against eager PyTorch."""

import functools
import pickle
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from workbench.device.detector import prepare
from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.manifest import Manifest
from workbench.device.schema.precision import PRECISIONS
from workbench.device.system.errors import InputError, UnavailableError
from workbench.device.system.storage import function_named
from workbench.export.checking import check, decoded
from workbench.export.int8.quantize import Job, quantize
from workbench.export.recipe import Recipe
from workbench.models.exported_files import artifact_of
from workbench.models.loading import load_module
from workbench.models.signature import Signature, read_signatures
from workbench.models.source import Source
from workbench.processing.photos import read_photo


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
        decoded(outputs, each, manifest)  # a manifest that does not fit fails before the long work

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
        artifact.notices += check(artifact, recipe.runtime.name, each, outputs, "eager PyTorch")
        artifacts.append(artifact.model_copy(update={"free_size": recipe.source.loader != "module"}))
    yield artifacts


@functools.lru_cache(maxsize=1)
def _load(pickled_arguments: bytes, weights_key: str) -> tuple[torch.nn.Module, Manifest]:
    return load_module(*pickle.loads(pickled_arguments))
