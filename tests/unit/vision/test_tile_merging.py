"""Two tiles side by side, which both show the strip from x = 400 to 500."""

import pytest

from dualplane.schemas.wire.results import Detection
from dualplane.vision.detections import DetectionArrays
from dualplane.vision.tile_merging import View, merge_views

AREAS = {"frame": (0, 0, 900, 500), "left": (0, 0, 500, 500), "right": (400, 0, 900, 500)}


def seen(x1, x2, score=0.8, y1=100, y2=200, label="person", **fields):
    return Detection(label=label, score=score, box=(x1, y1, x2, y2), **fields)


def merged(**found):
    return list(merge_views([View(area, DetectionArrays.of(found.get(name, []))) for name, area in AREAS.items()]))


CASES = {
    "nothing": ({}, []),
    "whole in both tiles": ({"left": [seen(420, 460)], "right": [seen(421, 462, 0.7)]}, [seen(420, 460)]),
    "a surer piece gives only its score": (
        {"left": [seen(485, 500, 0.9)], "right": [seen(485, 530, 0.2)]},
        [seen(485, 530, 0.9)],
    ),
    "a piece with another label": (
        {"left": [seen(485, 500, 0.5, label="bottle")], "right": [seen(485, 530)]},
        [seen(485, 530)],
    ),
    "a piece of what the other tile shows to be nothing": ({"left": [seen(480, 500)]}, []),
    "two who overlap, each sure in another tile": (
        {"left": [seen(420, 460), seen(432, 472, 0.6)], "right": [seen(420, 460, 0.6), seen(432, 472, 0.79)]},
        [seen(420, 460), seen(432, 472, 0.79)],
    ),
    "wider than the overlap": ({"left": [seen(300, 500)], "right": [seen(400, 620, 0.6)]}, [seen(300, 620)]),
    "pieces of two objects": (
        {"left": [seen(300, 500)], "right": [seen(400, 620, 0.6, y1=250, y2=350)]},
        [seen(300, 500), seen(400, 620, 0.6, y1=250, y2=350)],
    ),
    "a large one in the frame, with its pieces and a small one before it": (
        {
            "frame": [seen(250, 700, y1=50, y2=450)],
            "left": [seen(250, 500, 0.7, y1=50, y2=450), seen(300, 330, 0.5)],
            "right": [seen(400, 600, 0.6, y1=60, y2=200)],
        },
        [seen(250, 700, y1=50, y2=450), seen(300, 330, 0.5)],
    ),
    "a group that the frame shows as one": (
        {"frame": [seen(100, 220, 0.4)], "left": [seen(100, 140), seen(140, 180), seen(180, 220)]},
        [seen(100, 140), seen(140, 180), seen(180, 220)],
    ),
    "a group that the frame shows as one, whose last member is on the seam": (
        {
            "frame": [seen(250, 500, 0.2)],
            "left": [seen(250, 300), seen(320, 370), seen(420, 498)],
            "right": [seen(402, 498, 0.7)],
        },
        [seen(250, 300), seen(320, 370), seen(402, 498)],
    ),
    "a speck that the frame takes for something else": (
        {"frame": [seen(90, 160, 0.4, label="kite")], "left": [seen(100, 150)]},
        [seen(100, 150)],
    ),
    "a speck that the frame is surer of": (
        {"frame": [seen(98, 135, 0.9, y2=165, label="kite")], "left": [seen(100, 130, y2=160)]},
        [seen(100, 130, y2=160)],
    ),
    "an arm": ({"left": [seen(100, 150), seen(98, 118, 0.4)]}, [seen(100, 150)]),
    "what the frame tells apart stays apart": (
        {"frame": [seen(100, 150), seen(98, 118, 0.4)]},
        [seen(100, 150), seen(98, 118, 0.4)],
    ),
    "a surface that fills a tile": ({"left": [seen(10, 490, y1=5, y2=480)]}, []),
    "at the frame's own edge": ({"left": [seen(0, 30, y1=420, y2=500)]}, [seen(0, 30, y1=420, y2=500)]),
}


@pytest.mark.parametrize(("found", "wanted"), CASES.values(), ids=CASES)
def test_each_object_has_one_box(found, wanted):
    assert merged(**found) == wanted


def test_an_outline_stays_with_its_box_and_a_joined_object_has_the_outline_and_key_points_of_all_its_pieces():
    whole = seen(100, 150, outline=((110, 110), (140, 110), (140, 190)))
    left = seen(300, 500, 0.7, outline=((300, 200), (500, 100), (500, 200)), keypoints=((310, 190, 0.9), (499, 9, 0.1)))
    right = seen(
        400, 620, 0.6, outline=((400, 150), (500, 100), (620, 200), (400, 200)), keypoints=((401, 9, 0), (610, 190, 1))
    )
    first, joined = merged(left=[whole, left], right=[right])
    assert first == whole
    assert sorted(joined.outline) == [(300, 200), (500, 100), (620, 200)]
    assert joined.keypoints == ((310, 190, 0.9), (610, 190, 1))
