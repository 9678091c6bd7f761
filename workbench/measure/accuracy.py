"""The accuracy pass: run an artifact over a dataset, and score what it finds."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from workbench.coco import bootstrap, scores
from workbench.coco.classes import ClassMatch, match_classes
from workbench.coco.dataset import Dataset
from workbench.measure.detections import open_store
from workbench.measure.gallery import save_gallery
from workbench.measure.jobs import Shot
from workbench.measure.machines import Machines
from workbench.runtimes import RUNTIMES
from workbench.schema.artifact import ArtifactFile
from workbench.schema.record import Accuracy
from workbench.system.host import Host, library_versions, using_host
from workbench.system.storage import key_of, source_key

# A decoder that is handed boxes gets hundreds of faint ones, unless the file drops them.
SUSPECT_LOWEST_SCORE = 0.1
SUSPECT_AP = 1


def match_model(classes: Mapping[int, str], dataset: Dataset, class_map: Mapping[str, str]) -> ClassMatch:
    """One mapping serves all the models of a sweep, so each takes the entries for its own classes."""
    own = {source: target for source, target in class_map.items() if has_class(classes, source)}
    return match_classes(classes, dataset.classes, own)


def has_class(classes: Mapping[int, str], name: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(match_classes(classes, [name], {}))
    return False


def peers(host: Host, hosts: Sequence[Host], precision: str) -> list[Host]:
    """The hosts that may share a row's photos: those with the same software and, for int8, the same kernels."""
    return [
        other for other in hosts if other.versions == host.versions and (precision != "int8" or other.cpu == host.cpu)
    ]


@dataclass
class AccuracyPass:
    artifact: ArtifactFile
    runtime: str
    hosts: Sequence[Host]  # any of which may do any photo
    dataset: Dataset
    classes: ClassMatch
    inference_seconds: float = 0

    @property
    def detections_key(self) -> str:
        libraries = (RUNTIMES[self.runtime].library, "torch", "torchvision", "pillow")
        machines = sorted({(host.cpu.kind, *(host.versions[name] for name in libraries)) for host in self.hosts})
        program = (self.artifact.sha256, self.artifact.method, self.artifact.manifest.processing())
        code = source_key("processing/*", f"runtimes/{libraries[0]}")
        return key_of(program, libraries, machines, self.dataset.exif, code)

    @property
    def key(self) -> str:
        data = (self.dataset.key, self.dataset.description, self.dataset.notes)
        scoring = (library_versions()["pycocotools"], source_key("coco/scores", "coco/bootstrap"))
        return key_of(self.detections_key, data, asdict(self.classes), scoring)

    def detections(self, machines: Machines, label: str, time_limit: float) -> list[np.ndarray]:
        """For each photo, with the model's own class slots."""
        photos = self.dataset.photos
        with open_store(self.detections_key) as store:
            if new := [photo for photo in photos if store.get(photo) is None]:
                shots = [Shot(photo.path, photo.sha256, self.dataset.exif) for photo in new]
                found = machines.detect(self.hosts, self.artifact, self.runtime, shots, time_limit)
                done = len(photos) - len(new)
                for position, boxes, seconds in tqdm(
                    found, label, len(photos), initial=done, unit="image", mininterval=1
                ):
                    store.put(new[position], boxes)
                    self.inference_seconds += seconds
            return [store.get(photo) for photo in photos]  # type: ignore[misc]

    def score(self, detections: list[np.ndarray], folder: Path) -> Accuracy:
        lowest = min((float(boxes[:, 4].min()) for boxes in detections if len(boxes)), default=0)
        detections = [self._in_dataset_classes(boxes) for boxes in detections]
        with using_host(alone=False):
            evaluation = scores.evaluate(self.dataset, detections)
            resamples = bootstrap.resample(evaluation.matches)
        save_gallery(folder, self.key, self.dataset, detections)
        warnings = []
        if lowest >= SUSPECT_LOWEST_SCORE and self.artifact.manifest.decoder not in ("softmax", "sigmoid"):
            warnings.append(f"No detection scores below {lowest:.2f}: a confidence threshold seems to be baked in.")
        if (ap := evaluation.metrics["ap"]) is not None and ap < SUSPECT_AP:
            warnings.append("AP has collapsed to near zero. Check the weights, the manifest and the class names.")
        return Accuracy(
            key=self.key,
            data=self.dataset.description,
            images=len(self.dataset.photos),
            metrics=evaluation.metrics,
            by_class=evaluation.by_class,
            resamples=resamples,
            unmatched_model_classes=self.classes.unmatched_model,
            unmatched_data_classes=self.classes.unmatched_data,
            notes=self.dataset.notes,
            warnings=warnings,
        )

    def _in_dataset_classes(self, boxes: np.ndarray) -> np.ndarray:
        indices = np.array([self.classes.index.get(slot, -1) for slot in boxes[:, 5].astype(int).tolist()], np.float32)
        return np.column_stack([boxes[:, :5], indices])[indices >= 0]
