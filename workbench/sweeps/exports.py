"""A sweep's exports alone, with their manifests, in a folder to carry to another machine."""

import re
import shutil
from pathlib import Path

from workbench.measure.host import describe_host
from workbench.schema.manifest import manifest_path
from workbench.sweeps.plan import make_plan
from workbench.sweeps.preparation import find_weights
from workbench.sweeps.settings import Settings
from workbench.sweeps.stages import export_missing
from workbench.sweeps.variant import Failure, Ready, Variant
from workbench.system.errors import InputError, UnavailableError
from workbench.system.storage import replacing


def export_to(settings: Settings, folder: Path) -> list[tuple[Variant, Path | Exception]]:
    """Each variant with its file, or with what went wrong. `workbench run --models FOLDER` runs them."""
    no_file = Failure(UnavailableError("Eager PyTorch has no file to ship."))
    plan = make_plan(settings, [describe_host()]).after(lambda v: v if v.runtime.format.inspector else v.at(no_file))
    folder.mkdir(parents=True, exist_ok=True)
    written: list[tuple[Variant, Path | Exception]] = []
    copies: dict[str, Path] = {}
    sources: dict[Path, str] = {}
    for variant in export_missing(find_weights(plan, None, download=True)).variants:
        if isinstance(variant.state, Failure):
            written.append((variant, variant.state.error))
            continue
        assert isinstance(variant.state, Ready)
        artifact = variant.state.artifact
        stem = re.sub(r"[^\w.-]+", "-", f"{variant.model}-{variant.precision}-{artifact.sha256[:8]}").strip("-.")
        path = copies.setdefault(artifact.sha256, folder / f"{stem}{artifact.path.suffix}")
        for source, target in zip(artifact.files(), artifact.model_copy(update={"path": path}).files(), strict=True):
            if sources.setdefault(target, artifact.sha256) != artifact.sha256:
                raise InputError(f"Two models keep their weights in a {target.name}. Export them to separate folders.")
            with replacing(target) as scratch:
                shutil.copyfile(source, scratch)
        method = artifact.method if artifact.method != "forward" else None
        artifact.manifest.model_copy(update={"name": variant.model}).save(manifest_path(path, method))
        written.append((variant, path))
    return written
