"""One object is counted once, whatever a real detector makes of it."""

import random

import pytest

from dualplane.schemas.wire.results import Detection
from tests.support.samples.walks import RIGHT_HALF, STILL, UPWARDS, at, events, kinds, results, walk

RATES = [2, 5, 25]


def boxed(x1, y1, x2, y2, label="person", score=0.9):
    """What shows of it in the frame, if a detector would find that."""
    box = [1000 * min(max(each, 0), 1) for each in (x1, y1, x2, y2)]
    shown = (box[2] - box[0]) * (box[3] - box[1]) / (1e6 * (x2 - x1) * (y2 - y1))
    return [Detection(label=label, score=score, box=box)] if shown >= 0.2 else []


def level(y, **fields):
    return {"gate": {"points": [[0, y], [1, y]], **fields}}


def steps(start, end, seconds, fps):
    frames = round(seconds * fps)
    return [start + (end - start) * n / frames for n in range(frames + 1)]


@pytest.mark.parametrize("fps", RATES)
def test_a_car_that_is_also_boxed_as_a_bus_and_a_truck_counts_once_as_a_car(fps):
    chance, frames = random.Random(fps), []
    for x in steps(0.2, 0.8, 4, fps):
        scores = {"car": chance.uniform(0.6, 0.9), "bus": chance.uniform(0.3, 0.7), "truck": chance.uniform(0.1, 0.5)}
        boxes = {label: [each + chance.gauss(0, 0.004) for each in (x - 0.12, 0.6, x + 0.12, 0.8)] for label in scores}
        frames.append([each for label in scores for each in boxed(*boxes[label], label, scores[label])])
    buses = {"buses": UPWARDS["door"] | {"labels": ["bus", "truck"]}}
    found = results(frames, fps=fps, zones=RIGHT_HALF, lines=UPWARDS | buses)
    given = [(event.zone or event.line, event.label) for result in found for event in result.events]
    assert given == [("dock", "car"), ("door", "car")]
    assert {len(result.detections) for result in found} == {1}


def test_a_line_for_cars_counts_one_that_is_called_a_truck_just_there():
    frames = [[at(x, label="truck" if 0.44 < x < 0.58 else "car")] for x in steps(0.1, 0.9, 4, 5)]
    lines = {label: UPWARDS["door"] | {"labels": [label]} for label in ("car", "truck")}
    assert [(event.line, event.label) for event in events(frames, lines=lines)] == [("car", "car")]


@pytest.mark.parametrize("fps", RATES)
@pytest.mark.parametrize("top", [0.3, 0.0], ids=["whole", "head at the border"])
@pytest.mark.parametrize("hidden_s", [0.01, 1, 8])
def test_someone_whose_legs_are_hidden_crosses_nothing_and_stays_in_the_zone(fps, top, hidden_s):
    standing, hidden = boxed(0.4, top, 0.55, 0.9), boxed(0.4, top, 0.55, 0.62)
    arriving = [boxed(x, top, x + 0.15, 0.9) for x in steps(0.1, 0.4, 2, fps)]
    frames = arriving + ([standing] * 2 * fps + [hidden] * max(round(hidden_s * fps), 1)) * 3 + [standing] * fps
    floor = {"floor": {"points": [[0, 0.75], [1, 0.75], [1, 1], [0, 1]]}}
    assert kinds(events(frames, fps=fps, lines=level(0.75), zones=floor)) == ["enter"]


@pytest.mark.parametrize("fps", RATES)
def test_legs_that_come_into_view_cross_nothing(fps):
    frames = [boxed(x, 0.3, x + 0.15, 0.62 if x < 0.4 else 0.9) for x in steps(0.1, 0.7, 4, fps)]
    assert events(frames, fps=fps, lines=level(0.75)) == []


@pytest.mark.parametrize("fps", RATES)
def test_someone_who_walks_behind_a_counter_is_counted_where_their_feet_are(fps):
    frames = [boxed(x - 0.07, 0.3, x + 0.07, 0.6 if 0.35 < x < 0.65 else 0.9) for x in steps(0.1, 0.9, 5, fps)]
    lines = level(0.75) | {"door": {"points": [[0.5, 1], [0.5, 0.7]]}}
    assert [event.line for event in events(frames, fps=fps, lines=lines)] == ["door"]


