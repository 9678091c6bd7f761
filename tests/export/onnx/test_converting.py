"""A user's ONNX file as a `.pte`."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn
from torch.nn import functional as F

import workbench as wb
from tests.models.test_transformers import save_tiny
from tests.test_commands import invoke
from tests.tiny import QUICK, Blobs, blobs_file, build, detections_of, manifest, opened, to_onnx
from workbench.export.pixels import on_pixels
from workbench.export.pte import lower
from workbench.export.recipe import Recipe
from workbench.models.source import sources_of
from workbench.models.spec import parse_spec
from workbench.processing.photos import read_photo
from workbench.scoring.scores import share_reproduced


def converted(path, photo_path, size=None):
    """Which includes the check against the ONNX file."""
    given = opened(path, size=size)
    recipe = Recipe(given, path, "", "tuned", "fp32", "direct", ())
    [artifact] = build(recipe, photo_path, path.with_suffix(".pte"))
    expected, found = (detections_of(each, read_photo(photo_path)) for each in (given, artifact))
    assert len(expected) and share_reproduced(expected, found) >= 0.9
    assert artifact.manifest.processing() == on_pixels(given.manifest).processing()
    return artifact


@pytest.mark.parametrize("family", ["detr", "rt_detr_v2", "d_fine"])
def test_our_own_exports_convert(family, tmp_path, photo_path):
    save_tiny(family, tmp_path / "model")
    [source] = sources_of(parse_spec(str(tmp_path / "model")), trained=True)
    [exported] = build(
        Recipe(source, tmp_path / "model", "", "onnx", "fp32", None, ()), photo_path, tmp_path / "a.onnx"
    )
    exported.manifest.save(tmp_path / "a.onnx.yaml")
    converted(exported.path, photo_path)


class TopK(nn.Module):
    """The head of an end-to-end YOLO: the best anchors, and then the best pairs of anchor and class."""

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 7, 8, 8)

    def forward(self, image):
        boxes, scores = F.silu(self.head(image)).flatten(2).transpose(1, 2).split([4, 3], -1)
        best = scores.amax(-1).topk(10)[1].unsqueeze(-1)
        boxes, scores = boxes.gather(1, best.repeat(1, 1, 4)), scores.sigmoid().gather(1, best.repeat(1, 1, 3))
        scores, pairs = scores.flatten(1).topk(10)
        boxes = boxes[torch.arange(image.shape[0])[..., None], pairs // 3] * 40 + torch.tensor([0, 0, 20, 20])
        return torch.cat([boxes, scores[..., None], (pairs % 3)[..., None].float()], -1)


def test_a_top_k_head_converts_from_a_dynamic_file_whose_names_are_only_names(tmp_path, photo_path):
    torch.manual_seed(0)
    axes = {"input_names": ["image"], "dynamic_axes": {"image": {0: "batch", 2: "height", 3: "width"}}}
    model = onnx.load(path := to_onnx(TopK(), tmp_path / "a.onnx", torch.rand(1, 3, 32, 32), **axes))
    for node in model.graph.node:
        node.name += f"'\")\nopen({str(tmp_path / 'ran')!r}, 'w')#"
    onnx.save(model, path)
    wb.Manifest(**manifest(decoder="yolo-end-to-end")).save(tmp_path / "a.onnx.yaml")
    assert converted(path, photo_path, (48, 64)).delegates
    assert not (tmp_path / "ran").exists()


def test_a_file_in_halves_is_widened(tmp_path, photo_path):
    class Halves(TopK):
        def forward(self, image):
            return self.head(image).flatten(2).sigmoid() * torch.tensor([64] * 4 + [1] * 3).half()[:, None]

    path = to_onnx(Halves().half(), tmp_path / "a.onnx", torch.rand(1, 3, 64, 64).half())
    wb.Manifest(**manifest(decoder="yolo-raw")).save(tmp_path / "a.onnx.yaml")
    given = opened(path)
    [artifact] = build(Recipe(given, path, "", "tuned", "fp32", "direct", ()), photo_path, tmp_path / "a.pte")
    assert (given.manifest.precision, artifact.manifest.precision) == ("fp16", "fp32")


class Summing(Blobs):
    def forward(self, image):
        return super().forward(image + image.cumsum(2) * 1e-9)


def test_what_cannot_be_converted_is_unavailable_and_every_runtime_is_accounted_for(tmp_path, blobs_pte, blobs_data):
    path = blobs_file(tmp_path / "a.onnx", module=Summing())
    runs = wb.sweep(path, data=blobs_data, out=tmp_path / "out", strict=True, **QUICK)
    assert runs.status.tolist() == ["ok", "unavailable"]
    assert re.search("operator CumSum.*wb.Model", runs.cause[1])

    model = onnx.load(path)
    model.graph.node.append(helper.make_node("NonMaxSuppression", ["boxes", "scores"], ["kept"]))
    onnx.save(model, path)
    words = ["--runtimes", "onnxruntime,executorch,torch", "--untrained", "--dry-run"]
    listed = invoke("run", "--models", f"{path},{blobs_pte}", *words).stdout
    for said in ("NMS inside", "a.onnx gets no row on torch", "blobs.pte gets no row on onnxruntime"):
        assert said in listed


def test_a_checkpoint_of_ultralytics_gets_its_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my best.pt").touch()
    assert "yolo export 'model=my best.pt' format=onnx dynamic=True" in invoke("run", "--models", "my best.pt").stderr


def test_ssdlite_is_told_why_and_the_docs_example_cuts_it():
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    torch.manual_seed(0)
    detector = ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None, num_classes=3, detections_per_img=20)
    torch.optim.swa_utils.update_bn([torch.rand(2, 3, 320, 320)], detector.backbone)
    detector, image = detector.eval(), torch.rand(1, 3, 320, 320)
    with pytest.raises(wb.InputError, match="depends on the data"):
        lower({"forward": (detector, (image,))}, "tuned")

    docs = (Path(__file__).parents[3] / "docs/models.md").read_text()
    exec(
        re.search(r"```python\n([^`]*class BeforeNms.*?)```", docs, re.DOTALL)[1],
        example := {"wb": wb, "ssdlite": detector},
    )
    model = example["model"]
    with torch.no_grad():
        [own], outputs = detector(image), [each.numpy() for each in model.module(image)]
    from workbench.processing.decoders import postprocess

    best = postprocess(outputs, (320, 320), model.manifest)[:1]
    assert best.scores[0] == pytest.approx(own["scores"][0].item(), abs=1e-5)
    np.testing.assert_allclose(best.boxes[0, :2], own["boxes"][0, :2], atol=0.01)
    assert lower({"forward": (model.module, (image,))}, "tuned").notes["passes"]["delegate_regions"]
