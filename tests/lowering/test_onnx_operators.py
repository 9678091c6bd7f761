"""Single ONNX nodes in PyTorch: each gives ONNX Runtime's result, or is refused."""

import random
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from tests.lowering.test_program import run
from workbench.lowering import UnsupportedError
from workbench.lowering.onnx.graph_tools import session_of
from workbench.lowering.onnx.to_torch import OnnxModule
from workbench.lowering.onnx.torch_operators import OPERATORS
from workbench.lowering.program import lower

FILTER = np.random.default_rng(0).normal(size=(4, 3, 2, 3)).astype("f4")
# An operator, its constant inputs after the image, and its attributes.
NODES = [
    ("Conv", [FILTER], {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    ("Conv", [FILTER], {"auto_pad": "SAME_LOWER"}),
    ("Conv", [FILTER], {"pads": [0, 1, 2, 0], "dilations": [2, 1]}),
    ("ConvTranspose", [FILTER.transpose(1, 0, 2, 3)], {"strides": [2, 2]}),
    ("MaxPool", [], {"kernel_shape": [2, 2], "pads": [0, 0, 1, 1]}),
    ("MaxPool", [], {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
    ("AveragePool", [], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
    ("AveragePool", [], {"kernel_shape": [2, 2], "pads": [0, 0, 1, 1]}),
    ("Resize", [None, np.float32([1, 1, 2, 2])], {}),
    ("Resize", [None, None, np.int64([1, 3, 11, 5])], {"mode": "linear"}),
    ("Pad", [np.int64([0, 0, 1, 2, 0, 0, 0, 1]), np.float32(3)], {}),
    ("Pad", [np.int64([0, 0, 1, 2, 0, 0, 0, 1])], {"mode": "edge"}),
    ("Slice", [np.int64([-1]), np.int64([-99]), np.int64([1]), np.int64([-1])], {}),
    ("Slice", [np.int64([1, 0]), np.int64([2**62, -1]), np.int64([2, -1]), np.int64([2, 1])], {}),
    ("Gather", [np.int64([[0, -1]])], {"axis": 2}),
    ("Gather", [np.int64(-2)], {"axis": -1}),
    ("Unsqueeze", [np.int64([-1, 1])], {}),
    ("Reshape", [np.int64([0, 0, -1])], {}),
    ("ReduceMean", [], {"axes": [2, 3], "keepdims": 0}),
    ("ReduceSum", [np.int64([1])], {}),
    ("Clip", [None, np.float32(0.5)], {}),
    ("HardSigmoid", [], {}),
    ("PRelu", [np.float32([[[0.1]], [[0.2]], [[0.3]]])], {}),
    ("GlobalAveragePool", [], {}),
    ("Flatten", [], {"axis": 2}),
]


def one_node(kind, constants, attributes, opset=17, dtype=np.float32, outputs=1):
    """Without a `dtype`, the node has no input but its constants."""
    names = ["" if each is None else f"c{position}" for position, each in enumerate(constants)]
    tensors = [
        numpy_helper.from_array(np.array(each), name) for each, name in zip(constants, names, strict=True) if name
    ]
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)
    results = [f"y{position}" for position in range(outputs)]
    node = helper.make_node(kind, ["x", *names] if dtype else names, results, **attributes)
    graph = helper.make_graph([node], "g", [x], [onnx.ValueInfoProto(name=name) for name in results], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def reference(model, x):
    return session_of(model.SerializeToString()).run(None, {"x": x})


def is_converted(model, x, expected):
    """If it is, it is right. It is converted on a blank example, which hides every fault."""
    try:
        module = OnnxModule(model, [torch.from_numpy(np.ones_like(x))])
    except UnsupportedError:
        return False
    for found, wanted in zip(module(torch.from_numpy(x)), expected, strict=True):
        assert (found.shape, found.numpy().dtype.kind) == (wanted.shape, wanted.dtype.kind), model.graph
        np.testing.assert_allclose(found.numpy(), wanted, 1e-4, 1e-4, err_msg=str(model.graph))
    return True


def noise(*shape):
    return np.asarray(np.random.default_rng(0).normal(size=shape), "f4")


@pytest.mark.parametrize("node", NODES, ids=[node[0] for node in NODES])
def test_an_operator_gives_onnx_runtimes_result(node):
    model, x = one_node(*node), noise(1, 3, 8, 7)
    assert is_converted(model, x, reference(model, x))


def to(*sides):
    return [None, None, np.int64([1, 2, *sides])]


FRAME = "coordinate_transformation_mode"
KEEPING = {"mode": "linear", "axes": [2, 3], "keep_aspect_ratio_policy": "not_larger"}
CORNERS = {  # each with whether it is converted
    "cubic_coeff_a": (False, "Resize", to(20, 40), {"mode": "cubic", "cubic_coeff_a": -0.5}, 19),
    "exclude_outside": (False, "Resize", to(20, 40), {"mode": "cubic", "exclude_outside": 1}, 19),
    "keep_aspect_ratio_policy": (False, "Resize", [None, None, np.int64([20, 20])], KEEPING, 19),
    "tf_half_pixel_for_nn": (False, "Resize", to(26, 52), {FRAME: "tf_half_pixel_for_nn"}, 13),
    "to a length of 1": (False, "Resize", to(1, 40), {"mode": "linear", FRAME: "pytorch_half_pixel"}, 19),
    "nearest by sizes": (True, "Resize", to(25, 44), {FRAME: "asymmetric", "nearest_mode": "floor"}, 19),
    "ceil_mode": (
        False,
        "MaxPool",
        [],
        {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [0, 0, 1, 1], "ceil_mode": 1},
    ),
    "select_last_index": (False, "ArgMax", [], {"axis": 3, "select_last_index": 1}),
    "backwards from before the start": (True, "Slice", [np.int64([each]) for each in (-99, -999, 3, -1)], {}),
}


@pytest.mark.parametrize("name", CORNERS)
def test_a_corner_in_which_pytorch_differs_is_right_or_refused(name):
    converts, *node = CORNERS[name]
    model, x = one_node(*node), noise(1, 2, 13, 26).round()
    assert is_converted(model, x, reference(model, x)) == converts


def test_a_form_that_is_not_known_is_named():
    model = one_node("Resize", [None, np.float32([1, 1, 1.5, 1.5])], {"nearest_mode": "ceil"})
    with pytest.raises(UnsupportedError, match="form of Resize with nearest_mode=ceil"):
        OnnxModule(model, [torch.rand(1, 3, 4, 4)])


def test_xor_reaches_executorch():
    mask, x = noise(3, 4).T.copy() > 0, torch.from_numpy(noise(4, 3) > 0)
    module = OnnxModule(one_node("Xor", [mask], {}, dtype=bool), [x])
    [found] = run(lower({"forward": (module, (x,))}, "tuned").buffer, [x])
    np.testing.assert_array_equal(found, x.numpy() ^ mask)


WORDS = {
    "approximate": ["tanh"],
    "auto_pad": ["SAME_UPPER", "SAME_LOWER", "VALID"],
    FRAME: ["asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric", "tf_half_pixel_for_nn"],
    "equation": ["abcd->dcba", "...d->..."],
    "keep_aspect_ratio_policy": ["not_larger", "not_smaller"],
    "mode": ["nearest", "linear", "bilinear", "cubic", "edge", "reflect", "wrap"],
    "nearest_mode": ["floor", "ceil", "round_prefer_ceil"],
    "padding_mode": ["border", "reflection"],
    "reduction": ["add", "max"],
}


def drawn_attributes(schema, draw):
    """From ONNX's own list, so that it holds those that the converter has never heard of."""
    lists = {"pads": (range(3), 4), "output_padding": (range(2), 2), "output_shape": (range(6, 14), 2)}
    for name, attribute in schema.attributes.items():
        values, count = lists.get(name, (range(1, 4), 2))
        options = {
            "INT": {"to": [1, 6, 7, 9], "group": [1, 2]}.get(name, [0, 1, 1, 2, -1]),
            "FLOAT": [-0.5, 0.3, 2.0],
            "STRING": WORDS.get(name, ["other"]),
            "INTS": [[2, 3], [-1], [0, 2, 3, 1]] if name in ("axes", "perm") else [draw.choices(values, k=count)],
            "TENSOR": [numpy_helper.from_array(np.int32([3]))],
        }
        if attribute.required or draw.random() < 0.35:
            yield name, draw.choice(options[attribute.type.name])


def drawn_inputs(kind, draw):
    """The first, which is variable unless it is None, and the others."""

    def whole(values, count):
        return np.int64(draw.choices(values, k=count))

    dtype = draw.choice(["f4", "f4", "f4", "i4", "i8", "bool"])
    x, other = (noise(1, 2, 6, 7) * 3).astype(dtype), (abs(noise(7)) * 3 + 1).astype(dtype) * draw.choice([1, -1])
    ends, other = [-(2**63), -99, -3, -1, 0, 2, 5, 99, 2**63 - 1], other.astype(dtype)
    scales = np.float32([1, 1, *draw.choices([0.5, 0.7, 1, 1.1, 1.5, 2, 3], k=2)])
    special = {
        "ArgMax": [x.round() if dtype == "f4" else x],
        "BatchNormalization": [x, noise(2), noise(2), noise(2), abs(noise(2))],
        "Clip": [x, *draw.sample([None, other[0], other[1]], 2)],
        "Concat": [x, x],
        "ConstantOfShape": [None, whole([1, 2], 2)],
        "Conv": [x, noise(2, draw.choice([1, 2]), 3, 2), noise(2)],
        "ConvTranspose": [x, noise(2, 2, 3, 2)],
        "Expand": [x, np.int64([2, 3, 1, 1, 7])],
        "Gather": [x, draw.choice([np.int64(-1), whole([0, -1], 3)])],
        "GatherElements": [x, whole([0, 0, 0, -1], 4).reshape(1, 1, 2, 2)],
        "GatherND": [x, whole([0, -1], 4).reshape(1, 2, 2)],
        "Gemm": [noise(3, 3), noise(3, 3) + 1, noise(3)],
        "GridSample": [x, noise(1, 4, 5, 2)],
        "InstanceNormalization": [x, noise(2), noise(2)],
        "Not": [x > 0],
        "Pad": [x, np.insert(whole(range(-1, 4), 4), [0, 0, 2, 2], 0), draw.choice([None, other[0]])],
        "Pow": [x, draw.choice([np.float32(2), np.int64(3), np.float64([2])])],
        "Range": [None, *other[:3]],
        "Reshape": [x, np.int64([0, -1, draw.choice([0, 7])])],
        "Resize": [x, *draw.choice([[None, scales], to(*whole(range(1, 20), 2)), [None, None, whole([5, 12], 2)]])],
        "ScatterND": [x, np.int64([[0, -1, 2]]), other[None]],
        "Slice": [x, whole(ends, 1), whole(ends, 1), whole([2, -1], 1), whole([-2, -1, 1, 2], 1)],
        "Split": [x, *draw.choice([[], [np.int64([2, 4])]])],
        "Squeeze": [x, *draw.choice([[], [np.int64([])], [np.int64([-4])]])],
        "Tile": [x, whole([1, 2], 4)],
        "TopK": [noise(2, 6, 7), np.int64([2])],
        "Unsqueeze": [x, np.int64(draw.sample(range(-2, 3), 2))],
        "Where": [x, noise(7), noise(1)],
    }
    if kind.startswith("Reduce"):
        return [x.clip(-2, 2) if dtype != "bool" else x, *draw.choice([[], [np.int64([])], [np.int64([-1, 1])]])]
    return special.get(kind) or [x, other][: max(onnx.defs.get_schema(kind).min_input, draw.choice([1, 2]))]


@pytest.mark.parametrize("kind", OPERATORS)
def test_any_form_that_onnx_runtime_runs_is_right_or_refused(kind):
    draw, outcomes = random.Random(kind), Counter()
    for _ in range(40 + 20 * len(onnx.defs.get_schema(kind).attributes)):
        opset = draw.choice([each for each in (13, 18, 20) if onnx.defs.has(kind, each)])
        attributes = dict(drawn_attributes(onnx.defs.get_schema(kind, opset), draw))
        first, *constants = drawn_inputs(kind, draw)
        if attributes.get("sorted", 1) != 1:  # Any order is right then.
            continue
        x, outputs = noise(1) if first is None else first, 2 if kind in ("Split", "TopK") else 1
        model = one_node(kind, constants, attributes, opset, None if first is None else x.dtype.name, outputs)
        model.graph.input[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(x.dtype)
        try:
            expected = reference(model, x)
        except Exception:  # no valid node
            continue
        outcomes[is_converted(model, x, expected)] += 1
    assert outcomes[True]
