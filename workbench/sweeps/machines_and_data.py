"""The machines and the photos that a sweep's steps share."""

from workbench.datasets.dataset import Dataset, open_dataset
from workbench.device.system.errors import InputError
from workbench.device.timing.machines import Machines, ThisMachine
from workbench.processing.photos import PhotoFile
from workbench.sweeps.settings import Settings

STAGE_SECONDS = 1800


def connect(settings: Settings) -> Machines:
    if not settings.cluster:
        return ThisMachine()
    try:
        from workbench.measure.cluster import Cluster
    except ModuleNotFoundError:
        raise InputError("`cluster` needs Dask: `pip install distributed`, or install the `cluster` extra.") from None
    return Cluster(settings.cluster)


def open_data(settings: Settings) -> Dataset:
    return open_dataset(
        settings.data, settings.images, seed=settings.seed, exif=settings.exif, max_detections=settings.max_detections
    )


def first_photo(dataset: Dataset | None = None) -> PhotoFile:
    dataset = dataset or open_dataset("sample", 1)
    return PhotoFile(dataset.photos[0].path, dataset.photos[0].sha256, dataset.exif)
