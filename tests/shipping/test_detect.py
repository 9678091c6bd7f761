"""What `detect.py` takes beside a list of photos, and what it draws."""

import json
import shutil
import signal
import subprocess
import sys
from email import message_from_string
from pathlib import Path

import av
import numpy as np
import pytest
from packaging.requirements import Requirement
from PIL import Image

import workbench as wb
from tests.devices import bare_python, on_device
from tests.tiny import ON_ONNX_RUNTIME
from workbench.device.shipped.detector import ShippedDetector
from workbench.shipping import requirements
from workbench.shipping.device_files import TEMPLATES


@pytest.fixture(scope="module")
def deploy(blobs_onnx, blobs_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("detect")
    return wb.ship(wb.sweep(blobs_onnx, data=blobs_data, out=folder / "results", **ON_ONNX_RUNTIME), folder / "deploy")


def detect(deploy, *words, check=True):
    return on_device(sys.executable, deploy / "detect.py", *words, check=check)


def write_video(path, pixels, frames, codec="libx264", rotation=0, moving=False):
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, 10, width=pixels.shape[1], height=pixels.shape[0])
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(frames):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(pixels, 3 * number * moving, 1).copy())))
        file.mux(stream.encode())
    return path


def frames_of(path):
    with av.open(path) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


def boxes(detections):
    return np.array([each["bbox"] for each in sorted(detections, key=lambda each: each["category"])])


@pytest.fixture(scope="module")
def pixels(blobs_data):
    return np.array(Image.open(Path(blobs_data, "0.png")))


def test_a_folder_gives_one_list_and_drawn_copies_that_are_not_read_again(deploy, pixels, tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("a/1.PNG", "a/2.gif"):
        Image.fromarray(pixels).save(
            tmp_path / name, save_all=".gif" in name, append_images=[Image.new("RGB", (160, 120))] * (".gif" in name)
        )
    for name in ("notes.txt", "a/._1.png"):
        (tmp_path / name).write_text("no photo")
    for _ in range(2):
        result = detect(deploy, tmp_path, "--draw", tmp_path / "drawn")
        assert {each["file_name"] for each in json.loads(result.stdout)} == {"a/1.PNG", "a/2.gif"}
    assert "notes.txt" in result.stderr and "2.gif has several frames" in result.stderr
    assert 0.01 < (np.array(Image.open(tmp_path / "drawn/a/1.PNG")) != pixels).mean() < 0.5
    assert "would overwrite" in detect(deploy, tmp_path / "a/1.PNG", "--draw", tmp_path / "a", check=False).stderr


def test_a_pillow_image_is_turned_as_its_file_would_be(deploy, pixels, tmp_path):
    (exif := Image.Exif())[274] = 6
    Image.fromarray(pixels).save(path := tmp_path / "turned.png", exif=exif)
    detector = ShippedDetector(deploy)
    assert detector(Image.open(path)) == detector(path) != detector(pixels) == detector(Image.fromarray(pixels))


@pytest.mark.parametrize("rotation", [0, 90])
def test_a_video_gives_a_line_for_each_upright_frame_and_a_drawn_copy(deploy, pixels, tmp_path, rotation):
    video = write_video(tmp_path / "a clip.mp4", np.rot90(pixels, -rotation // 90), 5, rotation=rotation)
    result = detect(deploy, video, "--draw", tmp_path / "out.mp4")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(line["frame"], line["time"]) for line in lines] == [(number, number / 10) for number in range(5)]
    assert boxes(lines[-1]["detections"]) == pytest.approx(boxes(ShippedDetector(deploy)(pixels)), abs=3)
    assert "frames a second. The report promised" in result.stderr
    assert [frame.shape for frame in frames_of(tmp_path / "out.mp4")] == [pixels.shape] * 5


def test_a_damaged_frame_is_named_and_the_others_keep_their_numbers(deploy, pixels, tmp_path):
    with av.open(video := write_video(tmp_path / "clip.avi", pixels, 6, "mjpeg")) as file:
        start, size = [(packet.pos, packet.size) for packet in file.demux()][2]
    with video.open("r+b") as file:
        file.seek(start)
        file.write(bytes(size))
    result = detect(deploy, video, check=False)
    assert [json.loads(line)["frame"] for line in result.stdout.splitlines()] == [0, 1, 3, 4, 5]
    assert (result.returncode, "damaged" in result.stderr) == (1, True)
    video.write_text("no video")
    assert "cannot be read as a video" in detect(deploy, video, check=False).stderr


def test_ctrl_c_leaves_whole_lines_and_a_video_that_plays(deploy, pixels, tmp_path):
    command = [
        sys.executable,
        deploy / "detect.py",
        write_video(tmp_path / "clip.mp4", pixels, 2000),
        "--draw",
        tmp_path / "out.mp4",
    ]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background jobs ignore it.
    ) as process:
        lines = [process.stdout.readline() for _ in range(3)]  # It cannot finish: the pipe holds too little.
        process.send_signal(signal.SIGINT)
        lines += process.stdout.readlines()
        assert (process.wait(), "Traceback" in process.stderr.read()) == (130, False)
    assert [json.loads(line)["frame"] for line in lines] == list(range(len(lines)))
    assert len(lines) - 1 <= len(frames_of(tmp_path / "out.mp4")) <= len(lines)


def test_only_video_needs_pyav(deploy, pixels, blobs_data, tmp_path):
    python = bare_python(tmp_path / "venv", deploy)
    on_device(python, deploy / "detect.py", blobs_data, "--draw", tmp_path / "drawn")
    result = on_device(python, deploy / "detect.py", write_video(tmp_path / "clip.mp4", pixels, 1), check=False)
    assert "requirements-video.txt" in result.stderr.splitlines()[-1]


def test_a_pin_that_needs_a_newer_python_leaves_older_ones_an_earlier_release(monkeypatch):
    real = requirements.importlib.metadata.metadata
    newer = message_from_string("Requires-Python: >=3.12")
    monkeypatch.setattr(
        requirements.importlib.metadata, "metadata", lambda name: newer if name == "numpy" else real(name)
    )
    lines = requirements.requirements(["onnxruntime"], {"onnxruntime": "1.32.0", "numpy": "2.5.0"}).splitlines()
    pins = [Requirement(line) for line in lines if line.startswith("numpy")]
    for python, allowed in (("3.11", "<=2.5.0"), ("3.13", "==2.5.0")):
        assert [str(pin.specifier) for pin in pins if pin.marker.evaluate({"python_version": python})] == [allowed]


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("system", ["Linux", "Darwin"])
def test_only_gnus_linker_gets_its_flag(system):
    command = subprocess.check_output(["make", "-nB", f"SYSTEM={system}", "EXECUTORCH=x"], cwd=TEMPLATES, text=True)
    assert ("--no-as-needed" in command, "-lexecutorch_backend_xnnpack" in command) == (system == "Linux", True)
