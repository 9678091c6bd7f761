import numpy as np
import pytest

from workbench.device.schema.manifest import Manifest
from workbench.device.system.errors import InputError
from workbench.processing.decoders import postprocess

BOX = [10, 20, 40, 60]
FOUND = [10, 20, 30, 40, 0.5, 2]


def decoded(columns, *outputs, **more):
    manifest = Manifest(**{"size": 100, "decoder": "rows", "columns": columns.split(), "classes": list("abc")} | more)
    return np.asarray(postprocess([np.array(output) for output in outputs], (100, 100), manifest))


@pytest.mark.parametrize("count", [0, 1, 2, 4, 6])
@pytest.mark.parametrize("batch", [(), (1,)])
@pytest.mark.parametrize("cuts", [(), (4,), (5,), (4, 5)])
def test_columns_may_be_spread_over_outputs_in_any_way(count, batch, cuts):
    parts = np.split(np.tile([*BOX, 0.5, 2], (*batch, count, 1)), cuts, axis=-1)
    outputs = [part[..., 0] if part.shape[-1] == 1 else part for part in parts]
    np.testing.assert_allclose(decoded("box score class", *outputs, [count]), np.tile(FOUND, (count, 1)))


def test_objectness_scales_the_scores_and_later_columns_are_ignored():
    rows = [[[*BOX, 0.8, 0, 0, 0.625, 9, 9], [*BOX, 0, 1, 1, 1, 9, 9]]]
    np.testing.assert_allclose(decoded("box objectness scores", rows), [FOUND])
    np.testing.assert_allclose(decoded("box objectness score class", [[*BOX, 0.8, 0.625, 2]]), [FOUND])


def test_without_class_names_the_scores_take_the_columns_that_are_left():
    np.testing.assert_allclose(decoded("scores box", [[0, 0, 0.5, *BOX]], classes=[]), [FOUND])


def test_the_number_of_classes_is_part_of_what_decides_detections():
    few, many = (Manifest(size=9, decoder="rows", classes=list(names)) for names in ("ab", "abc"))
    assert few.processing() != many.processing()


def test_nms_is_applied_only_when_asked_for():
    rows = [[*BOX, 0.4, 2], [*BOX, 0.5, 2], [-1] * 6]
    assert len(decoded("box score class", rows)) == 2
    np.testing.assert_allclose(decoded("box score class", rows, nms=True), [FOUND])
    logits = [[-99, -99, 0], [-99, -99, -1]]
    assert decoded("", [BOX, BOX], logits, decoder="sigmoid", box_format="xyxy", nms=True)[:, 5].tolist().count(2) == 1


@pytest.mark.parametrize(
    ("columns", "outputs", "message"),
    [
        ("score class", [np.ones((2, 6))], "must name `box`"),
        ("box objectness", [np.ones((2, 6))], "must name `box`"),
        ("box score score", [np.ones((2, 6))], "each once"),
        ("box objectness scores", [np.ones((1, 2, 7))], "with 3 scores"),
        ("box scores", [np.ones((1, 9, 4)), np.ones((1, 3, 9))], "rows decoder reads"),
        ("box score class", [np.ones((2, 5, 6))], "rows decoder reads"),
        ("box class score", [[[*BOX, 0.5, 2]]], "holds fractions"),
    ],
)
def test_columns_that_do_not_fit_are_refused(columns, outputs, message):
    with pytest.raises(InputError, match=message):
        decoded(columns, *outputs)


def test_a_function_stands_in_for_the_decoder_and_gets_our_geometry():
    manifest = Manifest(size=100, resize="letterbox", decoder="sigmoid", outputs=[1, 0], box_format="yxyx")

    def mine(scores, boxes):
        return boxes[0], scores[0].max(axis=1), scores[0].argmax(axis=1)

    outputs = [np.array([[[0.1, 0.7]]]), np.array([[[10, 35, 40, 60]]])]
    np.testing.assert_allclose(postprocess(outputs, (100, 200), manifest, mine), [[20, 20, 60, 50, 0.7, 1]], 1e-6)
    with pytest.raises(InputError, match="A decoder must return"):
        postprocess(outputs, (100, 200), manifest, lambda scores, boxes: (scores, boxes))


def test_a_manifest_cannot_name_code():
    with pytest.raises(InputError, match="Unknown decoder"):
        decoded("", [BOX], decoder="os:getcwd")
