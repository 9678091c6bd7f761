"""What is exported, as PyTorch modules with their examples and checks. Also eager PyTorch's file, a pickle."""

import functools
import pickle
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from workbench.device.detector import Arrays, Detector, prepare
from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.manifest import Manifest
from workbench.export.checking import Check
from workbench.export.onnx import load_float
from workbench.export.recipe import Job, Recipe
from workbench.lowering.onnx.graph_tools import feeds_of, session_of
from workbench.lowering.onnx.to_torch import OnnxModule
from workbench.models.loading import load_module


def from_source(recipe: Recipe, photos: Arrays) -> tuple[dict[str, Any], dict[str, Check]]:
    torch.set_num_threads(1)  # other exports run beside this one
    methods, checks = {}, {}
    for size in recipe.sizes:
        module, manifest = _load(pickle.dumps((recipe.source, recipe.weights, size)), recipe.weights_key)
        name = "forward" if len(recipe.sizes) == 1 else "forward_{}x{}".format(*manifest.size)
        methods[name] = module, (torch.from_numpy(prepare(photos[0], manifest).inputs[0]).float(),)
        checks[name] = Check("eager PyTorch", Detector(manifest, functools.partial(_run, module)), photos)
    return methods, checks


def from_onnx(given: ArtifactFile, photos: Arrays) -> tuple[dict[str, Any], dict[str, Check]]:
    torch.set_num_threads(1)
    model, module, example = _convert(given.path, given.sha256, pickle.dumps(prepare(photos[0], given.manifest).inputs))
    # An fp16 file is widened, and the `.pte` is not meant to repeat its rounding.
    session = session_of(model.SerializeToString() if given.manifest.precision == "fp16" else given.path)
    original = Detector(given.manifest, lambda inputs: session.run(None, feeds_of(model, inputs)))
    return {"forward": (module, example)}, {"forward": Check("the ONNX file", original, photos)}


def write(job: Job) -> dict[str, Any]:
    [(module, (example,))] = job.model.values()
    torch.save((module, tuple(example.shape)), job.path, pickle_module=cloudpickle)
    return {}


@functools.lru_cache(maxsize=1)
def _load(pickled_arguments: bytes, weights_key: str) -> tuple[torch.nn.Module, Manifest]:
    return load_module(*pickle.loads(pickled_arguments))


@functools.lru_cache(maxsize=1)
def _convert(path: Path, sha256: str, pickled_inputs: bytes) -> tuple[Any, torch.nn.Module, tuple[torch.Tensor, ...]]:
    model = load_float(path, inputs := pickle.loads(pickled_inputs))
    example = tuple(map(torch.from_numpy, feeds_of(model, inputs).values()))
    return model, OnnxModule(model, example).eval(), example


@torch.no_grad()
def _run(module: torch.nn.Module, inputs: Arrays) -> Arrays:
    return [output.numpy() for output in module(torch.tensor(inputs[0], dtype=torch.float32))]
