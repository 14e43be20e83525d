"""What `apply` refuses of masks, limits on size and thresholds."""

import pytest

from dualplane.gateway.state.site_plan import check_stream
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.site.error_messages import validate
from dualplane.schemas.site.spec import StreamSpec
from tests.support.fakes.cluster import MODEL


def area(left, top, right, bottom, **others):
    return {"points": [[left, top], [right, top], [right, bottom], [left, bottom]], **others}


DOOR = {"zones": {"door": area(0.4, 0.4, 0.6, 0.9, labels=["person"])}}
GATE = {"lines": {"gate": {"points": [[0, 0.5], [1, 0.5]]}}}
HALVES = {"a": {"points": [[0, 0], [1, 0], [1, 1]]}, "b": {"points": [[0, 0], [0, 1], [1, 1]]}}


def check(settings, finds=("person", "car")):
    spec = validate(StreamSpec, {"model": "m"} | settings)
    check_stream("t/cam", spec, {"m": MODEL.model_copy(update={"finds": finds})})
    return spec


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"masks": {"a": area(0, 0, 1, 1)}}, "the mask a hides the whole picture"),
        ({"masks": {"a": area(0, 0, 1, 1, only="motion")}}, "the mask a hides the whole picture"),
        ({"masks": {"a": area(0, 0, 1, 1, labels=["car", "person"])}}, "the mask a hides the whole picture"),
        ({"masks": HALVES}, "the masks a, b together hide the whole picture"),
        (DOOR | {"masks": {"a": area(0.4, 0.4, 0.6, 0.9)}}, "the mask a hides all of the zone door"),
        (DOOR | {"masks": {"a": area(0, 0, 1, 1, labels=["person"])}}, "all of the zone door"),
        ({"zones": {"z": area(0.1, 0.1, 0.101, 0.101)}, "masks": {"a": area(0, 0, 0.2, 0.2)}}, "all of the zone z"),
        (GATE | {"masks": {"a": area(0, 0, 1, 0.5)}}, "a side of the line gate"),
        ({"masks": {"a": area(0, 0, 1, 0.5, labels=["persn"])}}, "no label 'persn'; did you mean 'person'"),
        ({"masks": {"a": area(0, 0, 1, 0.5, labels=["car"], only="motion")}}, "motion has no label"),
        ({"thresholds": {"cars": 0.5}}, "no label 'cars'; did you mean 'car'"),
        ({"thresholds": {"car": 70}}, "write a share such as 60%"),
        ({"max_area": {"cars": 0.5}}, "no label 'cars'"),
        ({"min_area": "5000"}, "min_area: an area is a share of the picture, not pixels"),
        ({"min_area": {"car": 5000}}, "min_area.car: an area is a share of the picture, not pixels"),
        ({"max_area": "0%"}, "too small"),
        ({"min_area": "10%", "max_area": {"car": "5%"}}, "no car can cover from 10% to 5%"),
    ],
)
def test_what_can_never_work_is_refused(settings, words):
    with pytest.raises(InvalidInput, match=words):
        check(settings)


@pytest.mark.parametrize(
    ("settings", "is_hidden_from_gate"),
    [
        (DOOR | {"masks": {"a": area(0, 0, 1, 1, labels=["car"])}}, False),
        (DOOR | {"masks": {"a": area(0, 0, 1, 0.88)}}, True),
        (DOOR | {"masks": {"a": area(0.3, 0.3, 0.7, 1, only="motion")}}, True),
        (GATE | {"masks": {"a": area(0, 0, 1, 0.4, only="detections")}}, False),
        (GATE | {"masks": {"a": area(0, 0, 0.7, 1)}}, True),
        ({"thresholds": {"*": 0.5, "car": "5%"}, "min_area": {"*": "1%"}}, False),
    ],
)
def test_what_leaves_something_to_see_is_accepted(settings, is_hidden_from_gate):
    assert bool(check(settings | {"motion": True}).motion_masks) == is_hidden_from_gate
    assert check(settings).motion_masks == ()  # So that an edit of them does not reconnect the camera.


def test_a_model_that_finds_no_objects_can_have_masks_only_for_its_gate():
    masks = {"masks": {"a": area(0, 0, 0.3, 0.1)}}
    assert check(masks | {"motion": True}, finds=()).motion_masks
    for settings in (masks, {"min_area": 0.1}, {"thresholds": {"*": 0.5}}):
        with pytest.raises(InvalidInput, match="finds no objects"):
            check(settings, finds=())
