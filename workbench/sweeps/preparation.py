"""What a plan needs before exporting: calibration photos, weights, and classes that fit the data."""

import contextlib
import sys
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from workbench.coco.classes import COCO_CLASSES
from workbench.coco.dataset import Dataset, Photo, calibration_photos
from workbench.export.pool import fastest_convolution
from workbench.export.recipe import Recipe
from workbench.measure.accuracy import has_class, match_model
from workbench.models.custom import Model
from workbench.models.source import Source, transformers_config, weights_key, weights_path
from workbench.schema.precision import PRECISIONS
from workbench.sweeps.plan import Plan
from workbench.sweeps.variant import Failure, Ready, Variant
from workbench.system.errors import InputError, UnavailableError, unknown
from workbench.system.worker import StandingWorker, WorkerError

UNTRAINED_CALIBRATION_PHOTOS = 4


class Weights(NamedTuple):
    path: Path | None
    key: str


def _calibration(plan: Plan, dataset: Dataset | None) -> tuple[Photo, ...]:
    settings = plan.settings
    to_quantise = [v for v in plan.variants if isinstance(v.state, Source) and PRECISIONS[v.precision].calibrated]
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


def find_weights(plan: Plan, dataset: Dataset | None, *, download: bool) -> Plan:
    """Each source as a recipe or a cached artifact, once its classes are known to fit the dataset."""
    calibration = _calibration(plan, dataset)
    sources = {v.state.reference: v.state for v in plan.variants if isinstance(v.state, Source)}
    weights = {reference: _weights(source, download) for reference, source in sources.items()}
    if dataset:
        _check_classes(plan, dataset, weights)
    tuned = any(isinstance(v.state, Source) and v.runtime.recipe == "tuned" for v in plan.variants)
    convolution = _convolution(plan.settings.convolution, measure=download) if tuned else None

    def with_recipe(variant: Variant) -> Variant:
        if not isinstance(source := variant.state, Source) or (found := weights[source.reference]) is None:
            return variant
        if isinstance(found, Failure):
            return variant.at(found)
        name, photos = variant.runtime.recipe, calibration if PRECISIONS[variant.precision].calibrated else ()
        recipe = Recipe(source, *found, name, variant.precision, convolution if name == "tuned" else None, photos)
        return variant.at(Ready(artifact, recipe) if (artifact := recipe.cached()) else recipe)

    return plan.after(with_recipe)


def _weights(source: Source, download: bool) -> Weights | Failure | None:
    """None if they are still on the hub."""
    try:
        path = weights_path(source, download=download)
        return Weights(path, weights_key(source, path)) if path or not source.on_hub else None
    except (OSError, InputError) as error:
        return Failure(error)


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


def _check_classes(plan: Plan, dataset: Dataset, weights: dict[str, Weights | Failure | None]) -> None:
    own = {model.name: model.manifest.classes for model in plan.settings.models if isinstance(model, Model)}
    known = []
    for variant in (variant for variant in plan.variants if variant.gets_ap):
        if isinstance(state := variant.state, Source) and isinstance(found := weights[state.reference], Weights):
            with contextlib.suppress(WorkerError, InputError, UnavailableError):  # the export will say why
                own[state.name] = own.get(state.name) or _classes(state, found.path)
        if names := state.artifact.manifest.classes if isinstance(state, Ready) else own.get(variant.model):
            known.append((variant.model, names))
    for name in plan.settings.class_map:
        if known and not any(has_class(names, name) for _, names in known):
            raise unknown("model class", name, {each for _, names in known for each in names.values()})
    for model, names in known:
        try:
            match_model(names, dataset, plan.settings.class_map)
        except InputError as error:
            raise InputError(f"{model}: {error} (See `class_map` and `data`.)") from None
