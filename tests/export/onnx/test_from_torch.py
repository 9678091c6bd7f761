import json
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

from workbench.export.onnx.from_torch import export


class Block(nn.Module):
    """A transformer block with two outputs. `hidden` is how many rows of its attention mask hide every key."""

    def __init__(self, hidden=0):
        super().__init__()
        self.project, self.expand, self.norm = nn.Linear(16, 48), nn.Linear(16, 32), nn.LayerNorm(16)
        self.register_buffer("mask", (torch.arange(6) >= hidden).reshape(1, 1, 6, 1).expand(1, 1, 6, 6).clone())

    def forward(self, tokens):
        query, key, value = self.project(tokens).reshape(1, 6, 3, 2, 8).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, self.mask)
        tokens = self.norm(tokens + attended.transpose(1, 2).reshape(1, 6, 16))
        return functional.gelu(self.expand(tokens)), tokens


class ErrorFunction(nn.Module):
    """Uses an operator that only the dynamo exporter knows."""

    def forward(self, x):
        return (torch.special.erfc(x),)


def exported(module, example, path):
    """The notes and the operators that ONNX Runtime runs, having checked the outputs on an input it has not seen."""
    notes = export(module.eval(), example, path)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_suffix(".optimised.onnx"))
    options.log_severity_level = 3
    fresh = torch.randn_like(example)
    outputs = onnxruntime.InferenceSession(path, options).run(None, {"input": fresh.numpy()})
    for actual, expected in zip(outputs, module(fresh), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)
    return notes, Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_the_runtime_fuses_what_is_faster_fused(tmp_path):
    notes, operators = exported(Block(), torch.randn(1, 6, 16), tmp_path / "block.onnx")
    assert json.loads(json.dumps(notes))["exporter"] == "torchscript"
    assert operators["Gelu"] + operators["BiasGelu"] == operators["LayerNormalization"] == 1
    assert not operators.keys() & {"SkipLayerNormalization", "Erf"}


@pytest.mark.parametrize(("hidden", "guards"), [(0, 0), (2, 1)])
def test_a_mask_and_its_guard_go_only_if_it_hides_nothing(tmp_path, hidden, guards):
    notes, operators = exported(Block(hidden), torch.randn(1, 6, 16), tmp_path / "block.onnx")
    assert operators["IsNaN"] == guards
    assert notes["rewrites"]["empty_masks"] == 1 - guards


def test_one_standard_file_with_the_same_bytes_each_time(tmp_path):
    module, paths = Block().eval(), [tmp_path / "first.onnx", tmp_path / "second.onnx"]
    for path in paths:
        export(module, torch.randn(1, 6, 16), path)
    assert sorted(tmp_path.iterdir()) == paths
    assert paths[0].read_bytes() == paths[1].read_bytes()
    onnx.checker.check_model(paths[0], full_check=True)
    assert [entry.domain for entry in onnx.load(paths[0]).opset_import] == [""]


def test_openvino_reads_the_file(tmp_path):
    openvino = pytest.importorskip("openvino")
    module, tokens = Block().eval(), torch.randn(1, 6, 16)
    export(module, tokens, tmp_path / "block.onnx")
    compiled = openvino.Core().compile_model(tmp_path / "block.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.testing.assert_allclose(compiled(tokens.numpy())[0], module(tokens)[0].detach(), atol=1e-4)


def test_dynamo_takes_what_torchscript_cannot(tmp_path):
    notes, _ = exported(ErrorFunction(), torch.randn(1, 8), tmp_path / "erfc.onnx")
    assert notes["exporter"] == "dynamo"
    assert __file__.encode() not in (tmp_path / "erfc.onnx").read_bytes()
