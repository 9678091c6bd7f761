"""Any `torch.nn.Module` as a model of a sweep."""

import contextlib
import copy
import hashlib
import io
import uuid
from pathlib import Path
from typing import Any

import cloudpickle

from workbench.device.schema.manifest import Manifest, manifest_from
from workbench.device.system.errors import InputError
from workbench.device.system.storage import cache_dir, home_expanded, key_of, replacing
from workbench.models.manifests import read_fields
from workbench.models.source import Source


class Model:
    """A module that takes one float32 image batch, and its manifest: a dict, a `Manifest` or a YAML file.

    A torchvision detector is given as it is, with the decoder `boxes-scores-labels`.
    """

    def __init__(self, name: str, module: Any, manifest: Manifest | dict[str, Any] | str | Path) -> None:
        if isinstance(manifest, str | Path):
            manifest = read_fields(home_expanded(manifest))
        self.name, self.module, self.manifest = name, module, manifest_from(dict(manifest), f"The manifest of {name}")
        if self.manifest.extra_inputs:
            raise InputError(f"{name} must take the image alone. Wrap it in a module that supplies its other inputs.")

    def __str__(self) -> str:
        return f"<Model {self.name}>"

    def source(self, trained: bool) -> Source:
        """Leave the module, as it is now, where an export process can read it."""
        import torch

        module, fields = copy.deepcopy(self.module).cpu().eval(), self.manifest.model_dump()
        path = cache_dir() / "modules" / f"{key_of(self._fingerprint(module), fields)}.pt"
        with replacing(path) as scratch, scratch.open("wb") as file:
            torch.save((module, fields), file, pickle_module=cloudpickle)  # which carries a notebook's classes along
        trained = trained and self.manifest.trained
        return Source(self.name, "module", str(path), self.manifest.size, (self.manifest.size,), trained)

    def _fingerprint(self, module: Any) -> str:
        """Of the traced graph and the weights, so that an edit to any code that the module calls is noticed."""
        import torch

        try:
            with contextlib.redirect_stderr(io.StringIO()):  # where a failure prints the whole graph
                program = torch.export.export(module, (torch.zeros(self.manifest.image_shape),), strict=False)
        except Exception:  # other runtimes may still take it, and it is then never found in the cache
            return uuid.uuid4().hex
        digest = hashlib.sha256()
        for graph in program.graph_module.modules():
            digest.update(getattr(graph, "code", "").encode())
        for tensor in filter(torch.is_tensor, [*program.state_dict.values(), *program.constants.values()]):
            digest.update(f"{tensor.shape}{tensor.dtype}".encode())
            digest.update(tensor.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()
