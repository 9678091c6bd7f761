"""Small models and datasets after public reports, each with the outcome that its expected.json asks for."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import workbench as wb
from tests.test_commands import invoke

CASES = sorted((Path(__file__).parents[2] / "shared").glob("cases*/*/expected.json"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.parent.name)
def test_case(case, tmp_path, monkeypatch):
    expected = json.loads(case.read_text())
    monkeypatch.chdir(shutil.copytree(case.parent, tmp_path / "case", copy_function=shutil.copyfile))
    Path().chmod(0o755)
    if expected["command"] == "python check.py":
        check = subprocess.run([sys.executable, "check.py"], capture_output=True, text=True)
        assert check.returncode == 0, check.stdout + check.stderr
        return
    # The page and a .pte are slow, and tested elsewhere.
    monkeypatch.setattr("workbench.reporting.rendering.report", lambda folder: None)
    words = shlex.split(expected["command"])[1:]
    printed = invoke(*words, *["--runtimes", "onnxruntime"] * (words[0] == "run" and "--runtimes" not in words)).output
    assert re.search(expected.get("says", ""), printed), printed
    assert not re.search(expected.get("never_says", "Traceback"), printed), printed
    if "ap" in expected:
        assert wb.load("out").sort_values("precision").ap.iloc[-1] == pytest.approx(expected["ap"], abs=0.1), printed
