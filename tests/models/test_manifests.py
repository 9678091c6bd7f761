import shutil

import onnx
import pytest
import torch
from executorch.exir import to_edge
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tiny import Blobs, blobs_file, manifest, opened, to_pte
from workbench.device.schema.manifest import Manifest, manifest_path
from workbench.device.system.errors import InputError
from workbench.models.manifests import read_fields
from workbench.models.signature import read_signatures

words = st.sampled_from(["no", "007", "null", "~", "1e3", "0", "", " a", "2020-01-01", "=", "a\x85b"]) | st.text()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(words, max_size=3), st.none() | words, st.floats(1e-9, 1e9), st.booleans())
def test_a_saved_manifest_is_read_back_equal(tmp_path_factory, classes, name, scale, flag):
    notes = {"passes": {"winograd": 0}, "convolution": None, "float_layers": classes, "seconds": scale}
    fields = {"classes": classes, "name": name, "scale": scale, "nms": flag, "trained": flag, "export": notes}
    saved = Manifest(**manifest(**fields))
    saved.save(path := tmp_path_factory.getbasetemp() / "saved.yaml")
    assert Manifest(**read_fields(path)) == saved


def test_opening_a_file_changes_nothing_in_its_saved_manifest(blobs_onnx):
    assert opened(blobs_onnx).manifest == Manifest(**manifest())


@pytest.mark.parametrize("stated", ["int8", "fp16", "bf16"])
def test_a_manifest_cannot_relabel_a_float_file(tmp_path, blobs_onnx, stated):
    path = shutil.copy(blobs_onnx, tmp_path / "a.onnx")
    Manifest(**manifest(precision=stated)).save(manifest_path(path))
    artifact = opened(path)
    assert artifact.manifest.precision == "fp32"
    assert f"`precision: {stated}`, but the file is fp32" in artifact.warnings[0]


def test_a_float_file_that_was_shipped_to_run_in_bf16_stays_so(tmp_path, blobs_onnx):
    path = shutil.copy(blobs_onnx, tmp_path / "a.onnx")
    Manifest(**manifest(precision="bf16", export={"weights": "fp32"})).save(manifest_path(path))
    assert (opened(path).manifest.precision, opened(path).warnings) == ("bf16", [])


def test_bf16_weights_are_not_called_fp32(tmp_path, blobs_onnx):
    model = onnx.load(blobs_onnx)
    weight = next(tensor for tensor in model.graph.initializer if len(tensor.dims) == 4)
    name, numbers = weight.name, onnx.numpy_helper.to_array(weight).ravel().tolist()
    weight.CopyFrom(onnx.helper.make_tensor("narrow", onnx.TensorProto.BFLOAT16, list(weight.dims), numbers))
    model.graph.node.insert(0, onnx.helper.make_node("Cast", ["narrow"], [name], to=onnx.TensorProto.FLOAT))
    onnx.save(model, path := tmp_path / "a.onnx")
    Manifest(**manifest()).save(manifest_path(path))
    assert opened(path).manifest.precision == "bf16"


class Narrow(torch.nn.Linear):
    def forward(self, image):
        return super().forward(image.to(self.weight.dtype)).float()


@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_narrow_weights_in_a_pte(tmp_path, dtype, precision):
    path = to_pte(Narrow(8, 8, dtype=dtype), tmp_path / "a.pte", torch.rand(1, 3, 8, 8))
    assert read_signatures(path)[0].precision == precision


def test_the_manifest_of_an_only_method_is_found_under_either_name(tmp_path):
    program = torch.export.export(Blobs(), (torch.rand(1, 3, 64, 64),))
    (path := tmp_path / "a.pte").write_bytes(to_edge({"detect": program}).to_executorch().buffer)
    for name in (manifest_path(path, "detect"), manifest_path(path)):
        Manifest(**manifest(licence=name.name)).save(name)
        assert opened(path).manifest.licence == name.name
        name.unlink()


@pytest.mark.parametrize("suffix", ["yml", "YAML"])
def test_a_manifest_as_people_name_and_type_it(tmp_path, blobs_onnx, suffix):
    path = shutil.copy(blobs_onnx, tmp_path / "a.onnx")
    (written := tmp_path / f"a.onnx.{suffix}").write_text("decoder: Sigmoid\nclasses: [red, green, blue]")
    assert opened(path).manifest.decoder == "sigmoid"
    written.write_text("decoder:\xa0sigmoid\nclasses: [red, green, blue]", encoding="utf-8")
    with pytest.raises(InputError, match="no-break space"):
        opened(path)


@pytest.mark.parametrize(("bits", "precision"), [(4, "int4"), (8, "int8")])
def test_a_file_with_packed_weights_is_not_called_fp32(tmp_path, bits, precision):
    model = onnx.load(path := blobs_file(tmp_path / "a.onnx"))
    model.graph.node.append(onnx.helper.make_node("MatMulNBits", ["x", "w"], ["y"], domain="com.microsoft", bits=bits))
    onnx.save(model, path)
    assert opened(path).manifest.precision == precision
