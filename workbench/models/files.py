"""Files that were exported elsewhere, as artifacts."""

import math
from pathlib import Path
from typing import Any

import yaml
from pydantic import RootModel

from workbench.models.recognition import GUESSED, recognise, threshold_warning
from workbench.models.signature import Signature, read_signatures
from workbench.processing.decoders import DECODERS, chosen_outputs
from workbench.schema.artifact import ArtifactFile, content_sha256
from workbench.schema.manifest import Manifest, manifest_from, manifest_path
from workbench.system.errors import InputError, UnusableModelError
from workbench.system.storage import cache_dir, file_sha256, key_of, read_checked, source_key, write_text
from workbench.system.validation import check_names, read_yaml
from workbench.system.worker import StandingWorker, WorkerError

NO_DELEGATE = "This .pte has no delegate, so it runs on plain kernels, many times slower than with XNNPACK."
QUESTIONS = {
    "size": "[height, width]",
    "decoder": " or ".join(DECODERS),
    "classes": "[name of slot 0, name of slot 1, ...]",
    "extra_inputs": "[for each input after the image: pixel-mask, height-width or width-height]",
    "outputs": "[positions of the outputs that the decoder reads: boxes first, then logits or scores, then labels]",
}
DEFAULTS_TO_CHECK = """\
resize: stretch  # or letterbox
mean: [0, 0, 0]  # ImageNet: [0.485, 0.456, 0.406]
std: [1, 1, 1]  # ImageNet: [0.229, 0.224, 0.225]
"""


class _Signatures(RootModel[list[Signature]]):
    pass


def open_file(
    path: Path, method: str | None, size: tuple[int, int] | None, trained: bool, helper: StandingWorker
) -> list[ArtifactFile]:
    """An artifact for the method asked for or, if none was, for each."""
    signatures = _signatures(path, helper)
    chosen = [signature for signature in signatures if method in (None, signature.method)]
    if not chosen:
        raise InputError(f"{path} has no method {method!r}, only {[signature.method for signature in signatures]}.")
    artifacts = []
    for signature in chosen:
        if signature.refusal:
            raise UnusableModelError(f"{path} cannot be run repeatedly on fixed buffers: {signature.refusal}.")
        manifest_file = manifest_path(path, signature.method if len(signatures) > 1 else None)
        manifest, warnings = _manifest(path, signature, manifest_file, size, trained)
        artifacts.append(artifact_of(path, signature, manifest, warnings))
    return artifacts


def artifact_of(path: Path, signature: Signature, manifest: Manifest, warnings: list[str]) -> ArtifactFile:
    files = [path, *(path.parent / name for name in signature.weight_files)]
    warnings = warnings + threshold_warning(signature.min_score) + [NO_DELEGATE] * (signature.delegates == [])
    return ArtifactFile(
        path=path.absolute(),
        sha256=content_sha256(files),
        size_bytes=sum(file.stat().st_size for file in files),
        manifest=manifest,
        warnings=list(dict.fromkeys(warnings)),
        **signature.model_dump(include={"weight_files", "method", "delegates", "arena_bytes"}),
    )


def _signatures(path: Path, helper: StandingWorker) -> list[Signature]:
    if not path.is_file():
        raise InputError(f"There is no model file {path}.")
    stored = (
        cache_dir() / "signatures" / f"{key_of(file_sha256(path), path.suffix, source_key('models/*signature'))}.json"
    )
    known = read_checked(_Signatures, stored)
    if known is None or known.root[0].weight_files:  # which may have gone since
        try:
            known = _Signatures(helper.get(time_limit=600).call(read_signatures, path))
        except WorkerError as error:
            raise UnusableModelError(f"Cannot read {path}. {error}") from None
        if not known.root:
            raise InputError(f"{path} has no method that takes an image.")
        write_text(stored, known.model_dump_json())
    return known.root


