"""Where a video job goes on."""

import json

from dualplane.policy.videos.tally import Tally, TallyState
from dualplane.schemas.codec import decode, encode
from dualplane.schemas.control.jobs import FilePosition, Segment, VideoPlan

PLAN = VideoPlan(
    segments=[Segment(file="0", name=str(n), recording=1 + n // 4, start_s=600 * (n % 4)) for n in range(5)],
    zones=["till"],
)
ENTER = {"type": "enter", "zone": "till", "label": "person"}


def line(file, status="ok", **fields):
    return json.dumps({"status": status, "meta": {"file": str(file)}} | fields).encode() + b"\n"


def test_muted_events_are_counted_and_a_replay_starts_only_after_their_cooldown():
    tally, blanks = Tally.empty(PLAN.model_copy(update={"cooldown_s": 1000})), []
    for text in (line(0, events=[ENTER], muted=[ENTER]), line(1), line(2), line(3)):
        tally.add(text)
        blanks.append(tally.blank.file)
    assert (blanks, [each.count for each in tally.totals()]) == ([0, 0, 0, 3], [2])


def test_a_replay_starts_where_nothing_was_tracked_and_a_saved_tally_goes_on_alike():
    lines = [
        line(0, detections=[{}], events=[ENTER]),
        line(1, "still"),
        line(1),
        line(2, "failed"),
        line(2, detections=[{}]),
        line(3),
        line(4, events=[ENTER]),
    ]
    tally, blanks = Tally.empty(PLAN), []
    for text in lines:
        tally = Tally(PLAN, decode(encode(tally.state()), TallyState))
        tally.add(text)
        blanks.append((tally.blank.file, tally.blank.frame))
    assert blanks == [(0, 0)] * 3 + [(2, 3)] * 3 + [(4, 6)]
    assert (tally.position, tally.failed_frames) == (FilePosition(file=4, frame=6), 1)
    assert [each.count for each in tally.totals()] == [2]
    assert [(each.group, each.count) for each in tally.grouped("file")] == [("0", 1), ("4", 1)]
    assert [(each.group, each.count) for each in tally.grouped("day")] == [("unknown", 2)]
