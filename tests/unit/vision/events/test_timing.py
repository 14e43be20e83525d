"""Zones' schedules and cool-downs, through a worker's ordered stages."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples.walks import OFFLINE, RIGHT_HALF, STILL, UPWARDS, Break, at, results, walk

THERE = [[at(0.8)]]
VISIT = [*walk(0.3, 0.7, 9), *walk(0.7, 0.3, 9)]
"""It takes 4 s."""
ENDED = "its zone's schedule ended"


def dock(**keys):
    return {"dock": RIGHT_HALF["dock"] | keys}


def monday(time):
    return datetime.fromisoformat(f"2026-05-04 {time}Z").timestamp()


def story(frames, start="12:00:00", **options):
    """Each event's type, in brackets if it is muted."""
    found = results(frames, start_s=monday(start), **options)
    return [
        text
        for result in found
        for text in (*(each.type for each in result.events), *(f"({each.type})" for each in result.muted))
    ]


def timed(frames, start, **options):
    return [
        (f"{datetime.fromtimestamp(result.captured_at, UTC):%a %H:%M:%S}", each.type, each.reason)
        for result in results(frames, start_s=monday(start), **options)
        for each in result.events
    ]


def test_a_zone_that_is_off_gives_no_events_and_leaves_the_rest_alone():
    assert story(VISIT, zones=dock(schedule="22:00-06:00"), lines=UPWARDS) == ["cross", "cross"]
    assert story(VISIT, "23:00:00", zones=dock(schedule="22:00-06:00")) == ["enter", "leave"]


@pytest.mark.parametrize("later", [THERE, [STILL]], ids=["seen", "still"])
def test_what_is_inside_enters_when_the_schedule_starts_and_leaves_when_it_ends(later):
    assert timed([*THERE * 5, *later * 80], "21:59:50", fps=1, zones=dock(schedule="22:00-22:01")) == [
        ("Mon 22:00:00", "enter", None),
        ("Mon 22:00:10", "dwell", None),
        ("Mon 22:01:00", "leave", ENDED),
    ]


@pytest.mark.parametrize("status", [OFFLINE, "late"])
def test_a_visit_ends_on_time_though_the_model_sees_no_frame(status):
    found = results([*THERE * 3, *[status] * 10], fps=1, start_s=monday("05:59:55"), zones=dock(schedule="22:00-06:00"))
    (leave,) = found[5].events
    assert (leave.type, leave.seen, leave.reason, leave.seconds) == ("leave", False, ENDED, 2)
    assert (leave.box, leave.occupancy) == (at(0.8).box, 0)


@pytest.mark.parametrize("before", [[], [OFFLINE]], ids=["worker down", "camera offline first"])
def test_a_visit_does_not_outlast_a_whole_day_without_frames(before):
    frames = [*THERE * 3, *before, Break(86_397 - len(before)), *THERE * 3]
    assert timed(frames, "23:00:00", fps=1, zones=dock(schedule="22:00-06:00")) == [
        ("Mon 23:00:01", "enter", None),
        ("Tue 23:00:00", "leave", ENDED),
        ("Tue 23:00:00", "enter", None),
    ]


def test_a_visit_outlasts_midnight_and_an_outage_within_the_schedule():
    frames = [*THERE * 3, Break(7200), *THERE * 3]
    assert story(frames, "23:00:00", zones=dock(schedule=["mon 22:00-24:00", "tue"], dwell=None)) == ["enter"]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({"zones": dock(schedule="mon")}, ["enter"]),
        ({"zones": dock()}, ["enter"]),
        (ZoneInfo("Europe/Berlin"), ["enter"]),
        ({"zones": dock(schedule="tue")}, ["enter", "leave"]),
        (ZoneInfo("Asia/Tokyo"), ["enter", "leave"]),
    ],
)
def test_an_edit_ends_a_visit_only_if_it_switches_the_zone_off(edit, expected):
    assert story([*THERE * 5, edit, *THERE * 5], zones=dock(schedule="08:00-18:00")) == expected


def test_a_cooldown_runs_from_the_last_event_that_was_not_muted():
    heard, muted = ["enter", "leave"], ["(enter)", "(leave)"]
    assert story(VISIT * 5, zones=dock(cooldown="10s")) == [*heard, *muted, *muted, *heard, *muted]


def test_each_type_has_its_own_cooldown_and_a_leave_goes_where_its_enter_went():
    stay = [*walk(0.3, 0.8), *THERE * 60, *walk(0.8, 0.3)]
    assert story([*VISIT, *stay, *stay], zones=dock(cooldown="1min")) == [
        *("enter", "leave"),
        *("(enter)", "dwell", "(leave)"),
        *("(enter)", "(dwell)", "(leave)"),
    ]


def test_of_two_that_enter_together_one_is_muted_and_only_in_the_zone_with_the_cooldown():
    zones = dock(cooldown="1h") | {"yard": RIGHT_HALF["dock"]}
    (result,) = [each for each in results([[at(0.6), at(0.9)]] * 3, zones=zones) if each.events]
    assert [[each.zone for each in part] for part in (result.events, result.muted)] == [
        ["dock", "yard", "yard"],
        ["dock"],
    ]
    assert len({each.id for each in (*result.events, *result.muted)} - {None}) == 4


@pytest.mark.parametrize(
    "between",
    [
        [OFFLINE] * 300,
        [STILL] * 300,
        [Break(60)],
        [Break(-3600, new_run=True)],
        [{"zones": dock(cooldown="2s")}],
        [{"zones": dock()}],
    ],
    ids=["offline", "still", "no frames", "clock set back", "shortened", "removed"],
)
def test_a_cooldown_ends(between):
    assert story([*VISIT, *between, *VISIT], zones=dock(cooldown="1min")) == ["enter", "leave"] * 2


@pytest.mark.parametrize("edit", [{}, {"zones": dock(schedule="tue")}])
def test_a_muted_visit_that_is_cut_short_stays_muted(edit):
    frames = [*VISIT, *walk(0.3, 0.8), edit, *THERE]
    assert story(frames, zones=dock(cooldown="1h")) == ["enter", "leave", "(enter)", "(leave)"]


@given(
    st.lists(st.sampled_from([[], [at(0.3)], [at(0.6)], [at(0.6), at(0.9)], STILL, OFFLINE, Break(50)]), max_size=30)
)
def test_a_move_after_every_frame_changes_nothing(frames):
    zones = dock(schedule=["12:00-12:01", "12:02-12:04"], cooldown="15s", dwell="4s")
    options = {"zones": zones, "fps": 0.5, "start_s": monday("11:59:56")}
    assert results(frames, moving=True, **options) == results(frames, **options)
