"""When pictures are decisive about a model's scale and colour."""

import numpy as np
import pytest

from dualplane.inference.loading import SCALES
from dualplane.schemas.wire.results import Detection
from dualplane.vision.pixel_format import (
    MAX_PICTURES,
    Candidates,
    FormatUndecided,
    PixelFormat,
    agreement_of_boxes,
    agreement_of_vectors,
    choose_format,
    pair_up,
)

UNIT, IMAGENET, BYTES = PixelFormat("0-1", "rgb"), PixelFormat("imagenet", "rgb"), PixelFormat("0-255", "bgr")


def chosen(usual, figures, presumption="usual"):
    """`figures` are by scale, and the same for both colours."""
    candidates = Candidates(list(SCALES), ["rgb", "bgr"], usual, presumption)
    return choose_format(candidates, lambda pixels: np.ones(6) * figures.get(pixels.scale, 0))[0]


def test_a_legacy_yolox_gets_the_colour_that_goes_with_its_scale():
    assert chosen([BYTES, IMAGENET], {"imagenet": 1, "-1..1": 0.7}) == IMAGENET


def test_what_is_usual_stands_against_a_small_lead_and_against_two_lucky_pictures():
    assert chosen([UNIT], {"0-1": 0.9, "imagenet": 1}) == UNIT
    assert chosen([UNIT], {"imagenet": np.array([2, 2, 0, 0, 0, 0])}) == UNIT


@pytest.mark.parametrize(
    ("usual", "figures", "presumption", "named"),
    [
        ([UNIT], {"0-1": 0.3, "-1..1": 0.95, "imagenet": 1}, "usual", "imagenet or -1..1"),
        ([UNIT], {"0-1": 0.3, "imagenet": np.array([9, 0.2, 0.2, 0, 0, 0])}, "usual", "0-1"),
        ([UNIT], {"0-1": 0.8, "imagenet": np.array([2, 2, 1, 0.5, 0.3, 0.2])}, "usual", "imagenet or 0-1"),
        ([UNIT, IMAGENET], {"0-1": 1, "imagenet": 0.95}, None, "0-1 or imagenet"),
        ([UNIT, IMAGENET], {"imagenet": 1, "-1..1": 0.95}, None, "imagenet or -1..1"),
    ],
)
def test_it_asks_and_names_the_scales_that_are_left(usual, figures, presumption, named):
    with pytest.raises(FormatUndecided, match=f"set scale .*{named}"):
        chosen(usual, figures, presumption)


def test_it_asks_if_the_other_colour_order_does_better_but_not_clearly():
    figures = {UNIT: np.full(6, 0.8), PixelFormat("0-1", "bgr"): np.array([2, 2, 1, 0.5, 0.3, 0.2])}
    candidates = Candidates(list(SCALES), ["rgb", "bgr"], [UNIT], "usual")
    with pytest.raises(FormatUndecided, match="though bgr did better; set scale to 0-1, and colour"):
        choose_format(candidates, lambda pixels: figures.get(pixels, np.zeros(6)))


def test_the_usual_scale_has_no_claim_once_the_colour_order_is_not_the_usual_one():
    candidates = Candidates(list(SCALES), ["rgb", "bgr"], [IMAGENET], "usual")

    def agreement(pixels):
        return np.full(6, 1 if pixels.colour == "bgr" else 0.5) * (pixels.scale in ("imagenet", "-1..1"))

    with pytest.raises(FormatUndecided, match=r"set scale \(-1..1 or imagenet\)"):
        choose_format(candidates, agreement)


def test_what_is_usual_is_called_a_guess_if_another_scale_does_as_well():
    candidates = Candidates(list(SCALES), ["rgb"], [IMAGENET], "usual")
    _, reason = choose_format(candidates, lambda pixels: np.ones(6) * (pixels.scale in ("imagenet", "-1..1")))
    assert reason == "usual, but it is a guess, since 6 pictures do not rule out -1..1"


def test_it_does_not_advise_more_pictures_than_it_would_use():
    with pytest.raises(FormatUndecided, match=r"trained with$"):
        choose_format(Candidates(list(SCALES), ["rgb"], [UNIT], None), lambda _: np.ones(MAX_PICTURES))


def test_many_certain_boxes_count_for_nothing_unless_the_mirror_image_has_them():
    def boxes(score, *lefts):
        return [Detection(label="person", score=score, box=(left, 0, left + 10, 20)) for left in lefts]

    def agreement(found, mirrored):
        return agreement_of_boxes([pair_up(found, mirrored, 200)])[0]

    assert agreement(boxes(0.8, 10), boxes(0.5, 180)) == pytest.approx(0.4)
    assert agreement([], boxes(1, 0)) == 0
    half_by_chance = boxes(1, *range(0, 100, 10)), boxes(1, *range(50, 150, 10))
    assert (len(pair_up(*half_by_chance, 200).twice), agreement(*half_by_chance)) == (5, 0)
    assert agreement(boxes(1, *range(0, 200, 10)), boxes(1, *range(20, 200, 10))) > 15


def test_vectors_agree_if_a_picture_is_nearer_its_copy_than_the_others():
    vectors = np.eye(4, 32, dtype=np.float32)
    assert agreement_of_vectors(vectors, 0.8 * vectors).min() > 2
    assert agreement_of_vectors(vectors, np.roll(vectors, 1, axis=0)).max() < 1
    assert not agreement_of_vectors(vectors[:, :8], vectors[:, :8]).any()
    assert not agreement_of_vectors(0 * vectors, 0 * vectors).any()
