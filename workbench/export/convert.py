"""The work of an export process for a user's own float ONNX file: quantise it, or turn it into a `.pte`."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from workbench.device.detector import Prepared, prepare
from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.precision import PRECISIONS
from workbench.device.system.storage import function_named
from workbench.export.checking import check
from workbench.export.int8.quantize import Job, quantize
from workbench.export.onnx.graph_tools import feeds_of, load_float
from workbench.export.recipe import Recipe
from workbench.models.exported_files import artifact_of
from workbench.models.signature import read_signatures


def steps(
    recipe: Recipe, given: ArtifactFile, photo: Path, path: Path, threads: int
) -> Iterator[str | list[ArtifactFile]]:
    """Write `path`. Yields progress, and last the artifact."""
    started, prepared = time.perf_counter(), prepare(photo, given.manifest)
    model, expected = _as_methods(given, prepared) if recipe.converts else (given.path, None)
    if PRECISIONS[recipe.precision].calibrated:
        notes, notices = yield from quantize(Job(recipe, model, given.manifest, path, threads))
    else:
        notes, notices = function_named(recipe.runtime.format.exporter)(recipe, model, path), []
    notes = {"recipe": recipe.name, **notes, "seconds": round(time.perf_counter() - started, 1)}
    [signature] = read_signatures(path)
    manifest = given.manifest.model_copy(update={"precision": signature.precision, "export": notes})
    artifact = artifact_of(path, signature, manifest, given.notices + notices)
    if expected is not None:
        artifact.notices += check(artifact, recipe.runtime.name, prepared, expected, "the ONNX file")
    yield [artifact.model_copy(update={"notices": list(dict.fromkeys(artifact.notices)), "free_size": given.free_size})]


def _as_methods(given: ArtifactFile, photo: Prepared) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The file as a PyTorch module with its example, and what ONNX Runtime gives on that."""
    import torch  # here, because quantising an ONNX file needs none

    from workbench.export.onnx.to_torch import OnnxModule

    torch.set_num_threads(1)  # other exports run beside this one
    model = load_float(given.path, photo.inputs)
    feeds = feeds_of(model, photo.inputs)
    example = tuple(map(torch.from_numpy, feeds.values()))
    module = OnnxModule(model.graph, example).eval()
    # An fp16 file is widened, and the `.pte` is not meant to repeat its rounding.
    source = model.SerializeToString() if given.manifest.precision == "fp16" else given.path
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    return {"forward": (module, example)}, session.run(None, feeds)