@pytest.mark.parametrize("fps", RATES)
@pytest.mark.parametrize("anchor", ["bottom", "centre"])
@pytest.mark.parametrize("place", [0.01, 0.1, 0.9, 0.98, 1.0])
@pytest.mark.parametrize("is_level", [True, False], ids=["level", "upright"])
def test_a_line_near_the_frames_edge_counts_a_car_that_drives_through_and_one_that_comes_back(
    fps, anchor, place, is_level
):
    def drive(start, end):
        spans = [(each - 0.15, each + 0.15) for each in steps(start, end, 4, fps)]
        return [boxed(0.4, a, 0.6, b, "car") if is_level else boxed(a, 0.4, b, 0.6, "car") for a, b in spans]

    points = [[0, place], [1, place]] if is_level else [[place, 1], [place, 0]]
    frames = [*drive(-0.3, 1.3), *[[]] * 3 * fps, *drive(1.3, -0.3), *[[]] * 3 * fps]
    found = events(frames, fps=fps, lines={"gate": {"points": points, "anchor": anchor}})
    assert kinds(found) == ["left_to_right", "right_to_left"]


@pytest.mark.parametrize("fps", RATES)
def test_someone_who_stands_or_walks_along_the_frames_edge_does_not_cross_a_line_there(fps):
    chance = random.Random(fps)
    places = [*[0.3] * 10 * fps, *steps(0.3, 0.7, 3, fps)]
    frames = [boxed(x - 0.07, 0.6 + chance.gauss(0, 0.005), x + 0.07, chance.uniform(0.975, 1)) for x in places]
    assert events([*frames, *[[]] * 3 * fps], fps=fps, lines=level(0.98)) == []


@pytest.mark.parametrize("fps", [1, *RATES])
def test_someone_who_waits_at_a_line_and_sets_off_crosses_it(fps):
    frames = [*[[at(0.45)]] * 10 * fps, *walk(0.45, 0.9, 2 * fps)]
    assert [(event.type, event.track_id) for event in events(frames, fps=fps, lines=UPWARDS)] == [("cross", 0)]


@pytest.mark.parametrize("fps", RATES)
@pytest.mark.parametrize("hidden_s", [1, 2, 3])
def test_someone_who_passes_behind_a_van_on_the_line_crosses_once(fps, hidden_s):
    frames = [[] if abs(x - 0.5) < 0.05 * hidden_s else [at(x)] for x in steps(0.1, 0.9, 8, fps)]
    assert kinds(events(frames, fps=fps, lines=UPWARDS, zones=RIGHT_HALF)) == ["enter", "left_to_right"]


def test_a_false_detection_of_a_few_fast_frames_enters_no_zone():
    assert events([[], *[[at(0.8)]] * 3, *[[]] * 75], fps=25, zones=RIGHT_HALF) == []


@pytest.mark.parametrize("moving", [False, True])
def test_frames_that_were_held_up_and_came_together_keep_the_cameras_pace(moving):
    options = {"fps": 25, "stall_s": (1, 1.4), "moving": moving, "zones": RIGHT_HALF}
    assert events([*[[]] * 30, *[[at(0.8)]] * 3, *[[]] * 75], **options) == []
    assert kinds(events([*[[]] * 28, *[[at(0.8)]] * 6, *[[]] * 2], **options)) == ["enter"]


def test_a_slow_start_does_not_set_the_cameras_pace():
    assert events([*[[]] * 12, *[[at(0.8)]] * 3, *[[]] * 75], fps=25, stall_s=(0, 0.3), zones=RIGHT_HALF) == []


def test_a_large_box_may_jitter_more_than_a_small_one():
    def sway(width):
        places = [*steps(0.3, 0.45, 1, 5), *steps(0.45, 0.523, 2, 5), *[0.523] * 10]
        return [boxed(x - width / 2, 0.6, x + width / 2, 0.8) for x in places]

    assert (kinds(events(sway(0.06), lines=UPWARDS)), events(sway(0.5), lines=UPWARDS)) == (["left_to_right"], [])


@pytest.mark.parametrize("moving", [False, True])
@pytest.mark.parametrize(
    "hiding",
    [{"masks": {"bay": {"points": RIGHT_HALF["dock"]["points"], "labels": ["car"]}}}, {"max_area": {"car": 0.01}}],
)
def test_masks_and_limits_on_size_go_by_the_tracks_label(hiding, moving):
    def shown(usual, at_times):
        frames = [*[[at(0.8, label=usual)]] * 6, *[[at(0.8, label=at_times)]] * 3, STILL] * 3
        found = results(frames, moving=moving, zones=RIGHT_HALF, **hiding)
        return [each.label for result in found for each in (*result.events, *result.detections)]

    assert shown("car", "truck") == []
    assert shown("truck", "car") == ["truck"] * 28


