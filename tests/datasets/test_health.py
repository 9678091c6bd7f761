"""Datasets that would distort any model's AP, and those that only look so."""

import shutil

import numpy as np
import pytest
from PIL import Image

from workbench.datasets.dataset import open_calibration, open_dataset, open_photos
from workbench.device.system.errors import InputError

SCENE = np.kron(np.random.default_rng(0).integers(40, 160, (6, 8, 3)), np.ones((40, 40, 1)))  # 320 by 240


def frame(root, name, place, side=40, size=(320, 240)):
    """A still camera's photo of one bright object, with noise of its own, and its label."""
    random = np.random.default_rng(list(name.encode()))
    pixels, x, y = SCENE + random.normal(0, 5, SCENE.shape), 10 + 25 * place, 100
    pixels[y : y + side, x : x + side] += 80
    photo, label = root / "images" / name, (root / "labels" / name).with_suffix(".txt")
    for path in (photo, label):
        path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize(size).save(photo)
    label.write_text(f"0 {(x + side / 2) / 320} {(y + side / 2) / 240} {side / 320} {side / 240}")
    (root / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [thing]")


def doubts(data):
    return " ".join(notice.text for notice in open_dataset(data).notices if notice.bars_shipping)


@pytest.fixture
def clip(tmp_path):
    for place in range(5):
        frame(tmp_path, f"val/{2 * place}.png", 2 * place)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "size"), [("{}.png", (320, 240)), ("renamed-{}.jpg", (320, 240)), ("{}.jpg", (160, 120))]
)
def test_a_twin_in_the_train_split(clip, name, size):
    for place in range(5):
        frame(clip, f"train/{name.format(2 * place + 1)}", 2 * place, size=size)
    assert "5 of the 5 scored photos that were compared have a twin in the train split" in doubts(clip)


def test_twins_are_found_by_their_names_in_a_large_train_split(clip, monkeypatch):
    monkeypatch.setattr("workbench.datasets.health.OTHERS", 0)
    for place in range(5):
        frame(clip, f"train/{2 * place + 1}.png", 2 * place)
    assert "5 of the 5" in doubts(clip)


@pytest.mark.parametrize("side", [4, 40])
def test_a_still_camera_whose_objects_move_has_no_twins(tmp_path, side):
    for place in range(10):
        frame(tmp_path, f"{'train' if place % 2 else 'val'}/{place}.png", place, side)
    assert not open_dataset(tmp_path).notices


@pytest.mark.parametrize(
    ("old", "new"), [("images/val/2.png", "images/val/2.jpg.png"), ("labels/val/2.txt", "labels/val/day/2.txt")]
)
def test_labels_that_miss_their_photos(clip, old, new):
    (clip / new).parent.mkdir(exist_ok=True)
    (clip / old).rename(clip / new)
    assert "1 of the 5 photos seem to have lost their labels" in doubts(clip)


def test_many_labels_without_any_photo(clip):
    for number in (0, 2):
        (clip / f"images/val/{number}.png").unlink()
    assert "2 of the 5 labelled photos are missing" in doubts(clip)


def test_backgrounds_and_a_list_of_some_photos_raise_no_doubt(clip):
    (clip / "labels/val/0.txt").unlink()
    assert not doubts(clip)
    (clip / "val.txt").write_text("images/val/0.png\nimages/val/2.png")
    (clip / "data.yaml").write_text("val: val.txt\nnames: [thing]")
    assert not doubts(clip)
    (clip / "labels/val/0.png.txt").write_text("0 0.5 0.5 0.1 0.1")
    assert "lost their labels" in doubts(clip)


def test_a_list_needs_only_the_photos_that_it_names(clip):
    (clip / "val.txt").write_text("images/val/0.png")
    (clip / "data.yaml").write_text("val: val.txt\nnames: [thing]")
    for number in (2, 4, 6):
        (clip / f"images/val/{number}.png").unlink()
    assert not doubts(clip)


def test_a_twin_with_a_box_of_no_size(clip):
    frame(clip, "train/1.png", 0)
    (clip / "labels/val/0.txt").write_text("0 0.5 0.5 0 0\n0 1.2 1.2 0.1 0.1")
    assert "1 of the 5" in doubts(clip)


def test_coco_boxes_that_miss_their_photos(content, save):
    content["annotations"][1]["image_id"] = "2.png"
    assert "lost their labels" in doubts(save(content))


@pytest.mark.parametrize("suffix", ["HEIC", "heif", "dng"])
def test_a_format_that_is_not_read_is_named_unless_it_was_converted(clip, suffix):
    (clip / f"images/val/2.{suffix}").write_bytes(b"\0\0\0\x18ftypheic")
    assert len(open_dataset(clip).photos) == 5
    (clip / "images/val/2.png").unlink()
    for opened in (open_dataset, open_calibration):
        with pytest.raises(InputError, match=f"in the {suffix.upper()} format"):
            opened(clip)


def test_photos_without_labels_are_for_timing(clip, tmp_path_factory):
    frame(clip, "train/9.png", 9)
    assert open_photos(clip, 1).photos[0].path == clip / "images/val/0.png"
    plain = shutil.copytree(clip / "images/val", tmp_path_factory.mktemp("camera") / "day/photos")
    shutil.rmtree(clip / "labels")
    for folder in (clip, plain):
        with pytest.raises(InputError, match="--untrained"):
            open_dataset(folder)
        assert len(open_photos(folder, 3).photos) == 3
    with pytest.raises(InputError, match="There is no"):
        open_photos(clip / "absent", 1)
