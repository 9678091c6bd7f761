"""A shipped row as a detector."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from workbench.processing.decoders import postprocess
from workbench.processing.inputs import preprocess
from workbench.processing.photos import read_photo
from workbench.runtimes import RUNTIMES
from workbench.shipping.check import check_fault
from workbench.shipping.shipment import Shipment
from workbench.system.errors import InputError
from workbench.system.host import usable_cores
from workbench.system.progress import say

FALLBACK_THRESHOLD = 0.5


class ShippedDetector:
    """Call it on a photo: a path, the bytes of a file, or a (height, width, 3) array of RGB uint8."""

    def __init__(
        self, folder: Path, row: str | None = None, threshold: float | None = None, threads: int | None = None
    ) -> None:
        self._folder, self.row = folder, Shipment.of(folder).row(row)
        record, artifact = self.row.record, self.row.artifact(folder)
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"A threshold lies between 0 and 1, and {threshold} does not.")
        if threads is not None and threads < 1:
            raise InputError(f"At least one thread is needed, not {threads}.")
        if not artifact.is_intact():
            raise InputError(f"{artifact.path} is not the file that was measured. Copy the folder again.")
        measured = record.accuracy and record.accuracy.threshold
        if not artifact.manifest.trained:
            say("These weights are untrained, and for timing only: their detections mean nothing.")
        elif threshold is None and not measured:
            say(f"This row has no measured threshold, so {FALLBACK_THRESHOLD} is used.")
        self.threshold = threshold if threshold is not None else measured.value if measured else FALLBACK_THRESHOLD
        self._manifest = artifact.manifest
        self._session = RUNTIMES[record.runtime].session_class()(
            artifact, threads or min(record.threads, usable_cores())
        )

    def __call__(self, photo: str | os.PathLike[str] | bytes | np.ndarray) -> list[dict[str, Any]]:
        """Best first: `category`, `bbox` as x, y, width and height in the photo's pixels, and `score`."""
        if not isinstance(photo, np.ndarray):
            photo = read_photo(photo if isinstance(photo, bytes) else Path(photo), self.row.record.exif)
        if photo.dtype != np.uint8 or photo.ndim != 3 or photo.shape[2] != 3:
            raise InputError(f"A photo is (height, width, 3) RGB uint8, and this is {photo.shape} {photo.dtype}.")
        outputs = self._session.run(preprocess(photo, self._manifest))
        found, names = (
            postprocess(outputs, photo.shape[:2], self._manifest).above(self.threshold),
            self._manifest.classes,
        )
        return [
            {"category": names.get(slot, str(slot)), "bbox": box, "score": score}
            for box, score, slot in zip(
                found.boxes.tolist(), found.scores.tolist(), found.classes.tolist(), strict=True
            )
            if slot in names or not names  # the other slots are padding or background
        ]

    def check(self) -> str | None:
        """None if this machine computes the same on the folder's synthetic photo, or else what differs."""
        return check_fault(self._folder, self.row, self._session)
