"""Model files copied into a folder, each under a readable name and with its manifest."""

import itertools
import shutil
from pathlib import Path

from workbench.device.schema.artifact import ArtifactFile
from workbench.device.schema.manifest import Manifest, manifest_path
from workbench.device.system.errors import InputError
from workbench.device.system.progress import say
from workbench.device.system.storage import file_sha256, file_stem, key_of, replacing, write_text

NO_FILE = "Eager PyTorch has no file to ship."
SIGNATURE = "# Exporting again keeps any edit to this file. Unedited: "


class Copies:
    """The artifacts in one folder. A file is copied again only where a second manifest needs its name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[str, list[Path]] = {}
        self._manifests: dict[Path, Manifest] = {}

    def add(self, model: str, artifact: ArtifactFile) -> ArtifactFile:
        manifest = artifact.manifest.model_copy(update={"name": model})
        stem = file_stem(model, manifest.precision, artifact.sha256[:8])
        paths = self._paths.setdefault(artifact.sha256, [])
        fresh = (self._folder / f"{stem}{f'-{n}' if n > 1 else ''}{artifact.path.suffix}" for n in itertools.count(1))
        for path in itertools.chain(paths, fresh):
            if self._manifests.setdefault(manifest_path(path, artifact.method), manifest) == manifest:
                break
        copy = artifact.model_copy(update={"path": path})
        if path not in paths:
            for source, target in zip(artifact.files(), copy.files(), strict=True):
                if target != path and target.is_file() and file_sha256(target) != file_sha256(source):
                    raise InputError(f"Two models keep their weights in a {target.name}. Give each its own folder.")
                with replacing(target) as scratch:
                    shutil.copyfile(source, scratch)
            copy.verify()
            paths.append(path)
        _save_unless_corrected(manifest, manifest_path(path, artifact.method))
        return copy


def _save_unless_corrected(manifest: Manifest, path: Path) -> None:
    """Its last line holds a digest of the others, by which an edit shows."""
    text = manifest.as_yaml()
    if path.is_file():
        old, _, digest = path.read_text(encoding="utf-8", errors="replace").partition(SIGNATURE)
        if old != text and digest.strip() != key_of(old, length=8):
            say(f"{path} was edited, and is kept. Delete it to get the exported manifest back.")
            return
    write_text(path, f"{text}{SIGNATURE}{key_of(text, length=8)}\n")
