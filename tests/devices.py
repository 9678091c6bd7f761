"""A Python that has only what a shipped folder's requirements.txt names."""

import importlib.metadata
import os
import re
import subprocess
import venv
from pathlib import Path


def bare_python(folder, deploy):
    """The packages are linked from this environment, because tests download nothing."""
    venv.create(folder)
    [site] = folder.glob("lib/python*/site-packages")
    for name in re.findall(r"^([\w-]+)==", (deploy / "requirements.txt").read_text(), re.MULTILINE):
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            (site / top).symlink_to(distribution.locate_file(top))
    return folder / "bin/python"


def on_device(python, *words, check=True, cwd=None):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "WORKBENCH"))}
    command, where = [python, *map(str, words)], cwd or Path(python).parent
    result = subprocess.run(
        command, env=environment | {"WORKBENCH_HOST": "device"}, cwd=where, capture_output=True, text=True
    )
    assert not check or result.returncode == 0, result.stderr
    return result
