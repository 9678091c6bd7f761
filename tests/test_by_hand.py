import numpy as np
import pytest

import workbench as wb
from tests.tiny import CLASSES, ON_ONNX_RUNTIME


@pytest.fixture(scope="module")
def runner(blobs_onnx):
    return wb.Runner(blobs_onnx, threads=1)


def decode(boxes, logits):
    centres, sides = boxes[0, :, :2], boxes[0, :, 2:]
    return 64 * np.hstack([centres - sides / 2, centres + sides / 2]), 1 / (1 + np.exp(-logits[0].max(1))), [0, 1, 2]


def test_a_runner_scores_as_a_sweep_does_by_its_manifest_or_by_a_function(runner, blobs_onnx, blobs_data, tmp_path):
    [row] = wb.sweep(blobs_onnx, data=blobs_data, out=tmp_path, **ON_ONNX_RUNTIME).itertuples()
    scores = wb.evaluate(runner, blobs_data)
    assert scores.metrics[["ap", "ap_low", "threshold"]].tolist() == pytest.approx([row.ap, row.ap_low, row.threshold])
    assert (scores.by_class.category.tolist(), scores.by_class.objects.tolist()) == (CLASSES, [12] * 3)
    assert wb.evaluate(runner, blobs_data, decoder=decode).metrics.ap == pytest.approx(row.ap)
    swapped = wb.evaluate(runner, blobs_data, decoder=lambda *outputs: (*decode(*outputs)[:2], [1, 2, 0]))
    assert swapped.metrics.ap < 5 < row.ap


def test_a_photo_is_a_path_or_pixels_and_a_closed_runner_starts_again(runner):
    pixels = np.zeros((128, 256, 3), np.uint8)
    pixels[32:96, 64:192, 1] = 255
    runner.close()
    for decoder in (None, decode):
        [found] = runner.detect(pixels, decoder=decoder).itertuples()
        assert (found.category, found[3:]) == ("green", pytest.approx((64, 32, 128, 64), abs=1))
    with pytest.raises(wb.InputError, match="RGB uint8"):
        runner.detect(pixels / 255)


def test_what_cannot_be_done_by_hand_is_refused(blobs_onnx, blobs_data):
    with pytest.raises(wb.InputError, match="one model"):
        wb.Runner(f"{blobs_onnx}", threads=[1, 2])
    with pytest.raises(wb.InputError, match="untrained"):
        wb.evaluate(wb.Runner(blobs_onnx, untrained=True), blobs_data)
