"""The photos from which int8 learns its ranges. None of them is scored."""

from collections.abc import Sequence

from workbench.datasets.dataset import Dataset, has_train_split, open_calibration
from workbench.device.system.errors import InputError
from workbench.device.system.progress import say_once
from workbench.export.make import NO_CALIBRATION, UNTRAINED_CALIBRATION_PHOTOS
from workbench.export.order import Order
from workbench.models.source import Source
from workbench.sweeps.settings import Settings


def calibration_for(orders: Sequence[Order], settings: Settings, dataset: Dataset | None) -> Dataset | None:
    if not (waiting := [order for order in orders if order.is_quantised]):
        return None
    if not any(order.gets_ap for order in waiting):
        return open_calibration(settings.calibration or "sample", UNTRAINED_CALIBRATION_PHOTOS, exif=settings.exif)
    scored = {photo.sha256 for photo in dataset.photos} if dataset else set()
    if settings.calibration:
        calibration = open_calibration(settings.calibration, exif=settings.exif)
        shared = [photo.path.name for photo in calibration.photos if photo.sha256 in scored]
        # A draw from a large set may meet a scored photo by chance. That one is left out.
        if shared and (calibration.total == len(calibration.photos) or 2 * len(shared) > len(calibration.photos)):
            raise InputError(
                f"{len(shared)} calibration photos, such as {shared[0]}, are also scored. Keep the two apart."
            )
        if shared:
            say_once(f"{len(shared)} calibration photos, such as {shared[0]}, are also scored, and are left out.")
        return _distinct(calibration, scored)
    has_train = (dataset or "data" in settings.model_fields_set) and has_train_split(settings.data)
    if has_train and (train := _distinct(open_calibration(settings.data, exif=settings.exif), scored)).photos:
        return train
    if any(isinstance(order.source, Source) for order in waiting):
        raise InputError(NO_CALIBRATION)
    return None  # The user's own file still runs as it is.


def _distinct(calibration: Dataset, scored: set[str]) -> Dataset:
    """Without copies, which would pass for evidence, and without the photos that are scored."""
    first = {photo.sha256: index for index, photo in reversed(list(enumerate(calibration.photos)))}
    return calibration.part(sorted(index for sha256, index in first.items() if sha256 not in scored))
