"""The manifest of a file that came without one, from its metadata and signature."""

import ast
import re
from pathlib import Path
from typing import Any

from workbench.datasets.classes import COCO_CLASSES
from workbench.device.system.errors import InputError
from workbench.models.catalogue import RFDETR_PROCESSING
from workbench.models.families import mask_coefficients
from workbench.models.signature import Signature
from workbench.system.yaml_text import read_yaml

RFDETR_QUERIES = 300
# Shaped like an end-to-end YOLO, but neither letterboxed nor in pixels.
ULTRALYTICS_RTDETR = {
    "family": "RT-DETR",
    "resize": "stretch",
    "clip": False,
    "decoder": "rows",
    "box_format": "cxcywh",
    "box_units": "fraction",
}


def recognise(path: Path, signature: Signature, needs_decoder: bool) -> tuple[dict[str, Any], bool]:
    """The manifest fields that can be told, and whether they are a mere guess."""
    metadata: dict[str, Any] = dict(signature.metadata)
    if signature.method and (beside := path.with_name("metadata.yaml")).is_file():
        metadata = read_yaml(beside)
    if "ultralytics" in f"{metadata.get('author')} {metadata.get('description')}".lower():
        return _ultralytics(path, signature, metadata, needs_decoder), False
    return _rfdetr(path, signature)


def _ultralytics(path: Path, signature: Signature, metadata: dict[str, Any], needs_decoder: bool) -> dict[str, Any]:
    def entry(name: str) -> Any:
        value = metadata.get(name)
        try:  # ONNX metadata holds each value as Python spells it
            return ast.literal_eval(value) if isinstance(value, str) else value
        except (ValueError, SyntaxError):
            raise InputError(f"Cannot read the {name} in the metadata of {path}.") from None

    model = str(metadata.get("description")).partition(" trained on ")[0]  # what follows is the path of its data
    family = re.search(r"YOLOv?\d+", model, re.IGNORECASE)
    classes = entry("names") or {}
    fields = {
        "resize": "letterbox",
        "antialias": False,
        "clip": True,
        "classes": classes,
        "family": family[0] if family else "YOLO",
        "licence": str(metadata.get("license", "AGPL-3.0")).partition(" License")[0],
    }
    if size := entry("imgsz"):
        fields["size"] = size
    if (task := metadata.get("task", "detect")) not in ("detect", "segment"):
        if needs_decoder:
            raise InputError(f"{path} is an Ultralytics {task} model, which no decoder reads. `--untrained` times it.")
        return fields
    shape = signature.outputs[0].shape
    if len(shape) != 3:
        return fields
    if re.search("rt-?detr", metadata.get("head", model), re.IGNORECASE):  # older exports do not name their head
        # Older ones also give every class's score, where newer ones pick the best pairs of box and class.
        columns = ("box", "score", "class") if shape[2] in (6, None) else ("box", "scores")
        return fields | ULTRALYTICS_RTDETR | {"columns": columns}

    # The shape decides, because YOLO26 is exported in either layout whatever its `end2end` says.
    masks = mask_coefficients(signature.output_shapes)
    raw, listed = shape[1] == 4 + len(classes) + masks, shape[2] == 6 + masks
    if raw == listed and (raw or None in shape[1:]):
        flags = (entry("args") or {}).get("nms"), metadata.get("end2end")
        listed = any(str(flag).lower() == "true" for flag in flags)
        raw = not listed
    if listed and task == "segment":
        fields |= {"decoder": "rows", "columns": ("box", "score", "class")}
    elif raw or listed:
        fields["decoder"] = "yolo-raw" if raw else "yolo-end-to-end"
    return fields


def _rfdetr(path: Path, signature: Signature) -> tuple[dict[str, Any], bool]:
    if len(signature.inputs) != 1 or [len(output.shape) for output in signature.outputs] != [3, 3]:
        return {}, False
    boxes, logits = signature.outputs
    names = [tensor.name for tensor in (*signature.inputs, boxes, logits)]
    named = names == ["input", "dets", "labels"] or re.match(r"rf-?detr|inference_model", path.name, re.IGNORECASE)
    # A .pte has no names. Boxes before logits, of 300 queries, is not how transformers or RT-DETR export.
    shaped = signature.method and boxes.shape[1] == logits.shape[1] == RFDETR_QUERIES
    if boxes.shape[2] not in (4, None) or not (named or shaped):
        return {}, False
    fields = RFDETR_PROCESSING | {"family": "RF-DETR", "outputs": (0, 1)}
    if logits.shape[2] == max(COCO_CLASSES) + 1:
        fields["classes"] = COCO_CLASSES
    return fields, not named
