"""A file in each family's layout is refused with that family's manifest, and is then read rightly with it."""

import re
from pathlib import Path

import onnx
import pytest
import torch

from tests.models.test_exported_files import assert_finds_green
from tests.tiny import CLASSES, Blobs, opened, to_onnx
from workbench.device.schema.manifest import manifest_path
from workbench.device.system.errors import InputError
from workbench.models.families import FAMILIES, fitting


def join(*columns):
    return torch.cat([column.float().reshape(9, -1) for column in columns], 1)


LAYOUTS = {
    "YOLOv5, and YOLOv7 with --grid": lambda d: join(d.centred, d.score, d.scores)[None],
    "YOLOv7 with --end2end": lambda d: join(d.score * 0, d.corners, d.label, d.score),
    "YOLOv8 and later, raw": lambda d: join(d.centred, d.scores).T[None],
    "YOLOv8 and later, end to end": lambda d: join(d.corners, d.score, d.label)[None],
    "YOLO-NAS without NMS": lambda d: (d.corners[None], d.scores[None]),
    "YOLO-NAS, flat format": lambda d: join(d.score * 0, d.corners, d.score, d.label),
    "YOLO-NAS, batch format": lambda d: (d.count[None], d.corners[None], d.score[None], d.label[None]),
    "PaddleDetection": lambda d: (join(d.label, d.score, d.corners), d.count),
    "MMDeploy": lambda d: (join(d.corners, d.score)[None], d.label[None]),
    "torchvision": lambda d: (d.corners, d.label, d.score),
    "DETR": lambda d: (d.centred[None] / 64, join(d.logits, d.score * 0 - 20, d.score * 0)[None]),
    "DETR from transformers": lambda d: LAYOUTS["DETR"](d)[::-1],
    "RF-DETR": lambda d: (d.centred[None] / 64, d.logits[None]),
}


class LaidOut(Blobs):
    def __init__(self, layout):
        super().__init__()
        self.layout = layout

    def forward(self, image):
        boxes, logits = (part[0].repeat(3, 1) for part in super().forward(image.reshape(1, 3, 64, 64)))
        self.centred, self.logits, self.scores = boxes * 64, logits, logits.sigmoid()
        self.corners = torch.cat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1) * 64
        self.score, self.label = self.scores.max(1)
        self.count = (self.score >= 0).sum(0, keepdim=True)
        return self.layout(self)


def exported(path, module, *examples, **options):
    """With the outputs' shapes stated, as the makers' own exporters leave them."""
    model = onnx.load(to_onnx(module, path, *(examples or [torch.rand(1, 3, 64, 64)]), **options))
    outputs = module(*(examples or [torch.rand(1, 3, 64, 64)]))
    for value, output in zip(model.graph.output, outputs if isinstance(outputs, tuple) else [outputs], strict=True):
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, output.shape))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_the_suggested_manifest_reads_the_file(tmp_path, family):
    path = exported(tmp_path / "a.onnx", LaidOut(LAYOUTS[family.name]))
    with pytest.raises(InputError) as refusal:
        opened(path)
    suggested = dict(re.findall(r"those of (.*), which is read with:((?:\n    .*)+)", str(refusal.value)))
    assert len(suggested) <= 3
    manifest_path(path).write_text(f"{suggested[family.name]}\n    classes: {CLASSES}")
    assert not opened(path).warnings
    assert_finds_green(opened(path))


@pytest.mark.parametrize(
    ("shapes", "classes", "names"),
    [
        ([(1, 25200, 85)], None, ["YOLOv5, and YOLOv7 with --grid"]),
        ([(1, 25200, 117), (1, 32, 160, 160)], 80, ["YOLOv5, and YOLOv7 with --grid"]),
        ([(1, 84, 8400)], None, ["YOLOv8 and later, raw"]),
        ([(1, 300, 6)], 80, ["YOLOv8 and later, end to end"]),
        ([(None, 6), (None,)], None, ["PaddleDetection"]),
        ([(None, None, 5), (None, None)], 80, ["MMDeploy"]),
        ([(1, 1000)], None, []),
    ],
)
def test_real_shapes_fit_their_own_family_alone(shapes, classes, names):
    assert [family.name for family in fitting(shapes, classes)] == names


