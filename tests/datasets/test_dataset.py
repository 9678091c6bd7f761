import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools import mask

from workbench.datasets import coco_fields as formats
from workbench.datasets.dataset import open_calibration, open_dataset
from workbench.device.system.errors import InputError


def relative(photos, folder):
    return [photo.path.relative_to(folder).as_posix() for photo in photos]


@pytest.mark.parametrize(
    ("annotations", "written", "actual"),
    [
        ("annotations/instances_val2017.json", "{}.png", "val2017/{}.png"),
        ("annotations/instances_val2017.json", "{}.png", "images/val2017/{}.png"),
        ("valid/_annotations.coco.json", "{}.png", "valid/{}.png"),
        ("annotations/instances_default.json", "{}.png", "images/default/{}.png"),
        ("annotations/instances_Validation.json", "day/{}.png", "images/Validation/day/{}.png"),
        ("validation/labels.json", "{}.png", "validation/data/{}.png"),
        ("result.json", "images\\7/{}.png", "images/{}.png"),
        ("result.json", "/data/local-files/?d=my%20photo%20{}.png", "images/my photo {}.png"),
        ("result.json", "C:\\Users\\Zoë\\Day\\{}.PNG", "day/{}.png"),
        ("annotations.json", "/elsewhere/cafe\u0301 {}.png", "café {}.png"),
        ("annotations/val.json", "{}.png", "val_photos/{}.png"),
    ],
)
def test_layouts(tmp_path, content, save, annotations, written, actual):
    for image in content["images"]:
        image["file_name"] = written.format(image["id"])
    expected = [actual.format(number) for number in (1, 2)]
    path = save(content, annotations, expected)
    by_folder, by_file = open_dataset(tmp_path), open_dataset(str(path))
    assert [photo.path for photo in by_folder.photos] == [photo.path for photo in by_file.photos]
    assert all(photo.path.samefile(tmp_path / name) for photo, name in zip(by_file.photos, expected, strict=True))
    assert by_folder.name == by_file.name
    assert str(tmp_path.parent) not in by_file.name


def test_validation_is_scored_and_train_calibrates(tmp_path, content, save):
    for split in ("train", "valid", "test"):
        save(content, f"{split}/_annotations.coco.json", [f"{split}/1.png", f"{split}/2.png"])
    for other in ("val_predictions.json", "annotations/captions_val.json", ".ipynb_checkpoints/val.json"):
        save([] if "predictions" in other else content, other, [])
    assert relative(open_dataset(tmp_path).photos, tmp_path) == ["valid/1.png", "valid/2.png"]
    assert relative(open_calibration(tmp_path).photos, tmp_path) == ["train/1.png", "train/2.png"]


def test_a_choice_of_splits_is_refused(tmp_path, content, save):
    save(content, "test.json"), save(content, "train.json")
    with pytest.raises(InputError, match=r"test\.json, train\.json"):
        open_dataset(tmp_path)


def test_a_damaged_validation_file_does_not_give_way_to_train(tmp_path, content, save):
    save(content, "train.json")
    (tmp_path / "val.json").write_text(json.dumps(content)[:50])
    with pytest.raises(InputError, match=r"val\.json is not valid JSON"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("namesake", ["train/2.png", "masks/2.png"])
def test_a_namesake_never_stands_in_for_a_missing_photo(content, save, namesake):
    with pytest.raises(InputError, match=r"2\.png is missing"):
        open_dataset(save(content, "annotations/val.json", ["val/1.png", namesake]))


def test_two_paths_do_not_collapse_into_one_file(content, save):
    content["images"][0]["file_name"], content["images"][1]["file_name"] = "day/1.png", "night/1.png"
    with pytest.raises(InputError, match="2 of 2 photos"):
        open_dataset(save(content))


def test_all_bad_photos_are_listed_at_once(tmp_path, content, save):
    content["images"] += [{"id": 3, "file_name": "3.png"}, {"id": 4, "file_name": "4.png"}]
    content["images"][1]["width"] = 320
    path = save(content, photos=["1.png", "2.png", "3.png"])
    (tmp_path / "3.png").write_bytes((tmp_path / "3.png").read_bytes()[:-40])
    with pytest.raises(InputError, match=r"(?s)3 of 4.*2\.png is 160×120.*320×120.*3\.png cannot.*4\.png is missing"):
        open_dataset(path)
    assert len(open_dataset(path, 1).photos) == 1
    assert len(open_dataset(path, photos=False).photos) == 4


def test_exif_policy(tmp_path, content, save):
    path = save(content)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (120, 160)).save(tmp_path / "1.png", exif=exif)
    assert open_dataset(path).notes == ["EXIF orientation turns or mirrors 1 of the 2 photos, and is applied."]
    with pytest.raises(InputError, match="fits with exif set to 'apply'"):
        open_dataset(path, exif="ignore")
    with pytest.raises(InputError, match="Did you mean 'ignore'"):
        open_dataset(path, exif="ignor")


