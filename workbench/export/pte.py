"""A PyTorch module as an ExecuTorch program. `lower` is public under this path."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.extension.pybindings import portable_lib

from workbench.export.int8.quantize import Inputs, Job
from workbench.export.recipe import Recipe
from workbench.lowering.program import PASSES, Int8Lowering, lower

__all__ = ["PASSES", "PteQuantizer", "lower", "write"]


def write(recipe: Recipe, methods: dict[str, Any], path: Path) -> dict[str, Any]:
    lowered = lower(methods, recipe.name, convolution=recipe.convolution or "direct")  # type: ignore[arg-type]
    path.write_bytes(lowered.buffer)
    return lowered.notes


class PteQuantizer:
    def __init__(self, job: Job, samples: list[Inputs]) -> None:
        portable_lib._unsafe_reset_threadpool(job.threads)
        self._path = job.path
        images, recipe = [torch.from_numpy(image) for image, *_ in samples], job.recipe
        self._lowering = Int8Lowering(job.model, images, in_float=recipe.convolution if recipe.weights_only else None)
        self.layers = self._lowering.layers

    def runner(self, float_layers: Collection[str]) -> Callable[[Inputs], list[np.ndarray]]:
        run = self._lowering.runner(float_layers)
        return lambda inputs: run(torch.tensor(inputs[0]))

    def write(self, float_layers: Collection[str]) -> dict[str, Any]:
        lowered = self._lowering.lower(float_layers)
        self._path.write_bytes(lowered.buffer)
        return lowered.notes
