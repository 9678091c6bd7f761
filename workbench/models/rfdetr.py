"""RF-DETR through its own package, as the graph that its own exporter traces."""

from pathlib import Path
from typing import Any

import rfdetr
import torch
from rfdetr.export.prepare import prepare_export_graph

from workbench.coco.classes import COCO_CLASSES
from workbench.models.catalogue import CATALOGUE, RFDETR_PROCESSING
from workbench.models.loading import perturb
from workbench.models.source import PLUS_LICENCE, Source
from workbench.system.errors import InputError, UnavailableError


def load(source: Source, weights: Path | None, size: tuple[int, int] | None) -> tuple[torch.nn.Module, dict[str, Any]]:
    detector = _from_checkpoint(weights) if weights else _from_catalogue(source)
    config = detector.model_config
    size = size or (config.resolution, config.resolution)
    if any(side % (step := config.patch_size * config.num_windows) for side in size):
        raise InputError(f"{source.name} needs a height and width that are multiples of {step}.")
    if config.segmentation_head:
        raise InputError(f"{source.name} is a segmentation model, and the workbench measures box detectors.")
    module = prepare_export_graph(detector.model.model, config, shape=size, device="cpu").model
    module.export()
    licences = {entry.reference: entry.licence for entry in CATALOGUE.values()}
    return module, RFDETR_PROCESSING | {
        "size": size,
        "top_k": config.num_select,
        "classes": _classes(detector.class_names, config.num_classes),
        "family": "RF-DETR",
        "licence": licences.get(type(detector).__name__, "unknown"),
    }


def _from_catalogue(source: Source) -> Any:
    variant = getattr(rfdetr, source.reference)
    if not source.trained:
        detector = variant(pretrain_weights=None, device="cpu")
        perturb(detector.model.model)
        return detector
    try:
        return variant(device="cpu")
    except OSError as error:
        raise ConnectionError(
            f"Cannot get the trained weights of {source.name}. With `untrained`, latency alone is measured. ({error})"
        ) from error


def _from_checkpoint(path: Path) -> Any:
    try:
        return rfdetr.RFDETR.from_checkpoint(path, trust_checkpoint=False, device="cpu")
    except ImportError as error:
        raise UnavailableError(f"{path.name} needs the rfdetr_plus package, {PLUS_LICENCE}") from error
    except (RuntimeError, ValueError, KeyError) as error:
        raise InputError(
            f"{path.name} is not a whole RF-DETR checkpoint of tensors and plain values, and no pickled code is run. "
            f"({str(error).partition('. ')[0]})"
        ) from error


def _classes(names: list[str], slots: int) -> dict[int, str]:
    """A COCO model's slots are COCO's ids, which have gaps. A fine-tuned model counts from zero."""
    if names != list(COCO_CLASSES.values()) or slots == len(names):
        return dict(enumerate(names))
    # The package also answers with COCO's names for a checkpoint that has none.
    return COCO_CLASSES if slots >= max(COCO_CLASSES) else {slot: f"class {slot}" for slot in range(slots)}
