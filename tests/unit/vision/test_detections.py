import pytest

from dualplane.schemas.wire.results import Classification, Detection
from dualplane.vision.detections import DetectionArrays
from dualplane.vision.errors import ModelError

RED = [Classification(label="red", score=0.8)]
GIVEN = [
    Detection(label="cat", score=0.2, box=(0, 0, 10, 10)),
    Detection(label="car", score=0.9, box=(0.1, 2, 30.3, 40), classes=RED, track_id=7),
]


def test_arrays_read_like_the_list_that_they_were_made_of():
    arrays = DetectionArrays.of(GIVEN)
    assert (list(arrays), arrays[-1], arrays[:1], len(arrays)) == (GIVEN, GIVEN[-1], GIVEN[:1], 2)
    assert DetectionArrays.of([]).scaled(2, 2) == []


def test_a_detection_keeps_its_other_fields_when_it_is_chosen_scaled_and_tracked():
    arrays = DetectionArrays.of(GIVEN)
    strong = arrays.select(arrays.reaching(0.5)).scaled(1.5, 2)
    assert strong.with_fields({0: {"track_id": 3}}).build([0]) == [
        Detection(label="car", score=0.9, box=(0.2, 4, 45.5, 80), classes=RED, track_id=3)
    ]
    assert [each.classes for each in arrays.with_fields({0: {"classes": RED}})] == [RED, RED]


def test_a_label_may_have_a_threshold_above_or_below_the_usual_one():
    assert DetectionArrays.of(GIVEN).reaching(0.5, {"cat": 0.2, "car": 0.95}) == [0]
    assert DetectionArrays.of(GIVEN).reaching(0.5, {"cat": 0.2}) == [0, 1]


def test_a_box_that_no_result_could_hold_is_refused_before_the_tracker_sees_it():
    with pytest.raises(ModelError, match="NaN"):
        DetectionArrays.of([GIVEN[0].model_copy(update={"box": (0, 0, float("nan"), 1)})])


def test_outlines_and_key_points_are_scaled_and_shifted_with_their_box():
    shapes = {"outline": ((0, 0), (10, 0), (5, 10)), "keypoints": ((4, 6, 0.75),)}
    [moved] = DetectionArrays.of(GIVEN[:1]).with_fields({0: shapes}).scaled(2, 3, shift=(100, 50))
    assert moved.box == (100, 50, 120, 80)
    assert moved.outline == ((100, 50), (120, 50), (110, 80))
    assert moved.keypoints == ((108, 68, 0.75),)


def test_a_detection_without_them_is_written_without_their_names():
    assert not {"outline", "keypoints"} & set(GIVEN[0].model_dump())
