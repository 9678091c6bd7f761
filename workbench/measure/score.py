"""`score`: a row with its accuracy, or with the reason why there is none.

Its cache has two levels: each photo's detections, so that more photos cost only the new ones, and what they score.
"""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from workbench.datasets.dataset import Dataset
from workbench.device.schema.accuracy import Accuracy
from workbench.device.schema.row import Row
from workbench.device.system.storage import cache_dir, key_of, read_checked, replacing, write_text
from workbench.device.timing.machines import ROW_ERRORS, Machines
from workbench.measure.accuracy_pass import AccuracyPass, peers
from workbench.measure.gallery import gallery_path, read_gallery


def score(
    rows: Sequence[Row],
    photos: Dataset,
    machines: Machines,
    class_map: Mapping[str, str],
    time_limit: float,
    gallery_to: Path | None = None,
) -> Iterator[Row]:
    """In their order. `gallery_to` is a results folder, which gets the detections that a report draws."""

    def scored(row: Row) -> Row:
        if not (row.ok and row.file and row.file.manifest.trained):
            return row
        try:
            job = AccuracyPass(row.file, row.runtime, peers(row.host, machines.hosts, row.precision), photos, class_map)
            places = [str(photo.path) for photo in photos.photos]  # which the gallery names
            kept = cache_dir() / "detections" / key_of(job.key, places)
            accuracy = read_checked(Accuracy, kept / "accuracy.json")
            if accuracy is None or read_gallery(kept, job.key) is None:
                detections = job.detections(machines, f"{row.model} on {row.runtime}, {row.precision}", time_limit)
                accuracy = job.score(detections, kept)
                write_text(kept / "accuracy.json", accuracy.model_dump_json())
            row.file.verify()
            if gallery_to:
                with replacing(gallery_path(gallery_to, job.key)) as scratch:
                    shutil.copyfile(gallery_path(kept, job.key), scratch)
        except ROW_ERRORS as error:
            return row.failing("accuracy", error)
        return row.having(accuracy=accuracy)

    return machines.map(scored, rows)