def test_the_docs_show_the_same_table():
    text = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    rows = text.partition("| Family | Outputs | Manifest |\n|---|---|---|\n")[2].partition("\n\n")[0]
    assert rows.splitlines() == [
        f"| {name} | {', '.join(f'({shape})' for shape in outputs)} | {'<br>'.join(f'`{line}`' for line in lines)} |"
        for name, outputs, lines in FAMILIES
    ]


def test_a_wrong_manifest_is_answered_with_the_one_that_fits(tmp_path):
    path = exported(tmp_path / "a.onnx", LaidOut(LAYOUTS["YOLOv5, and YOLOv7 with --grid"]))
    manifest_path(path).write_text(f"decoder: yolo-raw\nclasses: {CLASSES}")
    with pytest.raises(InputError, match=r"columns: \[box, objectness, scores\]"):
        opened(path)
    manifest_path(path).write_text(f"decoder: rows\ncolumns: [box, scores]\nclasses: {CLASSES}")
    assert "1 more column" in opened(path).warnings[0]


class Paddle(LaidOut):
    def forward(self, im_shape, image, scale_factor):
        rows, count = super().forward(image)
        photo_size = (im_shape / scale_factor).flip(1).repeat(1, 2)
        return torch.cat([rows[:, :2], rows[:, 2:] / 64 * photo_size], 1), count


@pytest.mark.parametrize(
    ("names", "stated"),
    [(["im_shape", "image", "scale_factor"], ""), (["a", "b", "c"], "extra_inputs: [im_shape, scale-factor]")],
)
def test_paddles_image_stands_between_its_other_inputs(tmp_path, names, stated):
    examples = torch.full((1, 2), 64.0), torch.rand(1, 3, 64, 64), torch.ones(1, 2)
    path = exported(tmp_path / "a.onnx", Paddle(LAYOUTS["PaddleDetection"]), *examples, input_names=names)
    manifest_path(path).write_text(f"decoder: rows\ncolumns: [class, score, box]\nclasses: {CLASSES}\n{stated}")
    for runtime in ("onnxruntime", "openvino"):
        assert_finds_green(opened(path), runtime)


class ChannelsLast(LaidOut):
    def forward(self, image):
        return super().forward(image.permute(2, 0, 1))


@pytest.mark.parametrize(("kind", "shape"), [(LaidOut, (3, 64, 64)), (ChannelsLast, (64, 64, 3))])
def test_an_input_with_no_batch_axis(tmp_path, kind, shape):
    path = exported(tmp_path / "a.onnx", kind(LAYOUTS["torchvision"]), torch.rand(shape))
    manifest_path(path).write_text(f"decoder: boxes-scores-labels\nclasses: {CLASSES}")
    assert_finds_green(opened(path))


def test_several_classes_need_a_class_column(tmp_path):
    path = to_onnx(LaidOut(LAYOUTS["MMDeploy"]), tmp_path / "a.onnx", torch.rand(1, 3, 64, 64))
    manifest_path(path).write_text(f"decoder: rows\ncolumns: [box, score]\nclasses: {CLASSES}")
    with pytest.raises(InputError, match="`columns` has no `class`"):
        opened(path)


def test_a_width_that_the_file_leaves_open_is_still_checked(tmp_path):
    path = to_onnx(LaidOut(LAYOUTS["YOLOv8 and later, raw"]), tmp_path / "a.onnx", torch.rand(1, 3, 64, 64))
    model = onnx.load(path)
    for axis, side in enumerate(model.graph.output[0].type.tensor_type.shape.dim):
        side.dim_param = f"open{axis}"
    onnx.save(model, path)
    manifest_path(path).write_text(f"decoder: yolo-raw\nclasses: {CLASSES[:2]}")
    with pytest.raises(InputError, match="scores 3 classes"):
        opened(path)
