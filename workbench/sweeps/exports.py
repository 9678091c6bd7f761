"""Model files with their manifests, in a folder to carry to another machine."""

import itertools
import re
import shutil
from pathlib import Path

from workbench.measure.host import describe_host
from workbench.schema.artifact import ArtifactFile
from workbench.schema.manifest import Manifest, manifest_path
from workbench.sweeps.plan import make_plan
from workbench.sweeps.preparation import find_weights
from workbench.sweeps.settings import Settings
from workbench.sweeps.stages import export_missing
from workbench.sweeps.variant import Failure, Ready, Variant
from workbench.system.errors import InputError, UnavailableError
from workbench.system.storage import file_sha256, replacing

NO_FILE = "Eager PyTorch has no file to ship."


def export_to(settings: Settings, folder: Path) -> list[tuple[Variant, Path | Exception]]:
    """Each variant with its file, or with what went wrong. `workbench run --models FOLDER` runs them."""
    no_file = Failure(UnavailableError(NO_FILE))
    plan = make_plan(settings, [describe_host()]).after(lambda v: v if v.runtime.format.inspector else v.at(no_file))
    folder.mkdir(parents=True, exist_ok=True)
    copies = Copies(folder)
    written: list[tuple[Variant, Path | Exception]] = []
    for variant in export_missing(find_weights(plan, None, download=True)).variants:
        match variant.state:
            case Ready(artifact):
                written.append((variant, copies.add(variant.model, artifact).path))
            case Failure(error):
                written.append((variant, error))
    return written


def file_stem(*words: str) -> str:
    """Safe on any file system, and in a shell without quotes."""
    return "-".join(re.sub(r"[^\w.]+", "-", word, flags=re.ASCII)[:60] for word in words).strip("-.")


class Copies:
    """The artifacts in one folder. A file is copied again only where a second manifest needs its name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[str, list[Path]] = {}
        self._manifests: dict[Path, Manifest] = {}

    def add(self, model: str, artifact: ArtifactFile) -> ArtifactFile:
        manifest = artifact.manifest.model_copy(update={"name": model})
        stem, paths = (
            file_stem(model, manifest.precision, artifact.sha256[:8]),
            self._paths.setdefault(artifact.sha256, []),
        )
        fresh = (self._folder / f"{stem}{f'-{n}' if n > 1 else ''}{artifact.path.suffix}" for n in itertools.count(1))
        method = artifact.method if artifact.method != "forward" else None
        path = next(
            path
            for path in itertools.chain(paths, fresh)
            if self._manifests.setdefault(manifest_path(path, method), manifest) == manifest
        )
        copy = artifact.model_copy(update={"path": path})
        if path not in paths:
            for source, target in zip(artifact.files(), copy.files(), strict=True):
                if target != path and target.is_file() and file_sha256(target) != file_sha256(source):
                    raise InputError(
                        f"Two models keep their weights in a {target.name}. Give each a folder of its own."
                    )
                with replacing(target) as scratch:
                    shutil.copyfile(source, scratch)
            copy.verify()
            paths.append(path)
        manifest.save(manifest_path(path, method))
        return copy
