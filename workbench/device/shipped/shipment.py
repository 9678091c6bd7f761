"""What a shipped folder says of itself."""

from pathlib import Path

from pydantic import BaseModel

from workbench.device.schema.artifact import ArtifactFile, TensorSpec
from workbench.device.schema.row import Row
from workbench.device.system.errors import InputError, unknown
from workbench.device.system.storage import read_checked
from workbench.processing.decoders import NO_DECODER

INDEX = "shipment.json"


class ShippedRow(BaseModel):
    name: str
    file: str
    record: Row  # as measured, without the timed calls and the profile
    expected: list[TensorSpec]  # the check's outputs
    fps: float | None = None  # end to end, as the report gave it
    classes: dict[int, str] = {}  # the name under which each of the model's slots was scored
    thresholds: dict[int, float] = {}  # for each of the model's slots, if they were set for a precision or a recall

    def artifact(self, folder: Path) -> ArtifactFile:
        assert self.record.artifact is not None
        return ArtifactFile(**dict(self.record.artifact), path=folder / self.file).with_classes(self.classes)

    @property
    def only_for_timing(self) -> str | None:
        """Why, if it is."""
        manifest = self.artifact(Path()).manifest
        if manifest.decoder == NO_DECODER:
            return "no decoder reads its outputs, so it gives no detections"
        return None if manifest.trained else "the weights are untrained, and the detections mean nothing"


class Shipment(BaseModel):
    rows: list[ShippedRow]  # the first is the default
    files: dict[str, str]  # the hash of each that `ship` wrote

    @classmethod
    def of(cls, folder: Path) -> "Shipment":
        if (shipment := read_checked(cls, folder / INDEX)) is None:
            raise InputError(f"{folder / INDEX} is missing or damaged. Copy the folder again.")
        return shipment

    def row(self, name: str | None) -> ShippedRow:
        rows = {row.name: row for row in self.rows}
        if name is not None and name not in rows:
            raise unknown("row", name, rows)
        return rows[name] if name else self.rows[0]
