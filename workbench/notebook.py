"""Between a notebook's parameter cell and the package."""

import ast
import contextlib
import itertools
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import psutil

from workbench.sweeps.settings import Settings, as_list, read_preset
from workbench.system.errors import unknown
from workbench.system.validation import read_yaml, validated


def read_parameters(namespace: dict[str, Any], extra: Collection[str] = ()) -> tuple[Settings, list[str]]:
    """The settings among a notebook's variables, and the folders in its `results`.

    Papermill only warns about a misspelt parameter, so the cells that begin with `# Parameters` are checked here.
    """
    known = [*Settings.model_fields, "results", *extra]
    cells = [cell for cell in namespace.get("In", []) if cell.startswith("# Parameters")]
    for cell in cells[-2:]:
        for node in ast.walk(ast.parse(cell)):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id not in known:
                raise unknown("parameter", node.id, known)
    given = {name: namespace[name] for name in Settings.model_fields if name in namespace}
    for preset in _papermill_presets():
        # Only what the file really supplied, and `-p` did not override, is relative to the file.
        written, rebased = read_yaml(preset), read_preset(preset, ignore=known[len(Settings.model_fields) :])
        for name in written.keys() & given.keys() & {"models", "data", "calibration", "out"}:
            if as_list(given[name]) == as_list(written[name]):
                given[name] = rebased[name]
    return validated(Settings, given), [str(folder) for folder in as_list(namespace.get("results") or [])]


def _papermill_presets() -> list[Path]:
    """The files given to `papermill -f`, which tells the notebook their contents but not their place."""
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        words = parent.cmdline()
        if any(Path(word).stem == "papermill" for word in words[:3]):
            named = [path for flag, path in itertools.pairwise(words) if flag in ("-f", "--parameters_file")]
            files = [Path(parent.cwd(), path) for path in named]
            return [Path(os.path.relpath(file)) for file in files if file.is_file()]
    return []
