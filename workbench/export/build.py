"""The work of an export process: load a model, export it, and check the file against eager PyTorch."""

import functools
import pickle
import time
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from workbench.coco.agreement import count_pairs, overlaps, share_reproduced
from workbench.export.recipe import Recipe
from workbench.models.files import artifact_of
from workbench.models.loading import load_module
from workbench.models.signature import Signature, read_signatures
from workbench.processing.decoders import postprocess
from workbench.processing.inputs import preprocess
from workbench.processing.photos import read_photo
from workbench.runtimes import RUNTIMES
from workbench.schema.artifact import ArtifactFile
from workbench.schema.manifest import Manifest
from workbench.system.errors import InputError, UnavailableError

MIN_REPRODUCED = 0.9
INT8_CHECKED_DETECTIONS = 10


def build(recipe: Recipe, photo_path: Path, path: Path) -> list[ArtifactFile]:
    """Write `path`, and return an artifact for each of the recipe's sizes."""
    torch.set_num_threads(1)  # other exports run beside this one
    photo = read_photo(photo_path)
    models = [_load(pickle.dumps((recipe.source, recipe.weights, size))) for size in recipe.sizes]
    examples = [torch.from_numpy(preprocess(photo, manifest)[0]) for _, manifest in models]
    methods = {
        "forward" if len(models) == 1 else "forward_{}x{}".format(*manifest.size): (module, (example,))
        for (module, manifest), example in zip(models, examples, strict=True)
    }
    with torch.no_grad():
        expected = [[output.numpy() for output in module(example.clone())] for module, (example,) in methods.values()]
    for outputs, (_, manifest) in zip(expected, models, strict=True):
        postprocess(outputs, photo.shape[:2], manifest)  # a manifest that does not fit fails before the long work
    calibration = [preprocess(read_photo(sample.path), models[0][1])[0] for sample in recipe.calibration]

    started = time.perf_counter()
    notes = {"recipe": recipe.name, **_export(recipe, methods, calibration, path)}
    notes["seconds"] = round(time.perf_counter() - started, 1)

    eager = Signature(inputs=[], outputs=[], precision="fp32")
    signatures = {s.method or "forward": s for s in ([eager] if recipe.name == "module" else read_signatures(path))}
    artifacts = []
    for method, (_, manifest), outputs in zip(methods, models, expected, strict=True):
        if refusal := signatures[method].refusal:
            raise InputError(f"The program cannot be run repeatedly on fixed buffers: {refusal}.")
        if recipe.precision == "int8" and signatures[method].precision != "int8":
            raise UnavailableError("Nothing in this model can be quantised: all of it would stay in float.")
        manifest = manifest.model_copy(update={"precision": recipe.precision, "export": notes})
        artifact = artifact_of(path, signatures[method], manifest, [])
        artifact.warnings += _check(artifact, recipe, photo, outputs)
        artifacts.append(artifact)
    return artifacts


@functools.lru_cache(maxsize=1)
def _load(pickled_arguments: bytes) -> tuple[torch.nn.Module, Manifest]:
    return load_module(*pickle.loads(pickled_arguments))


def _export(recipe: Recipe, methods: dict[str, Any], calibration: list[np.ndarray], path: Path) -> dict[str, Any]:
    module, (example,) = next(iter(methods.values()))
    if recipe.name == "module":
        torch.save((module, tuple(example.shape)), path, pickle_module=cloudpickle)
        return {}
    if recipe.name == "onnx":
        from workbench.export import onnx, onnx_int8

        if recipe.precision == "fp32":
            return onnx.export(module, example, path)
        notes = onnx.export(module, example, in_float := path.with_name("float.onnx"))
        return notes | onnx_int8.quantize(in_float, path, calibration)
    from workbench.lowering.program import lower

    samples = list(map(torch.from_numpy, calibration)) if recipe.precision == "int8" else None
    lowered = lower(methods, recipe.name, convolution=recipe.convolution or "direct", calibration=samples)  # type: ignore[arg-type]
    path.write_bytes(lowered.buffer)
    return lowered.notes


def _check(artifact: ArtifactFile, recipe: Recipe, photo: np.ndarray, expected: list[np.ndarray]) -> list[str]:
    """Raise if a float file does not compute what eager PyTorch does. Returns warnings."""
    manifest = artifact.manifest
    runtime = next(runtime for runtime in RUNTIMES.values() if runtime.recipe == recipe.name)
    try:
        outputs = runtime.session_class()(artifact, 1).run(preprocess(photo, manifest))
    except UnavailableError:
        return ["The file was not checked against eager PyTorch, because its backend was missing at export."]
    wanted, found = (postprocess(arrays, photo.shape[:2], manifest) for arrays in (expected, outputs))
    if recipe.precision == "int8":
        best = wanted[:INT8_CHECKED_DETECTIONS]
        lost = manifest.trained and count_pairs(overlaps(best, found) >= 0.5) < len(best) / 2
        return ["In int8 the model misses most of its best float detections on the check photo."] * lost
    close = [output.shape for output in outputs] == [output.shape for output in expected] and all(
        np.allclose(output, reference, rtol=1e-3, atol=1e-3)
        for output, reference in zip(outputs, expected, strict=True)
    )
    if not close and (share := share_reproduced(wanted, found)) < MIN_REPRODUCED:
        raise RuntimeError(f"The export differs from eager PyTorch: it finds {share:.0%} of its detections on a photo.")
    return []
