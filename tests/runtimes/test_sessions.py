import numpy as np
import psutil
import pytest
import torch

from tests.tiny import Blobs, opened, session_of, to_pte
from workbench.device.schema.artifact import TensorSpec
from workbench.device.schema.manifest import Manifest
from workbench.device.system.errors import InputError
from workbench.models.exported_files import artifact_of
from workbench.models.signature import read_signatures
from workbench.runtimes import RUNTIMES
from workbench.runtimes.protocol import OUTSIDE, conform


@pytest.fixture(params=["onnxruntime", "openvino", "executorch"])
def runtime(request):
    return request.param


@pytest.fixture
def artifact(runtime, blobs_onnx, blobs_pte):
    return opened(blobs_pte if runtime == "executorch" else blobs_onnx)


def image(seed):
    return np.random.default_rng(seed).random((1, 3, 64, 64), np.float32)


def assert_eager(outputs, inputs):
    for output, expected in zip(outputs, Blobs()(torch.tensor(inputs)), strict=True):
        np.testing.assert_allclose(output, expected.detach(), atol=1e-4)


def any_pte(path):
    return artifact_of(path, read_signatures(path)[0], Manifest(size=1, decoder="sigmoid"), [])


def test_a_later_call_leaves_earlier_outputs_alone(artifact, runtime):
    session = session_of(artifact, runtime)
    first, second = session.run([image(0)]), session.run([image(1)])
    assert_eager(first, image(0))
    assert_eager(second, image(1))


def test_channels_last_doubles_give_the_same_answer(artifact, runtime):
    awkward = np.ascontiguousarray(image(0).transpose(0, 2, 3, 1), np.float64).transpose(0, 3, 1, 2)
    assert_eager(session_of(artifact, runtime).run([awkward]), image(0))


@pytest.mark.parametrize("threads", [1, 2])
def test_threads_are_read_back(artifact, runtime, threads):
    if runtime == "onnxruntime":  # which reports none, so its pool is counted: all but the caller's own thread
        session_of(artifact, runtime)
        before = {thread.id for thread in psutil.Process().threads()}
        session = session_of(artifact, runtime, threads)
        assert (len({thread.id for thread in psutil.Process().threads()} - before), session.threads) == (
            threads - 1,
            None,
        )
    else:
        assert session_of(artifact, runtime, threads).threads == threads


def test_openvino_pins_no_thread_to_a_core(blobs_onnx):
    compiled = session_of(opened(blobs_onnx), "openvino")._request.get_compiled_model()
    assert compiled.get_property("ENABLE_CPU_PINNING") is False


def test_a_profile_has_each_call(artifact, runtime):
    session = RUNTIMES[runtime].session_class()(artifact, 1, profiled=True)
    for seed in range(3):
        session.run([image(seed)])
    calls = session.operator_times()
    assert len(calls) == 3
    assert all(sum(operator.ms for operator in call) > 0 for call in calls)
    if runtime == "executorch":
        assert {operator.provider for operator in calls[0]} == {"XNNPACK", OUTSIDE}


def test_a_wrong_shape_names_the_input(artifact, runtime):
    with pytest.raises(InputError, match=r"\(1, 3, 64, 64\), but got the shape \(1, 3, 8, 8\)"):
        session_of(artifact, runtime).run([np.zeros((1, 3, 8, 8), np.float32)])


@pytest.mark.parametrize(("value", "dtype"), [(2**31, "int32"), (-1, "uint8"), (0.5, "uint8"), (1e6, "float16")])
def test_narrowing_is_refused_and_never_wrapped(value, dtype):
    with pytest.raises(InputError, match=r"ids: .* cannot hold"):
        conform(np.array([1, value]), TensorSpec(name="ids", shape=(2,), dtype=dtype))


class Sums(torch.nn.Module):
    def forward(self, values, shift):
        return values.cumsum(0).cumsum(0).cumsum(0) + shift


@pytest.mark.parametrize("ours", [True, False], ids=["outside the arena", "in the arena"])
def test_inputs_survive_repeated_execution(tmp_path, ours):
    path, examples = tmp_path / "sums.pte", (torch.ones(4), torch.zeros(4, dtype=torch.int32))
    if ours:
        from workbench.lowering.program import lower

        path.write_bytes(lower({"forward": (Sums(), examples)}, "portable").buffer)
    else:
        to_pte(Sums(), path, *examples, delegate=False)
    session = session_of(any_pte(path))
    assert [(spec.name, spec.dtype) for spec in session.inputs] == [("input0", "float32"), ("input1", "int32")]
    assert session._inputs_in_arena != ours
    session.bind([np.ones(4), np.full(4, 100, np.int64)])
    for _ in range(3):
        session.rewind()
        session.execute()
        assert session.outputs()[0].tolist() == [101, 104, 110, 120]
