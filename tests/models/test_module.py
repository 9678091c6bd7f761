import numpy as np
import torch
from skimage import data
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

import workbench as wb
from tests.tiny import CLASSES, detections_of
from workbench.export.onnx.from_torch import export
from workbench.models.exported_files import artifact_of
from workbench.models.loading import load_module
from workbench.models.signature import read_signatures
from workbench.processing.decoders import postprocess
from workbench.processing.inputs import preprocess
from workbench.scoring.scores import share_reproduced


def test_a_torchvision_detector_is_taken_as_it_is(tmp_path, capfd):
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 8, 8, stride=8)
    backbone.out_channels = 8
    detector = FasterRCNN(
        backbone, 4, min_size=64, max_size=64, box_score_thresh=0.26,
        rpn_anchor_generator=AnchorGenerator([[16, 32]], [[1.0]]), box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
    ).eval()  # fmt: skip
    fields = {"size": 64, "decoder": "boxes-scores-labels", "classes": dict(enumerate(CLASSES, 1))}
    source = wb.Model("mine", detector, fields).source(trained=True)
    assert not capfd.readouterr().err
    module, manifest = load_module(source, source.reference, None)
    export(module, torch.from_numpy(preprocess(data.chelsea(), manifest)[0]), path := tmp_path / "a.onnx")
    artifact = artifact_of(path, read_signatures(path)[0], manifest, [])
    assert "threshold of 0.26" in artifact.warnings[0]

    counts = set()
    for photo in (data.chelsea(), data.coffee(), data.astronaut()):
        with torch.no_grad():
            [own] = detector([torch.from_numpy(preprocess(photo, manifest)[0][0])])
        expected = postprocess([own[name].numpy() for name in ("boxes", "scores", "labels")], photo.shape[:2], manifest)
        found = detections_of(artifact, photo)
        assert share_reproduced(expected, found) == 1
        np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)
        counts.add(len(found))
    assert len(counts) > 1
