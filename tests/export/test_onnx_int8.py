from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from torch import nn

from workbench.export.onnx import export
from workbench.export.onnx_int8 import quantize
from workbench.system.errors import InputError


class Detector(nn.Module):
    """A stem, a residual block, a projection to tokens, a perceptron and two heads."""

    def __init__(self, hidden=48):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1))
        self.project = nn.Conv2d(16, 24, 1)
        self.mix = nn.Sequential(nn.Linear(24, hidden), nn.ReLU(), nn.Linear(hidden, 24), nn.LayerNorm(24))
        self.boxes = nn.Sequential(nn.Linear(24, 12), nn.ReLU(), nn.Linear(12, 4), nn.Sigmoid())
        self.classes = nn.Linear(24, 5)

    def forward(self, image):
        features = self.stem(image)
        features = self.project((features + self.block(features)).relu())
        tokens = self.mix(features.flatten(2).transpose(1, 2))
        return self.boxes(tokens), self.classes(tokens)


class Enclosed(nn.Module):
    """Its `side` convolution is within reach of an output, yet lies between two quantised ones."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 8, 8)
        self.early, self.side, self.late = (nn.Conv2d(8, 8, 1) for _ in range(3))
        self.head = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Conv2d(8, 8, 1), nn.Tanh())))
        self.short_head = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Tanh(), nn.Conv2d(8, 8, 1))

    def forward(self, image):
        features = self.side(self.early(self.stem(image)).relu()).relu()
        return self.head(self.late(features)), self.short_head(features)


def images(count, seed=0):
    return list(np.random.default_rng(seed).standard_normal((count, 1, 3, 32, 32), dtype=np.float32))


def quantized(build, folder):
    """The notes and the operators that ONNX Runtime runs, having checked the outputs on an image it has not seen."""
    torch.manual_seed(0)
    module, (image,) = build().eval(), images(1, seed=1)
    export(module, torch.from_numpy(image), folder / "fp32.onnx")
    notes = quantize(folder / "fp32.onnx", folder / "int8.onnx", images(8))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    options.log_severity_level = 3
    outputs = onnxruntime.InferenceSession(folder / "int8.onnx", options).run(None, {"input": image})
    expected = module(torch.from_numpy(image))
    for actual, wanted in zip(outputs, expected if isinstance(expected, tuple) else [expected], strict=True):
        wanted = wanted.detach().numpy()
        assert np.abs(actual - wanted).mean() < 0.05 * wanted.std()
    return notes, Counter(node.op_type for node in onnx.load(folder / "optimised.onnx").graph.node)


def weights(path, dtype):
    arrays = map(numpy_helper.to_array, onnx.load(path).graph.initializer)
    return [array for array in arrays if array.dtype == dtype and array.ndim > 1]


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    return folder, *quantized(Detector, folder)


def test_the_body_runs_on_integer_kernels(detector):
    _, notes, operators = detector
    assert operators["QLinearConv"] == notes["static_convolutions"] == 2
    assert operators["QLinearAdd"] == 1
    assert operators["DynamicQuantizeMatMul"] == notes["dynamic_linears"] == 2


def test_stem_projection_and_heads_stay_in_float(detector):
    folder, notes, _ = detector
    kept = {(8, 3, 4, 4), (16, 8, 3, 3), (24, 16, 1, 1), (24, 12), (12, 4), (24, 5)}
    assert {array.shape for array in weights(folder / "int8.onnx", np.float32)} == kept
    assert notes["float_layers"] == len(kept)


def test_no_pair_of_products_can_saturate_sixteen_bits(detector):
    largest = max(np.abs(array.astype(int)).max() for array in weights(detector[0] / "int8.onnx", np.int8))
    assert 2 * 255 * largest <= np.iinfo(np.int16).max


def test_the_same_bytes_each_time(detector):
    folder = detector[0]
    quantize(folder / "fp32.onnx", folder / "again.onnx", images(8))
    assert (folder / "again.onnx").read_bytes() == (folder / "int8.onnx").read_bytes()


def test_the_runtime_is_left_no_convolution_to_quantise_itself(tmp_path):
    notes, operators = quantized(Enclosed, tmp_path)
    assert operators["QLinearConv"] == notes["static_convolutions"] == 3


def test_linear_layers_stay_in_float_where_convolutions_are_most_of_the_work(tmp_path):
    notes, operators = quantized(lambda: Detector(hidden=16), tmp_path)
    assert operators["QLinearConv"] == 2
    assert operators["DynamicQuantizeMatMul"] == notes["dynamic_linears"] == 0


def test_a_model_that_is_all_head_is_quantised_whole(tmp_path):
    notes, operators = quantized(lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 16)), tmp_path)
    assert operators["DynamicQuantizeMatMul"] == 1
    assert notes["float_layers"] == 0


def test_a_model_without_layers_is_refused(tmp_path):
    with pytest.raises(InputError, match="no convolution or linear layer"):
        quantized(nn.Sigmoid, tmp_path)


@pytest.mark.parametrize(("calibration", "cause"), [([], "at least one"), ([images(1)[0] * np.inf], "NaN")])
def test_unusable_calibration_is_refused(detector, tmp_path, calibration, cause):
    with pytest.raises(InputError, match=cause):
        quantize(detector[0] / "fp32.onnx", tmp_path / "int8.onnx", calibration)
