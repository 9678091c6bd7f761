"""A real scheduler and two workers on loopback, each with a cache and a host name of its own."""

import pickle
import threading

import pytest

import workbench as wb
from tests.tiny import ON_ONNX_RUNTIME, opened, write_dataset
from workbench.measure.cluster import _packed, _portable
from workbench.measure.score import AccuracyPass
from workbench.processing.photos import PhotoFile


@pytest.fixture
def cluster(tmp_path):
    pytest.importorskip("distributed")
    from tests.loopback import dask_cluster

    with dask_cluster(tmp_path, ["left", "right"]) as running:
        yield running


def test_each_host_times_every_row_and_a_killed_worker_costs_no_accuracy(cluster, blobs_onnx, tmp_path, monkeypatch):
    data = write_dataset(tmp_path / "data", count=30)
    # Timed while both live. Scoring comes first, and a dead host times nothing.
    wb.sweep(blobs_onnx, data=data, images=1, cluster=cluster.address, out=tmp_path / "out", **ON_ONNX_RUNTIME)
    detections, killed = AccuracyPass.detections, []

    def with_a_kill(self, *arguments):
        threading.Thread(target=lambda: killed.append(cluster.kill_when_busy(0)), daemon=True).start()
        return detections(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(AccuracyPass, "detections", with_a_kill)
        runs = wb.sweep(blobs_onnx, data=data, cluster=cluster.address, out=tmp_path / "out", **ON_ONNX_RUNTIME)
    assert killed == [True]
    assert runs[["host", "status"]].to_numpy().tolist() == [["left", "ok"], ["right", "ok"]]
    assert runs.latency_ms.nunique() == 2
    for name in ("left", "right"):
        assert [path.parent.name for path in (tmp_path / name).rglob("*.onnx")] == [runs.artifact_sha256[0]]

    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "alone"))
    alone = wb.sweep(blobs_onnx, data=data, out=tmp_path / "local", **ON_ONNX_RUNTIME)
    assert runs.ap.tolist() == pytest.approx([alone.ap[0]] * 2)


def test_int8_accuracy_is_not_pooled_across_kinds_of_cpu():
    from tests.invented import host
    from workbench.measure.score import peers

    plain, twin, upgraded = host("a"), host("b"), host("c", onnxruntime="2.0")
    vnni = host("d").model_copy(update={"cpu": plain.cpu.model_copy(update={"features": ["avxvnni"]})})
    assert peers(plain, [plain, twin, upgraded, vnni], "fp32") == [plain, twin, vnni]
    assert peers(plain, [plain, twin, upgraded, vnni], "int8") == [plain, twin]


def test_what_is_sent_to_a_worker_holds_no_path_of_this_system(blobs_onnx, photo_path):
    sent = pickle.dumps([_packed(opened(blobs_onnx)), _portable(PhotoFile(photo_path, "", "apply"))])
    assert b"pathlib" not in sent