def test_subsets(content, save):
    content["images"] = [{"id": number} for number in range(40, 0, -1)]
    path = save(content)

    def ids(count, seed=None):
        return [photo.id for photo in open_dataset(path, count, seed=seed, photos=False).photos]

    assert ids(3) == [40, 39, 38]
    assert ids(5, seed=0) == ids(20, seed=0)[:5] != ids(5, seed=1)
    assert open_dataset(path, 3, photos=False).description.startswith("the first 3 of 40 images of")
    assert open_dataset(path, 3, seed=0, photos=False).description.startswith("a random 3 (seed 0) of 40 images of")
    assert "50 images were asked for, and the dataset has 40." in open_dataset(path, 50, photos=False).notes
    with pytest.raises(InputError, match="at least 1"):
        ids(0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_key_ignores_form_and_place(content, save, encoding):
    content["categories"][0]["name"] = "café dog"
    key = open_dataset(save(content)).key
    content["categories"][0]["name"] = " cafe\u0301\u00a0dog\n"
    content["images"][0] |= {"id": "1", "width": None, "height": "120"}
    content["annotations"][0] |= {"id": None, "image_id": 1.0, "area": None, "iscrowd": None, "segmentation": None}
    content["annotations"][1] |= {"bbox": [130, 90, -70, "-60"], "iscrowd": False}
    path = save(content, "copy/annotations.json", ["copy/1.png", "copy/2.png"])
    path.write_text(json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False), encoding=encoding)
    assert open_dataset(path).key == key


def test_the_key_follows_everything_that_changes_a_score(tmp_path, content, save):
    path = save(content)
    keys = [open_dataset(path).key, open_dataset(path, 1).key, open_dataset(path, exif="ignore").key]
    keys.append(open_dataset(path, max_detections=300).key)
    for change in ({"bbox": [11, 20, 50, 40]}, {"area": 900}, {"ignore": 1}, {"iscrowd": 1}):
        content["annotations"][0] |= change
        keys.append(open_dataset(save(content)).key)
    content["categories"][0]["name"] = "cat"
    keys.append(open_dataset(save(content)).key)
    Image.new("RGB", (160, 120), "blue").save(tmp_path / "1.png")
    keys.append(open_dataset(path).key)
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("parent", ["animals", "dog", "Dog"])
def test_roboflows_parent_category_is_no_class(content, save, parent):
    content["categories"] = [
        {"id": 0, "name": parent, "supercategory": "none"},
        {"id": 1, "name": "dog", "supercategory": parent},
        {"id": 2, "name": "cat", "supercategory": parent},
    ]
    dataset = open_dataset(save(content))
    assert dataset.classes == ["dog", "cat"]
    assert dataset.boxes(1).tolist() == [[60, 30, 70, 60, 0]]


def test_repairs_are_reported(content, save):
    content["categories"].append({"id": 2, "name": "dog"})
    content["annotations"][1] |= {"category_id": 2, "area": 0}
    content["annotations"].append(content["annotations"][0] | {"image_id": 99})
    dataset = open_dataset(save(content))
    assert dataset.classes == ["dog (id 1)", "dog (id 2)"]
    for note, words in zip(dataset.notes, ["called 'dog'", "such as 99", "without an area"], strict=True):
        assert words in note


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("images", {"id": "7"}, "repeats image ids: 7"),
        ("images", {"id": None}, r"images\[0\].id is missing"),
        ("images", {"id": 1.5}, "whole number or text"),
        ("annotations", {"image_id": "a"}, "none has the id 'a'"),
        ("annotations", {"category_id": 4}, "category ids that it does not list: 4"),
        ("annotations", {"bbox": [1, 2, 3]}, r"annotations\[0\].bbox is \[1, 2, 3\]"),
        ("annotations", {"bbox": [1, 2, 3, float("nan")]}, "finite"),
        ("annotations", {"bbox": [0.1, 0.2, 0.5, 0.5]}, "fractions of the image"),
        ("annotations", {"bbox": [100, 80, 150, 110]}, "look like corners"),
    ],
)
def test_refusals_name_the_cause(content, save, part, change, message):
    content["annotations"] *= 3
    content[part] = [entry | change for entry in content[part]]
    with pytest.raises(InputError, match=message):
        open_dataset(save(content))


