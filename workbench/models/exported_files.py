"""Files that were exported elsewhere, as artifacts."""

import contextlib
import math
from pathlib import Path

import numpy as np
from pydantic import RootModel

from workbench.device.schema.artifact import ArtifactFile, content_sha256
from workbench.device.schema.manifest import Manifest
from workbench.device.schema.notice import Kind, Notice
from workbench.device.system.errors import InputError, SizeError, UnusableModelError
from workbench.device.system.storage import (
    cache_dir,
    file_sha256,
    key_of,
    read_checked,
    source_key,
    stamp_of,
    write_text,
)
from workbench.device.system.worker import StandingWorker, WorkerError
from workbench.models.manifests import manifest_file_of, manifest_of, unread_columns
from workbench.models.signature import Signature, read_signatures
from workbench.processing.inputs import preprocess
from workbench.runtimes import RUNTIMES

NO_DELEGATE = "This .pte has no delegate, so it runs on plain kernels, many times slower than with XNNPACK."
# Validation keeps everything above 0.001, and AP barely moves up to here.
HARMLESS_SCORE = 0.01
STRIDES = (32, 56, 64, 128)


class _Signatures(RootModel[list[Signature]]):
    pass


def open_file(
    path: Path, method: str | None, size: tuple[int, int] | None, trained: bool, helper: StandingWorker
) -> list[ArtifactFile]:
    """An artifact for the method asked for or, if none was, for each."""
    if not path.is_file():
        raise InputError(f"There is no model file {path}.")
    stamp = stamp_of(path)
    signatures = _signatures(path, stamp, helper)
    chosen = [signature for signature in signatures if method in (None, signature.method)]
    if not chosen:
        raise InputError(f"{path} has no method {method!r}, only {[signature.method for signature in signatures]}.")
    artifacts = []
    for signature in chosen:
        if signature.refusal:
            raise UnusableModelError(f"{path} cannot be run repeatedly on fixed buffers: {signature.refusal}.")
        manifest_file = manifest_file_of(path, signature.method, only_method=len(signatures) == 1)
        manifest, notices = manifest_of(path, signature, manifest_file, size, trained)
        axis = 1 if manifest.decoder == "yolo-raw" else 2
        open_widths = manifest.trained and any(len(shape) == 3 and not shape[axis] for shape in signature.output_shapes)
        if (artifact := artifact_of(path, signature, manifest, [])).free_size or open_widths:
            signature = _with_widths(signature, axis, artifact, helper)
            manifest, notices = manifest_of(path, signature, manifest_file, size, trained)
        artifacts.append(artifact_of(path, signature, manifest, notices))
    _check_unchanged(path, stamp)
    return artifacts


def artifact_of(path: Path, signature: Signature, manifest: Manifest, notices: list[Notice]) -> ArtifactFile:
    files = [path, *(path.parent / name for name in signature.weight_files)]
    notices = notices + unread_columns(signature, manifest)
    if (score := signature.min_score or 0) > HARMLESS_SCORE:
        text = f"A confidence threshold of {score:.2g} is baked into the file, which lowers its AP. Export with 0.001."
        notices.append(Notice(Kind.UNSURE_AP, text))
    if signature.delegates == []:
        notices.append(Notice(Kind.SLOW, NO_DELEGATE))
    return ArtifactFile(
        path=path.absolute(),
        sha256=content_sha256(files),
        size_bytes=sum(file.stat().st_size for file in files),
        manifest=manifest,
        notices=notices,
        **signature.model_dump(include={"weight_files", "method", "delegates", "arena_bytes", "has_nms"}),
        free_size=any(None in each.shape[-3:] for each in signature.inputs[manifest.image_input :][:1]),
    )


def _with_widths(signature: Signature, axis: int, artifact: ArtifactFile, helper: StandingWorker) -> Signature:
    """A dynamic export may leave the width of its rows open. One run shows it, so that the manifest can be checked."""
    try:
        shapes = helper.get(time_limit=600).call(_output_shapes, artifact)
    except WorkerError:
        with contextlib.suppress(WorkerError):
            if artifact.free_size and (step := helper.get(time_limit=600).call(_stride, artifact)):
                raise SizeError(artifact.path.name, artifact.manifest.size, step) from None
        return signature  # Its rows will fail, and say why.
    signature = signature.model_copy(deep=True)
    for output, shape in zip(signature.outputs, shapes, strict=True):
        if len(output.shape) == len(shape) == 3:
            output.shape = (*output.shape[:axis], shape[axis] or None, *output.shape[axis + 1 :])
    return signature


def _output_shapes(artifact: ArtifactFile) -> list[tuple[int, ...]]:
    runtime = next(each for each in RUNTIMES.values() if each.format.suffix == artifact.path.suffix.lower())
    inputs = preprocess(np.zeros((*artifact.manifest.size, 3), np.uint8), artifact.manifest)
    return [output.shape for output in runtime.session_class()(artifact, 1).run(inputs)]


def _stride(artifact: ArtifactFile) -> int | None:
    """For a file that fails at its size: the step of the sizes at which it runs, if that is the cause."""

    def runs_at(step: int, more: int) -> bool:
        size = tuple((math.ceil(side / step) + more) * step for side in artifact.manifest.size)
        try:
            _output_shapes(
                artifact.model_copy(update={"manifest": artifact.manifest.model_copy(update={"size": size})})
            )
        except Exception:  # of the runtime's own kinds
            return False
        return True

    return next((step for step in STRIDES if runs_at(step, 0) and runs_at(step, 1)), None)


def _check_unchanged(path: Path, stamp: tuple[int, ...]) -> None:
    if not path.is_file() or stamp_of(path) != stamp:
        raise UnusableModelError(f"{path} was changed while it was being read. Run the sweep again.")


def _signatures(path: Path, stamp: tuple[int, ...], helper: StandingWorker) -> list[Signature]:
    code = source_key("models/*signature", "models/onnx_*")
    stored = cache_dir() / "signatures" / f"{key_of(file_sha256(path), path.suffix, code)}.json"
    known = read_checked(_Signatures, stored)
    if known is None or known.root[0].weight_files:  # which may have gone since
        try:
            known = _Signatures(helper.get(time_limit=600).call(read_signatures, path))
        except WorkerError as error:
            raise UnusableModelError(f"Cannot read {path}. {error}") from None
        _check_unchanged(path, stamp)
        if not known.root:
            raise InputError(f"{path} has no method that takes an image.")
        write_text(stored, known.model_dump_json())
    return known.root
