import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples.walks import OFFLINE, RIGHT_HALF, STILL, UPWARDS, Break, at, events, kinds, results, walk


def test_a_visit_is_one_entry_one_dwell_and_one_exit():
    found = events([*walk(0.2, 0.8), *[[at(0.8)]] * 100, *walk(0.8, 0.2)], zones=RIGHT_HALF)
    assert [(e.type, e.zone, e.label, e.track_id) for e in found] == [
        (kind, "dock", "person", 0) for kind in ("enter", "dwell", "leave")
    ]
    assert [event.seconds for event in found] == [None, pytest.approx(10, abs=0.21), pytest.approx(24.6, abs=0.3)]


def test_an_object_that_vanishes_on_the_move_leaves():
    assert kinds(events([*walk(0.4, 0.95), *[[]] * 12], zones=RIGHT_HALF)) == ["enter", "leave"]


def test_one_false_detection_is_no_event_unless_the_camera_is_too_slow_for_a_second():
    frames = [[], [at(0.8)], *[[]] * 20]
    assert kinds(events(frames, zones=RIGHT_HALF)) == []
    assert kinds(events(frames, zones=RIGHT_HALF, fps=0.5)) == ["enter", "leave"]


def test_jitter_on_an_edge_or_a_line_is_no_event():
    chance = random.Random(1)
    frames = [*walk(0.3, 0.6), *walk(0.6, 0.5), *([at(0.5 + chance.uniform(-0.015, 0.015))] for _ in range(20))]
    assert kinds(events(frames, zones=RIGHT_HALF, lines=UPWARDS)) == ["enter", "left_to_right"]


def test_a_parked_car_alerts_once_though_it_is_missed_and_mislabelled():
    parked, mislabelled, missed = [[at(0.8, label="car")]], [[at(0.8, label="truck")]], [[]]
    frames = (parked * 40 + missed * 200 + parked * 5 + mislabelled * 30) * 3
    zones = {"bay": RIGHT_HALF["dock"] | {"labels": ["car"], "dwell": None}}
    found = events([*frames, *walk(0.8, 0.2, label="car")], zones=zones)
    assert [(event.type, event.track_id) for event in found] == [("enter", 0), ("leave", 0)]


def test_time_passes_and_tracks_live_through_still_frames():
    found = events(
        [*walk(0.4, 0.8), *[[at(0.8)]] * 3, *[STILL] * 500, *walk(0.8, 0.2)], zones=RIGHT_HALF, lines=UPWARDS
    )
    assert kinds(found) == ["enter", "left_to_right", "dwell", "leave", "right_to_left"]
    assert {event.track_id for event in found} == {0}


def test_still_frames_do_not_turn_one_mistake_of_the_detector_into_events():
    stills, there = [STILL] * 24, [[at(0.8)]]
    assert kinds(events([[], *there, *stills, [], *stills, [], *stills], zones=RIGHT_HALF)) == []
    assert kinds(events([*there * 3, [], *stills, *there], zones=RIGHT_HALF)) == ["enter"]


def test_an_outage_of_the_camera_is_no_dwell_and_no_absence():
    there = [[at(0.8)]]
    assert kinds(events([*there * 10, *[OFFLINE] * 400, [], *there * 5], zones=RIGHT_HALF)) == ["enter"]


BREAKS = [Break(seconds, new_run) for seconds in (1.5, 8, 900) for new_run in (False, True)]


@pytest.mark.parametrize("pause", BREAKS, ids=str)
def test_a_visit_and_its_track_outlive_an_outage(pause):
    there = [[at(0.8)]]
    found = results([*there * 10, pause, [], *there * 50, *walk(0.8, 0.2)], zones=RIGHT_HALF)
    given = [event for result in found for event in result.events]
    assert [(event.type, event.seen) for event in given] == [("enter", None), ("dwell", None), ("leave", True)]
    assert given[-1].seconds == pytest.approx(14.4 + pause.seconds, abs=0.3)
    assert {each.track_id for result in found for each in result.detections} == {0}


@pytest.mark.parametrize("pause", BREAKS, ids=str)
@pytest.mark.parametrize("after", [[], [at(0.2)]], ids=["nobody", "another"])
def test_a_visit_that_ends_in_an_outage_says_that_its_end_was_not_seen(pause, after):
    found = events([*[[at(0.8)]] * 11, pause, *[after] * 20], zones=RIGHT_HALF)
    assert [(event.type, event.seen, event.seconds) for event in found] == [("enter", None, None), ("leave", False, 2)]
    assert found[-1].reason == "it left while the stream was interrupted"


@pytest.mark.parametrize("new_run", [False, True])
def test_a_crossing_during_a_short_outage_counts_but_a_long_one_joins_no_two_people(new_run):
    short = [*walk(0.2, 0.45, 10), Break(1, new_run), *walk(0.6, 0.85, 10)]
    assert kinds(events(short, lines=UPWARDS)) == ["left_to_right"]
    assert kinds(events([*walk(0.1, 0.35, 10), Break(60, new_run), *walk(0.7, 0.9, 10)], lines=UPWARDS)) == []


@pytest.mark.parametrize("edit", [{}, {"track": True}, {"zones": {"gate": RIGHT_HALF["dock"] | {"labels": ["car"]}}}])
def test_a_zone_that_is_removed_ends_its_visits(edit):
    there = [[at(0.8)]] * 5
    found = events([*there, edit, *there, {"zones": RIGHT_HALF}, *there], zones=RIGHT_HALF)
    assert [(event.type, event.reason) for event in found] == [
        ("enter", None),
        ("leave", "its zone was removed"),
        ("enter", None),
    ]


@pytest.mark.parametrize("fps", [1, 3, 10, 30])
def test_a_recording_gives_the_same_events_whenever_it_is_played(fps):
    frames = [*[[at(0.8)]] * (11 * fps), *walk(0.8, 0.95, 3), *[[]] * (3 * fps)]
    played = [events(frames, fps=fps, start_s=1.8e9 + 0.137 * n, zones=RIGHT_HALF) for n in range(4)]
    assert kinds(played[0]) == ["enter", "dwell", "leave"]
    assert len({event.id for event in played[0]}) == 3
    assert played == [played[0]] * 4


def test_labels_and_the_anchor_choose_what_counts():
    top = {"points": [[0, 0], [1, 0], [1, 0.7], [0, 0.7]]}
    zones = {"feet": top, "body": top | {"anchor": "centre"}, "cars": top | {"anchor": "centre", "labels": ["car"]}}
    assert [event.zone for event in events(walk(0.2, 0.4), zones=zones)] == ["body"]


def test_a_box_cut_off_by_the_frame_is_in_a_zone_that_reaches_the_edge():
    assert kinds(events(walk(0.6, 0.8, feet=1.0), zones=RIGHT_HALF)) == ["enter"]


def test_a_line_counts_each_way_but_not_a_way_around_its_end():
    assert kinds(events([*walk(0.2, 0.8), *walk(0.8, 0.2)], lines=UPWARDS)) == ["left_to_right", "right_to_left"]
    assert kinds(events(walk(0.2, 0.8, feet=0.35), lines=UPWARDS)) == []


@given(st.lists(st.floats(-0.06, 0.06) | st.sampled_from([STILL, None]), max_size=40))
def test_a_move_after_every_frame_changes_no_event(steps):
    x, frames = 0.47, []
    for step in steps:
        x += step if isinstance(step, float) else 0
        frames.append(STILL if step is STILL else [] if step is None else [at(x)])
    watched = {"zones": RIGHT_HALF, "lines": UPWARDS}
    assert events(frames, moving=True, **watched) == events(frames, **watched)
