"""Records with invented latencies and resamples, for testing what is said about them."""

import numpy as np

from workbench.device.schema.accuracy import Accuracy, Resamples
from workbench.device.schema.artifact import Artifact
from workbench.device.schema.latency import ProcessRun, Timing
from workbench.device.schema.manifest import Manifest
from workbench.device.schema.row import OperatorTotal, Row
from workbench.device.system.host import Cpu, Host
from workbench.device.system.storage import key_of
from workbench.scoring.scores import METRICS


def host(name="desk", **versions):
    cpu = Cpu(name="Some CPU", architecture="x86_64", features=["avx2"])
    versions = {"onnxruntime": "1.0", "executorch": "1.0"} | versions
    return Host(name=name, cpu=cpu, cores=2, memory_gb=8, system="Linux x86_64", versions=versions)


def timing(ms, *, noise=0.01, drift=1.0, session="one", seed=0, yardstick=1.0, processing=1.0):
    """`drift` (processes, rounds) is what the machine did to every row alike."""
    random = np.random.default_rng(seed)
    rounds = ms * np.broadcast_to(drift, (4, 5))[..., None] * np.exp(random.normal(0, noise, (4, 5, 2)))
    costs = {"threads": 2, "load_ms": 50, "first_call_ms": 2 * ms, "peak_memory_mb": 100 + ms, "import_memory_mb": 60}
    costs |= {"preprocess_ms": processing, "postprocess_ms": processing, "yardstick_ms": yardstick}
    return Timing(
        key="k", method=1, session=session, processes=[ProcessRun(rounds=r.tolist(), **costs) for r in rounds]
    )


def accuracy(ap, model, data="photos", classes=("cat", "dog")):
    """All rows share a spread of 3 points, and each model adds 0.5 of its own."""
    own = np.random.default_rng(int(key_of(model, length=6), 16))
    values = ap + np.random.default_rng(0).normal(0, 3, 200) + own.normal(0, 0.5, 200)
    resamples = Resamples(dataset_key=data, photos=50, labelled_photos=50, ap=ap, optimism=0, values=values.tolist())
    return Accuracy(
        key=key_of(model, ap, data),
        data=f"the first 50 of 5,000 images of {data}",
        images=50,
        metrics=dict.fromkeys(METRICS, ap),
        by_class={name: ap + own.normal(0, 5) for name in classes},
        resamples=resamples,
        unmatched_model_classes=[],
        unmatched_data_classes=[],
        notes=[],
    )


def record(model, ms, ap=None, runtime="onnxruntime", *, size=320, family="Net", data="photos", clock=(), **fields):
    manifest = Manifest(size=size, decoder="sigmoid", family=family, licence="MIT", trained=ap is not None)
    seed = int(key_of(model, runtime, str(fields), length=6), 16)
    fields = {"precision": "fp32", "threads": 2, "host": host(), "position": 0, "command": "workbench run"} | fields
    fields.setdefault("accuracy", None if ap is None else accuracy(ap, model, data))
    artifact = Artifact(sha256=key_of(model, runtime), size_bytes=int(ms * 1e6), manifest=manifest)
    measured = timing(ms, seed=seed, **dict(clock))
    return Row(model=model, runtime=runtime, artifact=artifact, timing=measured, measured_at="2026-01-01", **fields)


def profile(provider, **ms):
    return [OperatorTotal(operator=name, provider=provider, calls=1, ms=value) for name, value in ms.items()]


def saved(folder, *records):
    for position, each in enumerate(records):
        each.model_copy(update={"position": position}).save(folder)
    return folder


def assert_holds(read, stored):
    """Later formats may add fields, and may neither drop nor change one."""
    if isinstance(stored, dict):
        for name, value in stored.items():
            # Earlier formats stored the notices' texts a second time.
            assert_holds([text for _, text in read["notices"]] if name == "warnings" else read[name], value)
    elif isinstance(stored, list):
        for pair in zip(read, stored, strict=True):
            assert_holds(*pair)
    else:
        assert read == stored
