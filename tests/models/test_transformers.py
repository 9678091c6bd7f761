"""Each family, tiny and seeded, on both runtimes, against its own processor."""

import json

import numpy as np
import pytest
import torch
import transformers as hf

from tests.tiny import build, detections_of
from workbench.datasets.dataset import open_calibration
from workbench.device.system.errors import InputError
from workbench.export.recipe import Recipe
from workbench.models.loading import load_module
from workbench.models.signature import read_signatures
from workbench.models.source import sources_of
from workbench.models.spec import TRANSFORMERS_FAMILIES, parse_spec
from workbench.processing.boxes import Detections
from workbench.processing.inputs import opencv
from workbench.processing.photos import read_photo
from workbench.scoring.scores import share_reproduced

SIDE = 64
LABELS = {"id2label": dict(enumerate("abcdefghijkl"))}
DECODER = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 32, "num_queries": 10}
STAGES = {"out_features": ["stage2", "stage3", "stage4"]}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1], "layer_type": "basic"}
HYBRID = DECODER | {"encoder_hidden_dim": 32, "encoder_ffn_dim": 32, "encoder_attention_heads": 2, "num_denoising": 0}
HYBRID |= {"decoder_attention_heads": 2, "encoder_in_channels": [8, 16, 16], "decoder_in_channels": [32] * 3}
VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
GROUPED = DECODER | {"group_detr": 1, "decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2}


def configuration(family):
    if family == "detr":
        backbone = hf.ResNetConfig(**RESNET, out_features=["stage4"])
        return hf.DetrConfig(backbone_config=backbone, encoder_layers=1, encoder_ffn_dim=32, **DECODER, **LABELS)
    if family == "yolos":
        return hf.YolosConfig(**VIT, intermediate_size=32, image_size=[32, 48], num_detection_tokens=10, **LABELS)
    if family in ("rt_detr", "rt_detr_v2"):
        backbone = hf.RTDetrResNetConfig(**RESNET, **STAGES)
        return hf.AutoConfig.for_model(family, backbone_config=backbone, **HYBRID, **LABELS)
    if family == "d_fine":
        widths = {"stem_channels": [3, 8, 8], "stage_in_channels": [8, 8, 8, 16], "stage_mid_channels": [8] * 4}
        widths |= {"stage_out_channels": [8, 8, 16, 16], "hidden_sizes": [8, 8, 16, 16]}
        backbone = hf.HGNetV2Config(**widths, stage_num_blocks=[1] * 4, stage_numb_of_layers=[1] * 4, **STAGES)
        return hf.DFineConfig(backbone_config=backbone, depth_mult=0.34, **HYBRID, **LABELS)
    shape = VIT | {"image_size": SIDE, "num_windows": 4 if family == "lw_detr" else 2, "out_indices": [1, 2]}
    if family == "lw_detr":
        backbone = hf.LwDetrViTConfig(**shape, window_block_indices=[0], pretrain_image_size=32)
        return hf.LwDetrConfig(backbone_config=backbone, projector_scale_factors=[1.0], **GROUPED, **LABELS)
    return hf.RfDetrConfig(backbone_config=hf.RfDetrDinov2Config(**shape), **GROUPED, **LABELS)


def save_tiny(family, folder):
    torch.manual_seed(0)
    model = hf.AutoModelForObjectDetection.from_config(configuration(family)).eval()
    with torch.no_grad():  # wide enough that boxes and scores depend on the photo and do not tie
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    processors = {"detr": "Detr", "yolos": "Yolos", "lw_detr": "DeformableDetr", "rf_detr": "RfDetr"}
    processor = getattr(hf, f"{processors.get(family, 'RTDetr')}ImageProcessor")(size={"height": SIDE, "width": SIDE})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


@pytest.mark.parametrize("family", TRANSFORMERS_FAMILIES)
def test_a_family_gives_its_own_detections_on_both_runtimes(family, tmp_path, photo_path):
    model, processor = save_tiny(family, tmp_path / "model")
    photo = read_photo(photo_path)
    # This processor resizes floats, and random weights amplify any rounding. So it gets bytes of the right size.
    fed = opencv().resize(photo, (SIDE, SIDE)) if family == "rf_detr" else photo
    with torch.no_grad():
        outputs = model(processor(fed, return_tensors="pt").pixel_values)
    [own] = processor.post_process_object_detection(outputs, threshold=0, target_sizes=[photo.shape[:2]])
    corners = own["boxes"].numpy()
    boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    expected = Detections(boxes, own["scores"].numpy(), own["labels"].numpy())

    [source] = sources_of(parse_spec(str(tmp_path / "model")), trained=True)
    for name in ("onnx", "tuned"):
        recipe = Recipe(source, tmp_path / "model", "", name, "fp32", "direct", ())
        [artifact] = build(recipe, photo_path, tmp_path / f"exported{recipe.suffix}")
        found = detections_of(artifact, photo)
        assert len(found) == len(expected)
        assert share_reproduced(expected, found, best=len(expected)) == 1
        assert artifact.manifest.classes == LABELS["id2label"]


def test_missing_weights_are_refused_and_not_made_up(tmp_path):
    save_tiny("detr", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"decoder_layers": 3}))
    [source] = sources_of(parse_spec(str(tmp_path)), trained=True)
    with pytest.raises(InputError, match=r"lack \d+ tensors"):
        load_module(source, tmp_path, None)


@pytest.mark.parametrize("name", ["onnx", "tuned"])
def test_an_int8_export_is_seen_to_be_int8_from_its_bytes(tmp_path, photo_path, name):
    save_tiny("yolos", tmp_path / "model")
    [source] = sources_of(parse_spec(str(tmp_path / "model")), trained=False)
    calibration = open_calibration("sample", 2).photos
    for precision, photos in (("fp32", ()), ("int8", calibration)):
        recipe = Recipe(source, tmp_path / "model", "", name, precision, "direct", photos)
        [artifact] = build(recipe, photo_path, tmp_path / f"{precision}{recipe.suffix}")
        assert read_signatures(artifact.path)[0].precision == artifact.manifest.precision == precision
