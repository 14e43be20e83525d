from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualplane.schemas.site.models import Fit
from dualplane.vision.decoders.base import Reporting
from dualplane.vision.decoders.boxes import report
from dualplane.vision.preprocessing import Preprocessing, Preprocessor

REPORTING = Reporting(("a",), threshold=0.1, top_k=1)
sides = st.integers(1, 700)


@settings(derandomize=True, deadline=None, database=None)
@given(sides, sides, st.sampled_from(["stretch", "letterbox", "letterbox_top_left", "short_side"]))
def test_the_whole_input_maps_back_to_the_whole_frame(width, height, fit):
    pixels, placement = Preprocessor(Preprocessing(fit=fit, size=64), None).fit(np.zeros((height, width, 3), np.uint8))
    assert pixels.shape[1::-1] == placement.input
    whole = np.array([[0, 0, *placement.input]], np.float32)
    assert report(whole, np.ones(1), np.array([0]), placement, REPORTING).detections[0].box == (
        0,
        0,
        width,
        height,
    )


def mapped_back(box, placement):
    found = report(np.array([box], np.float32), np.ones(1), np.array([0]), placement, REPORTING).detections
    return found[0].box if found else None


@pytest.mark.parametrize("fit", get_args(Fit))
@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.tuples(*[st.integers(40, 500)] * 2), st.tuples(*[st.integers(64, 200)] * 2), st.booleans(), st.data())
def test_a_patch_is_found_where_it_was_painted(fit, frame, size, is_fixed, data):
    preprocessor = Preprocessor(Preprocessing(fit=fit, size=size), size if is_fixed else None)
    pixels = np.zeros((*frame[::-1], 3), np.uint8)
    placement = preprocessor.fit(pixels)[1]
    left, top, right, bottom = map(int, mapped_back((0, 0, *placement.input), placement))
    x1, y1 = (data.draw(st.integers(low, low + (high - low) // 4)) for low, high in ((left, right), (top, bottom)))
    x2, y2 = (data.draw(st.integers(high - (high - low) // 4, high)) for low, high in ((left, right), (top, bottom)))
    pixels[y1:y2, x1:x2] = 255
    rows, columns = np.nonzero(preprocessor.fit(pixels)[0][..., 0] > 127)
    found = mapped_back((columns.min(), rows.min(), columns.max() + 1, rows.max() + 1), placement)
    assert (np.abs(np.subtract(found, (x1, y1, x2, y2))) <= np.array(placement.scale * 2) + 0.5).all()


@pytest.mark.parametrize("fit", get_args(Fit))
@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(sides, sides, st.tuples(*[st.floats(-200, 200, width=32)] * 4))
def test_any_box_is_dropped_or_lies_within_the_frame(fit, width, height, box):
    _, placement = Preprocessor(Preprocessing(fit=fit), (96, 64)).fit(np.zeros((height, width, 3), np.uint8))
    if found := mapped_back(box, placement):
        assert 0 <= found[0] < found[2] <= width
        assert 0 <= found[1] < found[3] <= height


@pytest.mark.parametrize(("fit", "top"), [("letterbox", 16), ("letterbox_top_left", 0)])
def test_a_letterbox_is_filled_with_grey(fit, top):
    pixels, _ = Preprocessor(Preprocessing(fit=fit), (64, 64)).fit(np.zeros((100, 200, 3), np.uint8))
    assert pixels[:, 0, 0].tolist() == [114] * top + [0] * 32 + [114] * (32 - top)


@pytest.mark.parametrize(
    ("frame", "wanted"), [((640, 480), (427, 320)), ((90, 160), (320, 569)), ((4000, 500), (640, 80))]
)
def test_short_side_keeps_the_aspect_and_caps_the_long_side(frame, wanted):
    preprocessor = Preprocessor(Preprocessing(fit="short_side", size=320), None)
    assert preprocessor.fit(np.zeros((*frame[::-1], 3), np.uint8))[1].input == wanted


def test_crop_takes_the_centre():
    frame = np.zeros((100, 300, 3), np.uint8)
    frame[25:75, 125:175] = 200
    pixels, placement = Preprocessor(Preprocessing(fit="crop", crop_share=0.5, size=20), None).fit(frame)
    assert (pixels == 200).all()
    assert (placement.offset, placement.scale) == ((125, 25), (2.5, 2.5))


@pytest.mark.parametrize(
    ("preprocessing", "wanted"),
    [
        (Preprocessing(), [(1 - 0.485) / 0.229, (0.2 - 0.456) / 0.224, -0.406 / 0.225]),
        (Preprocessing(colour="bgr", mean=(0, 0, 0), std=(1, 1, 1)), [0, 51, 255]),
    ],
)
def test_channels_are_ordered_and_normalised(preprocessing, wanted):
    batch = Preprocessor(preprocessing, None).normalise(np.full((2, 2, 5, 3), (255, 51, 0), np.uint8))
    assert batch.shape == (2, 3, 2, 5)
    assert batch[1, :, 1, 4] == pytest.approx(wanted, abs=1e-5)
