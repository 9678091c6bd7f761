"""A shipped row as a detector."""

from pathlib import Path
from typing import Any

import numpy as np

from workbench.device.detector import Detector, Prepared, named
from workbench.device.schema.accuracy import FALLBACK_THRESHOLD
from workbench.device.shipped.check import check_fault
from workbench.device.shipped.shipment import Shipment
from workbench.device.system.errors import InputError
from workbench.device.system.hardware import usable_cores
from workbench.device.system.progress import say
from workbench.device.system.storage import file_sha256
from workbench.processing.photos import AnyPhoto


class ShippedDetector:
    """Call it on a photo: a path, the bytes of a file, a Pillow image, or a (height, width, 3) array of RGB uint8."""

    def __init__(
        self, folder: Path, row: str | None = None, threshold: float | None = None, threads: int | None = None
    ) -> None:
        self._folder, self.row = folder, Shipment.of(folder).row(row)
        record, artifact = self.row.record, self.row.artifact(folder)
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"A threshold lies between 0 and 1, and {threshold} does not.")
        if threads is not None and threads < 1:
            raise InputError(f"At least one thread is needed, not {threads}.")
        if not artifact.is_intact(file_sha256):
            raise InputError(f"{artifact.path} is not the file that was measured. Copy the folder again.")
        measured = record.accuracy and record.accuracy.threshold
        if not artifact.manifest.trained:
            say("These weights are untrained, and for timing only: their detections mean nothing.")
        elif threshold is None and not measured:
            say(f"This row has no measured threshold, so {FALLBACK_THRESHOLD} is used.")
        self.threshold = threshold if threshold is not None else measured.value if measured else FALLBACK_THRESHOLD
        self._by_slot = self.row.thresholds if threshold is None else {}
        self.thresholds = {artifact.manifest.classes[slot]: value for slot, value in self._by_slot.items()}
        self.threshold = min(self._by_slot.values(), default=self.threshold)
        threads = threads or min(record.threads, usable_cores())
        self._detector = Detector.load(artifact, record.runtime, threads, record.exif)

    def prepare(self, photo: AnyPhoto) -> Prepared:
        """The work before the model, which another thread can do for the next photo. Call the detector on it."""
        return self._detector.prepare(photo)

    def __call__(self, photo: AnyPhoto | Prepared) -> list[dict[str, Any]]:
        """Best first: `category`, `bbox` as x, y, width and height in the photo's pixels, and `score`."""
        found = self._detector(photo, self.threshold)
        if self._by_slot:
            found = found[found.scores >= np.array([self._by_slot.get(slot, 0) for slot in found.classes.tolist()])]
        return list(named(found, self._detector.manifest))

    def check(self) -> str | None:
        """None if this machine computes the same on the folder's synthetic photo, or else what differs."""
        return check_fault(self._folder, self.row, self._detector)
