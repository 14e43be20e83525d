"""The lines that `tail` prints."""

from datetime import datetime

import pytest

from dualplane.cli.views.results import report_result
from dualplane.schemas.wire.results import Event, Result


def line(capsys, **fields):
    report_result(Result(stream="shop/door", run="r", seq=7, status="ok", **fields), as_json=False)
    return capsys.readouterr().out.removesuffix("\n")


def test_a_line_starts_with_the_local_time_of_capture(capsys):
    captured_at = datetime(2026, 3, 4, 5, 6, 7, 250_000).timestamp()
    assert line(capsys, captured_at=captured_at) == "2026-03-04 05:06:07.250  shop/door  #7  ok  nothing"


@pytest.mark.parametrize("captured_at", [None, 1e300, -1e18])
def test_a_frame_with_no_time_that_can_be_shown_keeps_the_columns(capsys, captured_at):
    assert line(capsys, captured_at=captured_at) == "-                        shop/door  #7  ok  nothing"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"type": "enter"}, "enter porch"),
        ({"type": "leave", "seconds": 4, "seen": True}, "leave porch after 4.0 s"),
        (
            {"type": "leave", "seconds": 4, "seen": False, "reason": "the camera went down"},
            "leave porch after at least 4.0 s, end not seen: the camera went down",
        ),
    ],
)
def test_a_leave_says_if_its_end_was_not_seen_and_why(capsys, fields, words):
    assert line(capsys, events=[Event(label="person", zone="porch", **fields)]).endswith(f"[person {words}]")


def test_a_line_marks_events_that_are_muted_or_of_an_earlier_frame(capsys):
    late, muted = Event(type="leave", zone="porch", seq=3), Event(type="enter", zone="porch", picture="a" * 32)
    assert line(capsys, events=[late], muted=[muted]).endswith("[leave porch, in frame #3]  [enter porch, muted]")
