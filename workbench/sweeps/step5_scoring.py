"""Step 5: score each row, and save it."""

from workbench.datasets.dataset import Dataset
from workbench.device.schema.accuracy import Accuracy
from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.results_folder import ResultsFolder
from workbench.device.schema.row import Row
from workbench.device.system.progress import progress
from workbench.device.timing.machines import Machines
from workbench.measure.accuracy_pass import AccuracyPass, peers
from workbench.measure.gallery import read_gallery
from workbench.sweeps.machines_and_data import STAGE_SECONDS
from workbench.sweeps.row_in_progress import ROW_ERRORS, Pending, Rows, fail
from workbench.sweeps.settings import Settings

SECONDS_PER_IMAGE = 10


def score_rows(
    rows: Rows, settings: Settings, machines: Machines, dataset: Dataset | None, folder: ResultsFolder
) -> list[Row]:
    scored: dict[str, Accuracy] = {}

    def accuracy(record: Row, artifact: ArtifactFile) -> Accuracy | None:
        if not (dataset and artifact.manifest.trained):
            return None
        hosts = peers(record.host, machines.hosts, artifact.manifest.precision)
        job = AccuracyPass(artifact, record.runtime, hosts, dataset, settings.class_map)
        if read_gallery(folder.path, job.key):
            scored.update({old.accuracy.key: old.accuracy for old in folder.earlier(record) if old.accuracy})
        if job.key not in scored:
            limit = settings.time_limit or STAGE_SECONDS + SECONDS_PER_IMAGE * len(dataset.photos)
            detections = job.detections(machines, f"{record.model} on {record.runtime}, {record.precision}", limit)
            scored[job.key] = job.score(detections, folder.path)
        return scored[job.key]

    def finished(row: Pending) -> Row:
        try:
            row = row.having(accuracy=accuracy(*row))
            row.artifact.verify()  # latency and AP must come from the same bytes
        except ROW_ERRORS as error:
            return fail(row.having(accuracy=None).record, "accuracy", error, folder)
        return folder.save(row.record)

    steps = progress(rows, f"Scoring on {dataset.description}", unit="row") if dataset else rows
    records = [finished(row) if isinstance(row, Pending) else row for row in steps]
    return sorted(records, key=lambda record: record.position)