def test_what_is_not_a_dataset(tmp_path, content, save, monkeypatch):
    with pytest.raises(InputError, match="Did you mean 'coco-val2017'"):
        open_dataset("coco_val2017")
    with pytest.raises(InputError, match="no COCO annotation file"):
        open_dataset(tmp_path)
    with pytest.raises(InputError, match="holds a list"):
        open_dataset(save([]))
    monkeypatch.setattr(formats, "MAX_JSON_BYTES", 100)
    with pytest.raises(InputError, match="the limit is"):
        open_dataset(save(content))


def test_calibration_on_a_plain_folder(tmp_path, save):
    with pytest.raises(InputError, match="no images"):
        open_calibration(tmp_path)
    save({"camera": "north"}, "notes.json", ["b.JPG", "a/1.png", "c.png", ".thumbnails/1.png"])
    assert relative(open_calibration(str(tmp_path)).photos, tmp_path) == ["a/1.png", "b.JPG", "c.png"]


def test_the_sample_is_reproducible_and_apart_from_its_calibration(tmp_path, monkeypatch):
    first = open_dataset("sample")
    assert "smoke set, not COCO" in first.notes[0]
    assert pickle.loads(pickle.dumps(first.photos)) == first.photos
    assert not {photo.sha256 for photo in first.photos} & {photo.sha256 for photo in open_calibration("sample").photos}
    boxes = np.vstack([first.boxes(index) for index in range(first.total)])
    assert {first.classes[int(index)] for index in boxes[:, 4]} == {"person", "cat", "cup", "spoon"}
    assert np.histogram(boxes[:, 2] * boxes[:, 3], [0, 32**2, 96**2, np.inf])[0].min() >= 10

    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    open_dataset("sample").photos[3].path.write_bytes(b"BM")
    assert open_dataset("sample").key == first.key


def test_imports_are_light():
    code = "import sys, workbench.scoring.bootstrap; print({'torch', 'scipy', 'skimage'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def runs(x, y, width, height):
    pixels = np.zeros((120, 160), np.uint8, order="F")
    pixels[y : y + height, x : x + width] = 1
    return {"size": [120, 160], "counts": mask.encode(pixels)["counts"].decode()}


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"bbox": [], "segmentation": [[10, 20, 30, 20, 30, 40], [50, 50, 60, 50, 60, 60]]}, "Polygons"),
        ({"bbox": [0, 0, 0, 0], "segmentation": [10, 20, 60, 20, 60, 60]}, "Polygons"),
        ({"bbox": None, "segmentation": runs(10, 20, 50, 40)}, "masks"),
        ({"bbox": None, "segmentation": {"size": [120, 160], "counts": [1220, *[40, 80] * 49, 40, 12060]}}, "masks"),
        ({"bbox": [15, 15, 40, 50], "attributes": {"rotation": 270}}, "Rotated"),
        ({"bbox": [35, 40, 40, 50, 90], "segmentation": [[10, 20, 60, 20, 60, 60, 10, 60]]}, "Polygons"),
    ],
)
def test_other_shapes_give_their_enclosing_box(content, save, change, note):
    content["annotations"][0] |= change
    dataset = open_dataset(save(content))
    assert dataset.boxes(0)[0] == pytest.approx([10, 20, 50, 40, 0])
    assert note in dataset.notes[0]


def test_ignored_objects_and_federated_labels_are_noted(content, save):
    content["annotations"][0]["ignore"] = 1
    content["images"][0]["neg_category_ids"] = []
    dataset = open_dataset(save(content))
    assert len(dataset.boxes(0)) == 0
    assert ["neither way" in dataset.notes[0], "LVIS" in dataset.notes[1]] == [True, True]


def test_a_file_with_cocos_name_is_not_thereby_coco(content, save, shared):
    assert "COCO" not in str(open_dataset(save(content, "instances_val2017.json")).notes)
    assert "the whole of COCO val2017" in str(open_dataset(shared / "coco", 2).notes)


def test_calibration_draws_from_the_whole_split_and_prefers_objects(content, save):
    content["images"] = [{"id": number, "file_name": "1.png"} for number in range(600)]
    content["annotations"] = [content["annotations"][0] | {"image_id": number} for number in range(100, 600)]
    drawn = [photo.id for photo in open_calibration(save(content)).photos]
    assert [number // 10 for number in drawn] == list(range(10, 60))
    assert {number % 2 for number in drawn} == {0, 1}
    assert drawn == [photo.id for photo in open_calibration(save(content)).photos]
