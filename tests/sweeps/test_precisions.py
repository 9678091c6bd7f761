"""bf16 and int8 as rows, for a module and for a user's own file."""

import shutil

import onnx
import pytest
import torch
from PIL import Image

import workbench as wb
from tests.tiny import QUICK, Blobs, blobs_file, manifest, write_dataset
from workbench.analysis.frame import record_of


class Fragile(Blobs):
    """`mix` is harmless in int8. `cancel` takes the small difference of large numbers, and is ruined."""

    def __init__(self):
        super().__init__()
        self.mix, self.cancel = torch.nn.Conv2d(33, 32, 1, bias=False), torch.nn.Conv2d(32, 32, 1, bias=False)
        with torch.no_grad():
            self.mix.weight.copy_(torch.eye(32, 33)[..., None, None])
            weight = torch.eye(32)
            weight[:3, 3:6], weight[:3, 6:9] = 1000 * torch.eye(3), -1000 * torch.eye(3)
            self.cancel.weight.copy_(weight[..., None, None])

    def forward(self, image):
        mixed = self.mix(image.repeat(1, 11, 1, 1)).abs()  # across which the channels cannot be rescaled
        return super().forward(self.cancel(mixed)[:, :3])


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    """Other photos than the scored ones, with no labels."""
    folder = write_dataset(tmp_path_factory.mktemp("calibration"), 24)
    (folder / "annotations.json").unlink()
    for path in folder.iterdir():
        Image.open(path).transpose(Image.Transpose.ROTATE_180).save(path)
    return folder


@pytest.fixture
def asked(blobs_data, calibration, tmp_path):
    return QUICK | {"data": blobs_data, "calibration": calibration, "out": tmp_path / "out", "max_ap_loss": 5}


def notes_of(row):
    return record_of(row).artifact.manifest.export


def test_each_runtime_leaves_the_harmful_layer_in_float_and_the_scored_photos_have_no_say(asked, tmp_path, monkeypatch):
    asked |= {"models": wb.Model("fragile", Fragile(), manifest()), "runtimes": "onnxruntime,executorch,openvino"}
    rows = wb.sweep(**asked, precisions="fp32,int8").query("precision == 'int8'")
    assert rows.status.tolist() == ["ok"] * 3
    for row in rows.itertuples():
        in_float = " ".join(notes_of(row)["float_layers"])
        assert ("cancel" in in_float, "mix" in in_float) == (True, False)
        assert notes_of(row)["judged_by"] == "float detections"
        assert row.ap_loss_low <= row.ap_loss <= min(5, row.ap_loss_high)
    monkeypatch.delattr("workbench.export.make.export_all")
    other = wb.sweep(
        **asked | {"data": write_dataset(tmp_path / "other", 3), "runtimes": "openvino"}, precisions="int8"
    )
    assert other.artifact_sha256[0] == rows.artifact_sha256.iloc[-1]


def test_a_users_file_is_quantised_and_left_as_it_was(asked, tmp_path):
    first, pte = (blobs_file(tmp_path / "mine" / name) for name in ("a.onnx", "a.pte"))
    before = {path: path.read_bytes() for path in first.parent.iterdir()}
    runs = wb.sweep(f"{first}+{pte}", runtimes="onnxruntime,executorch", precisions="fp32,int8", **asked)
    rows = runs.set_index(["runtime", "precision"])
    assert {path: path.read_bytes() for path in first.parent.iterdir()} == before
    assert rows.ap["onnxruntime", "int8"] > rows.ap["onnxruntime", "fp32"] - 5
    assert not rows.stale.any()
    assert rows.status["executorch", "int8"] == "unavailable"
    assert "cannot be converted" in rows.cause["executorch", "int8"]

    quantised = shutil.copy(rows.file["onnxruntime", "int8"], tmp_path / "q.onnx")
    wb.Manifest(**manifest(layout="nhwc", scale=1)).save(tmp_path / "q.onnx.yaml")
    again, converted = wb.sweep(quantised, precisions="int8", **asked).itertuples()
    assert (converted.status, "already int8" in converted.cause) == ("unavailable", True)
    assert (again.precision, again.artifact_sha256) == ("int8", rows.artifact_sha256["onnxruntime", "int8"])


def test_bf16_is_a_row_only_where_it_really_runs(asked, blobs_onnx):
    from workbench.runtimes.openvino import openvino

    runs = wb.sweep(blobs_onnx, runtimes="onnxruntime,openvino", precisions="fp32,bf16", strict=True, **asked)
    rows = runs.query("precision == 'bf16'").set_index("runtime")
    assert (rows.status["onnxruntime"], "only on openvino" in rows.cause["onnxruntime"]) == ("unavailable", True)
    if "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        assert (rows.status["openvino"], rows.artifact_sha256["openvino"]) == ("ok", runs.artifact_sha256[0])
    else:
        assert (rows.status["openvino"], "no bf16 instructions" in rows.cause["openvino"]) == ("unavailable", True)


def test_a_model_with_no_layer_says_that_it_has_nothing_to_quantise(asked, tmp_path):
    module = Blobs()
    module.paint = torch.nn.Identity()
    runs = wb.sweep(blobs_file(tmp_path / "a.onnx", module=module), runtimes="onnxruntime", precisions="int8", **asked)
    assert "no convolution or linear layer" in runs.query("precision == 'int8'").cause.item()


def test_calibration_needs_a_photo(asked, blobs_onnx, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(wb.InputError, match="empty"):
        wb.sweep(blobs_onnx, precisions="int8", **asked | {"calibration": tmp_path / "empty"})


def test_copies_of_one_photo_give_no_estimate(asked, blobs_onnx, calibration, tmp_path):
    (copies := tmp_path / "copies").mkdir()
    for number in range(50):
        shutil.copy(calibration / "0.png", copies / f"{number}.png")
    row = wb.sweep(blobs_onnx, runtimes="onnxruntime", precisions="int8", **asked | {"calibration": copies}).iloc[1]
    assert ("expected_ap_loss" in notes_of(row), "only 1 different photo" in row.warnings) == (False, True)


def test_halves_and_weights_behind_a_link_reach_every_reader(asked, tmp_path):
    class InHalves(Blobs):
        """As Ultralytics exports fp16: the inputs and outputs stay in fp32."""

        def forward(self, image):
            return [output.half().float() for output in super().forward(image.half().float())]

    path = blobs_file(tmp_path / "hub/a.onnx", module=InHalves())
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="a.data", size_threshold=0)
    for file in (path, path.with_name("a.data")):
        file.symlink_to(file.rename(tmp_path / f"blob{file.suffix}"))
    runs = wb.sweep(path, runtimes="onnxruntime,openvino", precisions="fp32,int8", **asked)
    assert (runs.cause.tolist(), runs.ap.min() > 80) == ([""] * 4, True)
