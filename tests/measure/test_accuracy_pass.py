from pathlib import Path

from workbench.datasets.dataset import open_dataset
from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.manifest import Manifest
from workbench.device.system.host import describe_host
from workbench.measure.score import AccuracyPass


def test_detections_are_not_shared_between_runtimes_or_versions_of_opencv(content, save):
    manifest = Manifest(size=32, decoder="sigmoid", classes=["dog"])
    artifact = ArtifactFile(sha256="", size_bytes=0, manifest=manifest, path=Path("model.pte"))
    dataset, host = open_dataset(save(content)), describe_host()
    other_opencv = host.model_copy(update={"versions": host.versions | {"opencv-python-headless": "0"}})
    cases = [("executorch", host), ("executorch", host), ("executorch-stock", host), ("executorch", other_opencv)]
    first, again, *others = (AccuracyPass(artifact, name, [on], dataset, {}).detections_key for name, on in cases)
    assert first == again
    assert first not in others
