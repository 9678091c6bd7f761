"""A real detector small enough to export in a second, and photos on which it works."""

import json

import numpy as np
import torch
from PIL import Image

from workbench.device.detector import Detector
from workbench.device.schema.manifest import Manifest, manifest_path
from workbench.device.system.storage import file_sha256
from workbench.models.exported_files import open_file
from workbench.processing.photos import PhotoFile
from workbench.runtimes import RUNTIMES
from workbench.sweeps.plan import orders_for, sized_models

CLASSES = ["red", "green", "blue"]
QUICK = {"time_budget": 0.001, "profile": False, "convolution": "direct"}
ON_ONNX_RUNTIME = QUICK | {"runtimes": "onnxruntime"}  # which saves converting an ONNX file for ExecuTorch


class Blobs(torch.nn.Module):
    """Finds one rectangle of each primary colour from its moments. Gives boxes (1, 3, 4) and logits (1, 3, 3)."""

    def __init__(self):
        super().__init__()
        self.paint = torch.nn.Conv2d(3, 3, 1)
        with torch.no_grad():
            self.paint.weight.copy_(200 * torch.eye(3).view(3, 3, 1, 1))
            self.paint.bias.fill_(-100)

    def forward(self, image):
        mask = self.paint(image).sigmoid()[0]
        area = mask.sum((1, 2)) + 1e-3
        centres, sides = [], []
        for profile in (mask.sum(1), mask.sum(2)):
            count = int(profile.shape[1])
            places = (torch.arange(count, dtype=torch.float32) + 0.5) / count
            centres.append((profile * places).sum(1) / area)
            sides.append((12 * (profile * (places - centres[-1][:, None]) ** 2).sum(1) / area).sqrt())
        confidence = area / (area + 20) * 8 - 4
        return torch.stack([*centres, *sides], 1)[None], (torch.eye(3) * (confidence + 9) - 9)[None]


def manifest(size=64, **more):
    return {"size": size, "decoder": "sigmoid", "classes": CLASSES, "family": "Blobs", "licence": "CC0", **more}


def to_onnx(module, path, *examples, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(module.eval(), examples, path, dynamo=False, opset_version=17, **options)
    return path


def to_pte(module, path, *examples, delegate=True, **options):
    """As a stranger would export it: with ExecuTorch's defaults, which plan the inputs in the arena."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = torch.export.export(module.eval(), examples, **options)
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()] if delegate else [])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(edge.to_executorch().buffer)
    return path


def blobs_file(path, size=64, module=None, **more):
    write = to_onnx if path.suffix == ".onnx" else to_pte
    write(module or Blobs(), path, torch.rand(1, 3, size, size))
    Manifest(**manifest(size, **more)).save(manifest_path(path))
    return path


def write_dataset(folder, count=12, classes=CLASSES, distinct=None):
    """`count` images, of which only the first `distinct` have a file of their own."""
    folder.mkdir(parents=True, exist_ok=True)
    distinct = distinct or count
    random, scenes = np.random.default_rng(0), []
    for index in range(distinct):
        pixels, boxes = random.integers(0, 40, (120, 160, 3), np.uint8), []
        for channel in range(3):
            x, y, width, height = (int(random.integers(*span)) for span in ((0, 100), (0, 60), (8, 60), (8, 60)))
            pixels[y : y + height, x : x + width, channel] = 255
            boxes.append([x, y, width, height])
        Image.fromarray(pixels).save(folder / f"{index}.png")
        scenes.append(boxes)
    coco = {
        "images": [{"id": i, "file_name": f"{i % distinct}.png", "width": 160, "height": 120} for i in range(count)],
        "annotations": [
            {"id": 3 * i + c + 1, "image_id": i, "category_id": c + 1, "bbox": box}
            for i in range(count)
            for c, box in enumerate(scenes[i % distinct])
        ],
        "categories": [{"id": index + 1, "name": name} for index, name in enumerate(classes)],
    }
    (folder / "annotations.json").write_text(json.dumps(coco))
    return folder


class InProcess:
    """Stands where a child process would, to save its start in tests that are not about isolation."""

    def get(self, time_limit=None):
        return self

    def call(self, function, *arguments):
        return function(*arguments)


def orders_of(settings):
    return orders_for(sized_models(settings), settings, InProcess())


def opened(path, method=None, size=None, trained=True):
    [artifact] = open_file(path, method, size, trained, InProcess())
    return artifact


def session_of(artifact, runtime=None, threads=1):
    runtime = runtime or {".onnx": "onnxruntime", ".pte": "executorch"}[artifact.path.suffix]
    return RUNTIMES[runtime].session_class()(artifact, threads)


def detections_of(artifact, photo, runtime=None):
    return Detector(artifact.manifest, session_of(artifact, runtime).run)(photo)


def photo_file(path):
    return PhotoFile(path, file_sha256(path), "apply")


def build(recipe, photo_path, path):
    """What an export process makes, made in this one."""
    from workbench.export.build import steps

    *_, artifacts = steps(recipe, [photo_file(photo_path)], path, threads=1)
    return artifacts
