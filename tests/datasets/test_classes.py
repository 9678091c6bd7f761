import pytest

from workbench.datasets.classes import COCO_CLASSES, ClassMatch, lacking_notices, match_classes
from workbench.device.system.errors import InputError


def test_coco_has_80_classes_up_to_id_90():
    assert (len(set(COCO_CLASSES.values())), COCO_CLASSES[1], COCO_CLASSES[90]) == (80, "person", "toothbrush")


def test_case_and_spacing_do_not_matter():
    model = {3: "Traffic Light", 7: "hot dog", 8: "café", 9: "kite"}
    found = match_classes(model, ["bus", "hot-dog", "traffic_light", "CAFE\u0301"], {})
    assert found == ClassMatch({3: 2, 7: 1, 8: 3}, ["kite"], ["bus"])


def test_an_override_goes_first_and_may_merge_classes():
    found = match_classes({0: "car", 1: "truck", 2: "bus"}, ["car", "vehicle"], {"Car": "vehicle", "truck": "Vehicle"})
    assert found == ClassMatch({0: 1, 1: 1}, ["bus"], ["car"])


def test_names_that_differ_only_slightly_stay_apart():
    assert match_classes({0: "a", 1: "A", 2: "rh-"}, ["A", "a", "Rh", "Rh-"], {}).index == {0: 1, 1: 0, 2: 3}


@pytest.mark.parametrize(
    ("dataset", "override", "message"),
    [
        (["human"], {"person": "humn"}, "dataset class 'humn'. Did you mean 'human'"),
        (["human"], {}, r"No class of the model \(person\).*\(human\)"),
        (["Person", "PERSON"], {}, "'Person' or 'PERSON'"),
    ],
)
def test_refusals(dataset, override, message):
    with pytest.raises(InputError, match=message):
        match_classes({1: "person"}, dataset, override)


def test_older_spellings_match_either_way_unless_both_are_classes():
    old, new = ["motorbike", "aeroplane", "sofa", "tvmonitor"], ["motorcycle", "airplane", "couch", "TV"]
    for model, dataset in ((old, new), (new, old)):
        assert match_classes(dict(enumerate(model)), dataset, {}).index == {0: 0, 1: 1, 2: 2, 3: 3}
    assert match_classes({0: "sofa", 1: "couch"}, ["couch"], {}).index == {1: 0}
    assert match_classes({0: "sofa"}, ["couch", "sofa"], {}).index == {0: 1}


def test_classes_that_the_model_lacks_are_named_with_their_cost():
    match = match_classes({0: "car", 1: "bus", 2: "lift"}, ["car", "bus", "forklift", "unseen"], {})
    [(_, warning)] = lacking_notices(match, {"car": 80, "bus": 40, "forklift": 0}, {"car": 9, "bus": 2, "forklift": 6})
    assert all(words in warning for words in ("forklift (6 objects)", "costs 20.0 AP", "average 60.0", "(lift)"))
    assert "unseen" not in warning
    assert lacking_notices(match, {"car": 80}, {"car": 9}) == []
