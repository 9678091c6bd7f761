"""Whether a file, on its runtime, computes what its source does."""

from collections.abc import Sequence

import numpy as np

from workbench.device.detector import Detector, Prepared
from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.manifest import Manifest
from workbench.device.schema.notice import Kind, Notice
from workbench.device.schema.precision import PRECISIONS
from workbench.device.system.errors import UnavailableError
from workbench.processing.boxes import Detections
from workbench.processing.photos import PhotoFile
from workbench.scoring.agreement import count_pairs, overlaps, share_reproduced

MIN_REPRODUCED = 0.9
CHECKED_DETECTIONS = 10


class MismatchError(RuntimeError):
    """A float file does not compute what its source does."""


def decoded(outputs: Sequence[np.ndarray], photo: Prepared, manifest: Manifest) -> Detections:
    return Detector(manifest, lambda inputs: outputs)(photo)


def check(
    artifact: ArtifactFile, runtime: str, photo: Prepared, expected: Sequence[np.ndarray], source: str
) -> list[Notice]:
    """Raise if a float file differs from `source`, which gave `expected`. A reduced precision gets only a notice."""
    manifest = artifact.manifest
    try:
        outputs = Detector.load(artifact, runtime, 1).run(photo.inputs)
    except UnavailableError:
        return [Notice(Kind.OTHER, f"The file was not checked against {source}, because its backend was missing.")]
    wanted, found = (decoded(arrays, photo, manifest) for arrays in (expected, outputs))
    if PRECISIONS[manifest.precision].reduced:
        best = wanted[:CHECKED_DETECTIONS]
        lost = manifest.trained and count_pairs(overlaps(best, found) >= 0.5) < len(best) / 2
        text = f"In {manifest.precision} it misses most of the best detections that {source} gives on the check photo."
        return [Notice(Kind.UNSURE_AP, text)] if lost else []
    close = [output.shape for output in outputs] == [output.shape for output in expected] and all(
        np.allclose(output, reference, rtol=1e-3, atol=1e-3)
        for output, reference in zip(outputs, expected, strict=True)
    )
    if not close and (share := share_reproduced(wanted, found)) < MIN_REPRODUCED:
        raise MismatchError(
            f"On {runtime} it differs from {source}: it finds {share:.0%} of its detections on a photo."
        )
    return []


def check_against_onnxruntime(
    artifact: ArtifactFile, runtime: str, photos: Sequence[PhotoFile] | np.ndarray
) -> list[Notice]:
    """For another runtime that reads the same ONNX file."""
    photo = photos if isinstance(photos, np.ndarray) else photos[0].pixels()
    try:
        reference = Detector.load(artifact, "onnxruntime", 1)
        expected = reference.run((prepared := reference.prepare(photo)).inputs)
    except Exception:  # of the runtime's own kinds
        return [Notice(Kind.OTHER, "The file was not checked against ONNX Runtime, which cannot run it.")]
    try:
        return check(artifact, runtime, prepared, expected, "ONNX Runtime")
    except MismatchError as error:
        raise UnavailableError(f"{error} Use onnxruntime, or export the file with another opset.") from None
