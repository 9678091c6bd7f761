"""Files that we make take a photo's bytes, and give what their source gives on its own kind of input."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import workbench as wb
from tests.export.test_build import recipe_of
from tests.tiny import ON_ONNX_RUNTIME, Blobs, build, manifest, opened, session_of, to_onnx
from workbench.datasets.dataset import open_calibration
from workbench.device.detector import prepare
from workbench.device.schema.manifest import Manifest, manifest_path
from workbench.device.system.errors import InputError
from workbench.export.recipe import Recipe

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
CAFFE = {"scale": 1, "mean": [103.53, 116.28, 123.675], "std": [57, 40, 70], "channels": "bgr"}
SIDE = 16


class Padded(nn.Module):
    """So small that the border, where its stem pads with zeros, makes much of each output."""

    def __init__(self, planes=3, before=lambda image: image):
        super().__init__()
        torch.manual_seed(0)
        self.before = before
        self.layers = nn.Sequential(nn.Conv2d(planes, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1))

    def forward(self, image):
        rows = self.layers(self.before(image)).flatten(2).transpose(1, 2)
        return rows[..., :4].sigmoid(), rows[..., 4:7]


def exported(module, fields, name, precision, folder, photo_path):
    """Our file of a user's ONNX file, and the error of its scores."""
    theirs = Manifest(**manifest(SIDE, **fields))
    path = to_onnx(module, folder / "theirs.onnx", torch.rand(theirs.image_shape))
    theirs.save(manifest_path(path))
    photos = open_calibration("sample", 2).photos
    recipe = Recipe(opened(path), path, "", name, precision, "direct", photos if precision == "int8" else ())
    [ours] = build(recipe, photo_path, folder / f"ours{recipe.suffix}")
    session = session_of(ours, recipe.runtime.name)
    assert (session.inputs[0].dtype, session.inputs[0].shape[:3]) == ("uint8", (1, SIDE, SIDE))
    assert ours.manifest.model_copy(update=ours.manifest.export["folded"]).image_shape == theirs.image_shape
    photo = photos[0].path
    wanted = module(torch.from_numpy(prepare(photo, theirs).inputs[0]))[1].detach().numpy()
    found = session.run(prepare(photo, ours.manifest).inputs)[1]
    return ours, np.abs(found - wanted).max() / np.abs(wanted).max()


@pytest.mark.parametrize(("name", "precision"), [("tuned", "fp32"), ("tuned", "int8"), ("onnx", "int8")])
@pytest.mark.parametrize(
    ("module", "fields"),
    [
        (Padded(), CAFFE),
        (Padded(1), {"channels": "grey", "mean": 0.4, "std": 0.2}),
        (Padded(3, lambda image: image.permute(2, 0, 1)[None]), IMAGENET | {"layout": "nhwc", "batched": False}),
    ],
    ids=["bgr", "grey", "nhwc"],
)
def test_the_preparation_is_folded_exactly_also_at_the_border(module, fields, name, precision, tmp_path, photo_path):
    _, error = exported(module, fields, name, precision, tmp_path, photo_path)
    assert error < (1e-4 if precision == "fp32" else 0.08)


def test_the_preparation_is_no_layer_to_quantise(tmp_path, photo_path):
    module = Blobs()
    module.paint = nn.Identity()
    with pytest.raises(InputError, match="no convolution or linear layer"):
        exported(module, {}, "tuned", "int8", tmp_path, photo_path)


def test_the_first_convolution_reads_the_bytes_in_integers(tmp_path, photo_path):
    ours, _ = exported(Padded(), {}, "onnx", "int8", tmp_path, photo_path)
    assert {"Cast", "QuantizeLinear", "Conv"}.isdisjoint(node.op_type for node in onnx.load(ours.path).graph.node)
    ours, _ = exported(Padded(), IMAGENET, "tuned", "int8", tmp_path, photo_path)
    session = type(session_of(ours))(ours, 1, profiled=True)
    session.run([np.zeros((1, SIDE, SIDE, 3), np.uint8)])
    operators = [each.operator for each in session.operator_times()[0]]
    stem = next(index for index, name in enumerate(operators) if name.startswith("Convolution"))
    assert "QC8" in operators[stem]
    assert not any(name.startswith("Transpose") for name in operators[:stem])


def test_our_own_export_is_not_folded_twice(tmp_path, photo_path):
    theirs = Manifest(**manifest(SIDE, **IMAGENET))
    recipe = recipe_of(Padded(), fields=manifest(SIDE, **IMAGENET))
    [first] = build(recipe, photo_path, tmp_path / "a.onnx")
    assert [node.op_type for node in onnx.load(first.path).graph.node][:4] == ["Transpose", "Cast", "Sub", "Conv"]
    first.manifest.save(manifest_path(first.path))
    [second] = build(replace(recipe, source=opened(first.path), name="tuned"), photo_path, tmp_path / "a.pte")
    assert second.manifest.processing() == first.manifest.processing()
    assert tuple(map(float, second.manifest.export["folded"]["mean"])) == theirs.mean
    assert len(second.delegates) == 1


@pytest.mark.parametrize("name", ["stock", "module"])
def test_a_vendors_recipe_keeps_its_input(name, tmp_path, photo_path):
    recipe = recipe_of(Blobs(), name)
    [artifact] = build(recipe, photo_path, tmp_path / f"a{recipe.suffix}")
    assert artifact.manifest.processing() == Manifest(**manifest()).processing()
    assert "folded" not in artifact.manifest.export


def test_other_preparations_are_still_tried_on_a_users_module(blobs_data, tmp_path):
    model = wb.Model("blobs", Blobs(), manifest(channels="bgr"))
    runs = wb.sweep(models=[model], data=blobs_data, out=tmp_path, **ON_ONNX_RUNTIME)
    assert "`channels: rgb`" in str(runs["warnings"].iloc[0])
