"""What a plan needs before exporting: calibration photos, weights, and classes that fit the data."""

import contextlib
import sys
from pathlib import Path

from tqdm import tqdm

from workbench.coco.classes import COCO_CLASSES
from workbench.coco.dataset import Dataset, Photo, calibration_photos
from workbench.export.pool import fastest_convolution
from workbench.export.recipe import Recipe
from workbench.measure.accuracy import has_class, match_model
from workbench.models.source import Source, transformers_config, weights_key, weights_path
from workbench.sweeps.plan import Plan
from workbench.system.errors import InputError, UnavailableError, unknown
from workbench.system.worker import StandingWorker, WorkerError

UNTRAINED_CALIBRATION_PHOTOS = 4


def check_calibration(plan: Plan, dataset: Dataset | None) -> tuple[Photo, ...]:
    settings = plan.settings
    to_quantise = [v for v in plan.variants if v.source and v.precision == "int8" and v.error is None]
    if not to_quantise:
        return ()
    if not any(variant.gets_ap for variant in to_quantise):
        return tuple(calibration_photos(settings.calibration or "sample", limit=UNTRAINED_CALIBRATION_PHOTOS))
    if settings.calibration is None and (dataset is None or settings.data != "sample"):
        raise InputError("int8 needs `calibration`: a folder of photos like the scored ones, but not the same.")
    photos = calibration_photos(settings.calibration or "sample")
    scored = {photo.sha256 for photo in dataset.photos} if dataset else set()
    if shared := [photo.path.name for photo in photos if photo.sha256 in scored]:
        raise InputError(f"{len(shared)} calibration photos, such as {shared[0]}, are also scored. Keep the two apart.")
    return tuple(photos)


def find_weights(plan: Plan, dataset: Dataset | None, calibration: tuple[Photo, ...], *, download: bool) -> None:
    """Give each variant its recipe and any cached artifact, after checking that the classes fit the dataset."""
    to_export = [variant for variant in plan.variants if variant.source and variant.error is None]
    weights: dict[str, tuple[Path | None, str] | Exception] = {}
    for source in (variant.source for variant in to_export if variant.source):
        if source.reference not in weights:
            try:
                path = weights_path(source, download=download)
                if path or not source.on_hub:
                    weights[source.reference] = path, weights_key(source, path)
            except (OSError, InputError) as error:
                weights[source.reference] = error
        if dataset and isinstance(found := weights.get(source.reference), tuple) and source.name not in plan.classes:
            with contextlib.suppress(WorkerError, InputError, UnavailableError):  # the export will say why
                plan.classes[source.name] = _classes(source, found[0])
    if dataset:
        _check_classes(plan, dataset)

    tuned = any(variant.runtime.recipe == "tuned" for variant in to_export)
    convolution = _convolution(plan.settings.convolution, measure=download) if tuned else None
    for variant in to_export:
        assert variant.source is not None
        if isinstance(found := weights.get(variant.source.reference), Exception):
            variant.error = found
        elif found:
            name, precision = variant.runtime.recipe, variant.precision
            form, photos = convolution if name == "tuned" else None, calibration if precision == "int8" else ()
            variant.recipe = Recipe(variant.source, *found, name, precision, form, photos)
            variant.artifact = variant.recipe.cached()


def _convolution(asked: str, *, measure: bool) -> str | None:
    known = fastest_convolution(measure=False) if asked == "auto" else asked
    if known or not measure:
        return known
    tqdm.write("Measuring which form of convolution suits this CPU, once.", sys.stderr)
    return fastest_convolution()


def _classes(source: Source, weights: Path | None) -> dict[int, str]:
    if weights is None:
        return COCO_CLASSES
    if source.loader == "transformers":
        return {int(slot): name for slot, name in transformers_config(weights).get("id2label", {}).items()}
    with contextlib.closing(StandingWorker()) as helper:
        return helper.get(time_limit=600).call(_checkpoint_classes, source, weights)


def _checkpoint_classes(source: Source, weights: Path) -> dict[int, str]:
    from workbench.models.loading import load_module  # here, so that only the child imports torch

    return load_module(source, weights, source.size)[1].classes


def _check_classes(plan: Plan, dataset: Dataset) -> None:
    classes = [
        (v.model, v.artifact.manifest.classes if v.artifact else plan.classes.get(v.model)) for v in plan.variants
    ]
    known = [(model, names) for (model, names), v in zip(classes, plan.variants, strict=True) if names and v.gets_ap]
    for name in plan.settings.class_map:
        if known and not any(has_class(names, name) for _, names in known):
            raise unknown("model class", name, {own for _, names in known for own in names.values()})
    for model, names in known:
        try:
            match_model(names, dataset, plan.settings.class_map)
        except InputError as error:
            raise InputError(f"{model}: {error} (See `class_map` and `data`.)") from None
