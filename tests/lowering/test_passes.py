"""Each pass on tiny graphs: where it fires, where it must not, and that eager's results hold either way."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from workbench.lowering import contract, passes
from workbench.lowering.passes import synonyms
from workbench.lowering.passes.graph import Graph


class Call(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        with torch.no_grad():
            for name, tensor in self.state_dict().items():
                if tensor.is_floating_point():
                    tensor.add_(torch.rand_like(tensor) * (0.1 if tensor.ndim > 1 else 0.5 if "var" in name else -0.5))

    def forward(self, x):
        return self.function(x, *self.layers)


def rewrite(step, function, size, *layers):
    """How often `step` fires, and the operators left, having checked the result against eager on a new input."""
    torch.manual_seed(0)
    module = Call(function, *layers).eval()
    with torch.no_grad():
        graph = Graph(contract.capture(module, (torch.randn(size),)))
        if step is not passes.fold_constants:
            passes.fold_constants(graph)
        fired, x = step(graph), torch.randn(size)
        torch.testing.assert_close(graph.module()(x)[0], module(x), atol=1e-4, rtol=1e-4)
    return fired, [node.target.__name__.split(".")[0] for node in graph.find()]


def test_constants_fold():
    fired, left = rewrite(passes.fold_constants, lambda x: x + torch.ones_like(x).cumsum(1).sin(), (2, 3))
    assert (fired, left) == (3, ["add"])


def test_random_numbers_do_not_fold():
    fired, left = rewrite(passes.fold_constants, lambda x: x + torch.rand(3).floor(), (2, 3))
    assert (fired, left) == (0, ["rand", "floor", "add"])


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: x.clone().expand(2, 3, 4).sin(), ["sin"]),
        (lambda x: x.permute(1, 2, 0).transpose(0, 1), ["permute"]),
        (lambda x: x.view(6, 4).view(24)[None], ["reshape"]),
        (lambda x: x.masked_fill(torch.arange(4) > 9, 0).sin(), ["sin"]),
    ],
)
def test_copies_go(function, left):
    assert rewrite(passes.remove_copies, function, (2, 3, 4))[1] == left


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.double(),
        lambda x: x.transpose(0, 1),
        lambda x: x[1:],
        lambda x: x.masked_fill(torch.arange(3) > 1, 0),
    ],
)
def test_copies_that_change_something_stay(function):
    assert rewrite(passes.remove_copies, function, (3, 3))[0] == 0


@pytest.mark.parametrize(
    ("function", "gone"),
    [
        (F.silu, "silu"),
        (lambda x: x**2, "pow"),
        (lambda x: 1 - x, "rsub"),
        (lambda x: x.sum(-2), "sum"),
        (lambda x: F.pad(x, (1, 2), value=3), "pad"),
        (lambda x: x @ torch.arange(8.0).view(4, 2), "matmul"),
        (lambda x: F.interpolate(x[None], scale_factor=(2, 3)), "upsample_nearest2d"),
        (lambda x: F.avg_pool2d(x[None], (3, 2), ceil_mode=True), "avg_pool2d"),
        (lambda x: x[:, -1], "select"),
        (lambda x: x[..., 1::2], None),
        (lambda x: torch.stack([x, -x] * 3, -2), "stack"),
        (lambda x: x.split([1, 3], -1)[1], "getitem"),
        (lambda x: x.unbind(1)[2], "getitem"),
    ],
)
def test_operators_are_restated(function, gone):
    fired, left = rewrite(passes.restate_operators, function, (2, 3, 4))
    assert fired == 1
    assert gone not in left


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x**3,
        lambda x: x.long().sum(0),
        lambda x: x[:, ::2],
        lambda x: F.pad(x, (1, 1), "reflect"),
        lambda x: F.interpolate(x[None], scale_factor=2.2),
        lambda x: F.avg_pool2d(x[None], 2, ceil_mode=True),
    ],
)
def test_operators_without_a_synonym_stay(function):
    assert rewrite(passes.restate_operators, function, (2, 3, 4))[0] == 0


@pytest.mark.parametrize("layer", [nn.LayerNorm(4), nn.LayerNorm([3, 4]), nn.LayerNorm(4, elementwise_affine=False)])
def test_layer_norm_expands(layer):
    fired, left = rewrite(passes.expand_layer_norm, lambda x, norm: norm(x + 30), (2, 3, 4), layer)
    assert fired == 1
    assert "layer_norm" not in left


def test_layer_norm_in_double_stays():
    assert rewrite(passes.expand_layer_norm, lambda x: F.layer_norm(x.double(), [4]), (3, 4))[0] == 0


def test_batch_norm_folds_into_a_convolution():
    layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4)
    assert rewrite(passes.fold_affine, lambda x, conv, norm: norm(conv(x)), (1, 2, 5, 5), *layers)[1] == ["conv2d"]


def test_scales_and_shifts_fold_from_both_sides():
    def function(x, first, second):
        x = x * torch.arange(4.0) - 2
        return first(x) / 3 * (second(x) + torch.arange(5.0))

    left = rewrite(passes.fold_affine, function, (3, 4), nn.Linear(4, 5), nn.Linear(4, 5))[1]
    assert left == ["linear", "linear", "mul"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, layer: layer(x) * torch.arange(4.0)[:, None],
        lambda x, layer: layer(x * torch.arange(4.0)[:, None]),
        lambda x, layer: (y := layer(x)) * 2 + y,
        lambda x, layer: layer(y := x * 2) + y,
        lambda x, layer: layer(x) / torch.arange(4.0),
    ],
    ids=["rows after", "rows before", "shared output", "shared input", "infinite"],
)
def test_other_scales_stay(function):
    assert rewrite(passes.fold_affine, function, (4, 4), nn.Linear(4, 4))[0] == 0


def attend(x, **options):
    return F.scaled_dot_product_attention(x, x.sin(), x.cos(), **options)


@pytest.mark.parametrize("cached_scores", [50, 10**6])
@pytest.mark.parametrize("mask", [None, torch.ones(5, 5).tril().bool(), torch.arange(10.0).view(2, 1, 1, 5).sin()])
def test_attention_becomes_plain(mask, cached_scores, monkeypatch):
    monkeypatch.setattr(synonyms, "CACHED_SCORES", cached_scores)
    fired, left = rewrite(passes.plain_attention, lambda x: attend(x, attn_mask=mask, scale=0.3), (2, 3, 5, 4))
    assert fired == 1
    assert left.count("softmax") == (3 if cached_scores == 50 else 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: attend(x, attn_mask=torch.ones(4, 4).tril(-1).bool()),
        lambda x: attend(x, attn_mask=x > 0),
        lambda x: attend(x, is_causal=True),
    ],
    ids=["hidden row", "computed mask", "causal"],
)
def test_attention_that_may_need_its_guard_stays(function):
    assert rewrite(passes.plain_attention, function, (1, 2, 4, 4))[0] == 0


def sample(x, **options):
    return F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), **options)  # a third of the points lie outside


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sample(x, align_corners=False),
        lambda x: sample(x, align_corners=True),
        lambda x: x.gather(2, x[0, 0, :, 0].topk(2).indices.view(1, 1, 2, 1).expand(2, 3, 2, 6)),
    ],
)
def test_rows_are_gathered(function):
    fired, left = rewrite(passes.gather_rows, function, (2, 3, 5, 6))
    assert fired == 1
    assert "index_select" in left


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sample(x, align_corners=False, mode="nearest"),
        lambda x: sample(x, align_corners=False, padding_mode="border"),
        lambda x: x.gather(2, x.argmax(3, keepdim=True).clamp(max=4).expand(2, 3, 5, 6)),
    ],
)
def test_other_gathers_stay(function):
    assert rewrite(passes.gather_rows, function, (2, 3, 5, 6))[0] == 0


def winograd(graph):
    for node in graph.find():
        node.meta["form"] = "winograd"
    return passes.winograd(graph)


def multiply_patches(graph):
    for node in graph.find():
        node.meta["form"] = "matmul"
    return passes.multiply_patches(graph)


@pytest.mark.parametrize("size", [(1, 3, 16, 16), (2, 3, 13, 18), (1, 3, 67, 70)])
def test_winograd_equals_convolution(size):
    fired, left = rewrite(winograd, lambda x, conv: conv(x), size, nn.Conv2d(3, 5, 3, padding=1))
    assert fired == 1
    assert "conv2d" not in left


@pytest.mark.parametrize("change", [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"kernel_size": 1}])
def test_other_convolutions_stay(change):
    layer = nn.Conv2d(**{"in_channels": 6, "out_channels": 6, "kernel_size": 3, "padding": 1, **change})
    assert rewrite(winograd, lambda x, conv: conv(x), (1, 6, 16, 16), layer)[0] == 0


@pytest.mark.parametrize("size", [(1, 16, 12, 12), (2, 16, 13, 18)])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"),
    [(3, 2, 1), (3, 1, 0), (1, 2, 0), (4, 4, 0), (2, 3, 2), (7, 1, 3), ((1, 5), (2, 3), (0, 1))],
)
def test_a_product_of_patches_equals_convolution(size, kernel, stride, padding):
    layer = nn.Conv2d(16, 5, kernel, stride, padding)
    fired, left = rewrite(multiply_patches, lambda x, conv: conv(x), size, layer)
    assert fired == 1
    assert "conv2d" not in left


@pytest.mark.parametrize("change", [{"dilation": 2}, {"groups": 2}, {"kernel_size": 1}, {"in_channels": 3}])
def test_convolutions_that_patches_do_not_serve_stay(change):
    layer = nn.Conv2d(**{"in_channels": 16, "out_channels": 6, "kernel_size": 3, **change})
    assert rewrite(multiply_patches, lambda x, conv: conv(x), (1, layer.in_channels, 9, 9), layer)[0] == 0


@pytest.mark.parametrize(
    ("spelt", "fired"),
    [
        (lambda x: x * (torch.erf(x / 2**0.5) + 1) * 0.5, 1),
        (lambda x: (0.5 * x) * (1 + torch.erf(x * 0.5**0.5)), 1),
        (lambda x: x * (torch.erf(x / 2) + 1) * 0.5, 0),
        (lambda x: x.abs() * (torch.erf(x / 2**0.5) + 1) * 0.5, 0),
    ],
)
def test_gelu_is_recognised_and_its_lookalikes_are_not(spelt, fired):
    count, left = rewrite(passes.recognise_idioms, spelt, (3, 4))
    assert (count, left == ["gelu"]) == (fired, bool(fired))


@pytest.mark.parametrize(("axis", "fired"), [(-1, 1), (-2, 0)])
def test_attention_is_recognised_with_its_scales(axis, fired):
    def spelt(x):
        return ((x * 0.5) @ (x.transpose(1, 2) * 0.3) / 2).softmax(axis) @ x.sin()

    count, left = rewrite(passes.recognise_idioms, spelt, (4, 512, 4))
    assert (count, "scaled_dot_product_attention" in left) == (fired, bool(fired))


@pytest.mark.parametrize(
    ("function", "slices"),
    [
        (lambda x: torch.cat([x[:, :2], x[:, 2:], x.sin()], 1), 0),
        (lambda x: torch.cat([x.sin(), x[:, 1:2], x[:, 2:-1]], 1), 1),
        (lambda x: torch.cat([x[:, 2:], x[:, :2]], 1), 2),
        (lambda x: torch.cat([x[:, :2], x.sin()[:, 2:]], 1), 2),
        (lambda x: torch.cat([x[:, :3], x[:, 3:]], 0), 2),
        (lambda x: torch.cat([x[:, :2], x[:, 2::2]], 1), 2),
    ],
)
def test_only_neighbouring_parts_are_joined_again_without_being_cut(function, slices):
    assert rewrite(passes.remove_copies, function, (2, 6))[1].count("slice") == slices


def test_attentions_map_is_made_the_left_factor():
    fired, left = rewrite(passes.restate_operators, lambda x: x[:, :2] @ x.softmax(-1).transpose(1, 2), (3, 5, 5))
    assert (fired, left[-2:]) == (1, ["matmul", "permute"])


@pytest.mark.parametrize(("bias", "groups", "folds"), [(False, 1, 1), (True, 1, 0), (False, 3, 0)])
def test_a_mixing_of_channels_folds_forwards_unless_it_would_change_the_padding(bias, groups, folds):
    layers = nn.Conv2d(3, 3, 1, bias=bias), nn.Conv2d(3, 6, 3, padding=1, groups=groups)
    assert rewrite(passes.fold_affine, lambda x, mix, stem: stem(mix(x)), (1, 3, 5, 5), *layers)[0] == folds