def test_what_comes_out_of_a_mask_has_not_crossed_the_line_within_it():
    masks = {"road": {"points": [[0, 0], [0.6, 0], [0.6, 1], [0, 1]], "labels": ["person"]}}
    lines = UPWARDS | {"gate": {"points": [[0.75, 1], [0.75, 0]]}}
    assert [event.line for event in events(walk(0.2, 0.9), lines=lines, masks=masks)] == ["gate"]


@pytest.mark.parametrize("fps", RATES)
@pytest.mark.parametrize("way", [(0.2, 1.1), (1.1, 0.2)], ids=["out", "in"])
def test_nobody_crosses_a_slanted_line_beyond_the_border_at_which_it_ends(fps, way):
    frames = [[], *(boxed(x - 0.04, 0.45, x + 0.04, 0.8) for x in steps(*way, 5, fps)), *[[]] * 3 * fps]
    assert events(frames, fps=fps, lines={"fence": {"points": [[0, 0.3], [1, 0.7]]}}) == []


@pytest.mark.parametrize("fps", RATES)
@pytest.mark.parametrize("way", [(0.56, 0.9), (0.9, 0.56)], ids=["appears", "vanishes"])
def test_someone_whose_head_only_touches_the_border_has_not_passed_over_it(fps, way):
    frames = [[], *(boxed(0.44, feet - 0.55, 0.56, feet) for feet in steps(*way, 3, fps)), *[[]] * 3 * fps]
    assert events(frames, fps=fps, lines=level(0.4)) == []


@pytest.mark.parametrize("fps", RATES)
def test_someone_who_walks_away_from_a_camera_at_head_height_crosses(fps):
    frames = [boxed(0.5 - 0.25 / m, 0.3 - 0.1 / m, 0.5 + 0.25 / m, 0.3 + 2.2 / m) for m in steps(1.5, 10, 6, fps)]
    assert kinds(events([[], *frames], fps=fps, lines=level(0.7))) == ["right_to_left"]


@pytest.mark.parametrize("fps", RATES)
@pytest.mark.parametrize(
    ("shown", "line"),
    [((0.3, 0.62, 0.6, 0.8), level(0.65, anchor="centre")), ((0.47, 0.4, 0.6, 0.8), UPWARDS)],
    ids=["top", "left"],
)
def test_an_object_whose_top_or_side_is_hidden_crosses_nothing(fps, shown, line):
    arriving = [boxed(x, 0.4, x + 0.3, 0.8) for x in steps(0.05, 0.3, 2, fps)]
    frames = arriving + (arriving[-1:] * 2 * fps + [boxed(*shown)] * 3 * fps) * 2 + arriving[-1:] * fps
    assert events(frames, fps=fps, lines=line) == []


def test_someone_who_is_served_at_a_counter_for_a_minute_makes_one_visit():
    floor = {"floor": {"points": [[0.3, 0.7], [1, 0.7], [1, 1], [0.3, 1]]}}
    frames = [*walk(0.1, 0.5), *[boxed(0.44, 0.5, 0.56, 0.65)] * 300, *walk(0.5, 0.1)]
    assert kinds(events(frames, zones=floor)) == ["enter", "leave"]


def test_a_reflection_that_makes_a_box_too_tall_for_a_second_hides_no_crossing():
    standing, reflected = [at(0.4, 0.6)], boxed(0.34, 0.3, 0.46, 0.72)
    leaving = [[at(0.4, feet)] for feet in steps(0.6, 0.45, 2, 5)]
    frames = [*walk(0.1, 0.4, 10, feet=0.6), *[reflected] * 6, *[standing] * 6, *leaving]
    assert kinds(events(frames, lines=level(0.52))) == ["right_to_left"]


def test_a_car_that_passes_a_zone_while_it_is_being_confirmed_has_been_in_it():
    frames = [boxed(x - 0.15, 0.6, x + 0.15, 0.8, "car", score) for x, score in [(0.3, 0.2), (0.45, 0.9), (0.6, 0.9)]]
    strip = {"strip": {"points": [[0.4, 0], [0.5, 0], [0.5, 1], [0.4, 1]]}}
    assert kinds(events([[], *frames], fps=2, zones=strip)) == ["enter", "leave"]