def _manifest(
    path: Path, signature: Signature, manifest_file: Path, size: tuple[int, int] | None, trained: bool
) -> tuple[Manifest, list[str]]:
    """What the user wrote, over what the file's shape shows, over what its maker is known to do."""
    written = read_yaml(manifest_file) if manifest_file.is_file() else {}
    check_names(Manifest, written, str(manifest_file))
    written = {name: value for name, value in written.items() if value is not None}
    recognised, warnings = recognise(path, signature)
    # A manifest that names a decoder overrules a mere guess, and a maker that uses another.
    if "decoder" in written and (
        GUESSED in warnings or recognised.get("decoder", written["decoder"]) != written["decoder"]
    ):
        recognised, warnings = {}, []
    fields: dict[str, Any] = recognised | _from_signature(path, signature) | written | ({"size": size} if size else {})
    if not trained:
        fields["trained"] = False

    missing = [name for name in ("size", "decoder") if name not in fields]
    missing += ["classes"] * (trained and not fields.get("classes") and "trained" not in written)
    missing += ["extra_inputs"] * (len(signature.inputs) > 1 and "extra_inputs" not in fields)
    if "outputs" not in fields and len(signature.outputs) > 1:
        if order := _output_order(signature, fields.get("decoder")):
            fields["outputs"] = order
        else:
            missing.append("outputs")
    if missing:
        known = "" if fields.keys() & {"resize", "mean", "std"} else DEFAULTS_TO_CHECK
        known += yaml.safe_dump(written, sort_keys=False, allow_unicode=True) if written else ""
        questions = "".join(f"{name}:  # {QUESTIONS[name]}\n" for name in missing)
        maker = f" It is an export of {recognised['family']}." if recognised else ""
        raise InputError(
            f"Cannot tell the {' and '.join(missing)} of {path}. It has {signature}.{maker}\n"
            f"Fill this in and save it as {manifest_file}:\n\n{questions}{known}"
        )
    manifest = manifest_from(fields, str(manifest_file if written else path))
    _check_fit(path, signature, manifest, listed=isinstance(written.get("classes"), list))
    return manifest, warnings


def _from_signature(path: Path, signature: Signature) -> dict[str, Any]:
    image = signature.inputs[0] if signature.inputs else None
    if image is None or len(image.shape) != 4 or image.shape[0] not in (1, None):
        raise InputError(f"The first input of {path} must be a batch of one RGB image. It has {signature}.")
    last = image.shape[3] == 3 and image.shape[1] != 3
    fields: dict[str, Any] = {"precision": signature.precision, "layout": "nhwc" if last else "nchw"}
    if None not in (size := image.shape[1:3] if last else image.shape[2:]):
        fields["size"] = size
    if image.dtype == "uint8":  # raw pixels: any normalisation is inside the graph
        fields |= {"scale": 1, "mean": (0, 0, 0), "std": (1, 1, 1)}
    return fields


def _output_order(signature: Signature, decoder: str | None) -> tuple[int, ...] | None:
    """Boxes first, then the rest with whole numbers last. None where shapes and types leave a doubt."""
    outputs = dict(enumerate(signature.outputs))
    boxes = [position for position, output in outputs.items() if output.shape[-1:] == (4,)]
    others = [position for position in outputs if position not in boxes]
    whole = [position for position in others if "int" in outputs[position].dtype]
    if len(boxes) != 1 or (len(others), len(whole)) not in ((1, 0), (2, 1)) or str(decoder).startswith("yolo"):
        return None
    return (*boxes, *(position for position in others if position not in whole), *whole)


def _check_fit(path: Path, signature: Signature, manifest: Manifest, listed: bool) -> None:
    shape = (1, 3, *manifest.size) if manifest.layout == "nchw" else (1, *manifest.size, 3)
    if any(side not in (wanted, None) for side, wanted in zip(signature.inputs[0].shape, shape, strict=True)):
        raise InputError(f"{path} takes {signature.inputs[0]}, which does not fit the stated shape {shape}.")
    if len(signature.inputs) != 1 + len(manifest.extra_inputs):
        raise InputError(f"{path} has {signature}, and its manifest lists {len(manifest.extra_inputs)} extra_inputs.")
    if manifest.trained and not manifest.classes:
        raise InputError(f"The manifest of {path} names no classes.")
    if not all(output.shape for output in signature.outputs):  # ONNX may leave shapes out; they are checked when run
        return
    try:
        positions = chosen_outputs([output.shape for output in signature.outputs], manifest)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    scores = signature.outputs[positions[-1]].shape
    width, unnamed = {"softmax": (scores[-1], 1), "sigmoid": (scores[-1], 0), "yolo-raw": (scores[-2:][0], 4)}.get(
        manifest.decoder, (None, 0)
    )
    named = max(manifest.classes, default=-1) + 1
    # A list may leave out a last, background slot. A raw YOLO grid has none: any other width means another layout.
    spare = 0 if manifest.decoder == "yolo-raw" else 1 if listed else math.inf
    if width and named and not 0 <= width - unnamed - named <= spare:
        raise InputError(
            f"{path} scores {width - unnamed} classes when read as {manifest.decoder}, not {named}. "
            "If its slots have gaps, write `classes` as `slot: name`."
        )
