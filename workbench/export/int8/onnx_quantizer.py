"""The int8 forms of a float ONNX file, each tried on the runtime that it is for."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.precision import FULL
from workbench.device.system.errors import UnavailableError
from workbench.device.system.storage import function_named
from workbench.export.int8.quantize import Inputs, Job
from workbench.export.onnx.graph_tools import feeds_of, find_layers, load_float

SCHEMES = {"onnx": "export.int8.for_onnxruntime:OnnxRuntimeInt8", "nncf": "export.int8.for_openvino:OpenVinoInt8"}


class OnnxQuantizer:
    def __init__(self, job: Job, samples: list[Inputs]) -> None:
        self._job, self._notes = job, {}
        source = job.model
        if not isinstance(source, Path):
            from workbench.export.onnx.from_torch import write  # here, because a user's own file needs no torch

            self._notes = write(job.recipe, job.model, source := job.path.with_name("float.onnx"))
        model = load_float(source, samples[0])
        if not find_layers(model.graph):
            raise UnavailableError("This model has no convolution or linear layer to quantise. Use fp32.")
        feeds = [feeds_of(model, sample) for sample in samples]
        self._scheme = function_named(SCHEMES[job.recipe.name])(model, feeds)
        self.layers = self._scheme.layers

    def runner(self, float_layers: Collection[str]) -> Callable[[Inputs], list[np.ndarray]]:
        self.write(float_layers)
        manifest = self._job.manifest.model_copy(update={"precision": FULL})
        trial = ArtifactFile(path=self._job.path, sha256="", size_bytes=0, manifest=manifest)
        return self._job.recipe.runtime.session_class()(trial, self._job.threads).run

    def write(self, float_layers: Collection[str]) -> dict[str, Any]:
        self._job.path.write_bytes(self._scheme.model(float_layers).SerializeToString())
        return self._notes | {"int8_layers": len(self.layers) - len(float_layers)}
