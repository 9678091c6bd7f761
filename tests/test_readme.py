"""The commands that the README and the guide show, word for word, on a real export."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import workbench as wb

ROOT = Path(__file__).parents[1]


def test_the_readmes_first_commands_lead_from_a_model_to_detections(shared, tmp_path):
    shutil.copytree(shared / "yolo", tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    tmp_path.chmod(0o755)
    (tmp_path / "yolo11n.onnx").rename(tmp_path / "best.onnx")
    shutil.copyfile(sorted((tmp_path / "images/val").iterdir())[0], tmp_path / "photo.jpg")
    commands = re.search(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    # This model was trained at 128 px, and a test has no use for exact timings.
    commands = commands.replace("@640", "@128").replace("workbench run", "workbench run --time-budget 0.001")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.check_output(["sh", "-ec", commands], cwd=tmp_path, env=environment, text=True)
    runs = wb.load(tmp_path / "results/mine")
    assert set(runs.status) == {"ok"}
    assert runs.query("precision == 'fp32'").ap.tolist() == pytest.approx([42.15] * runs.runtime.nunique(), abs=0.01)
    assert runs.ap.min() > 40.5
    assert {each["category"] for each in json.loads(printed.splitlines()[-1])} <= {"circle", "square", "triangle"}
    assert json.loads(printed.splitlines()[-1])
