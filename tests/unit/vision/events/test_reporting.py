"""The box and the occupancy of events, and what becomes of those that have to wait."""

import pytest

from dualplane.gateway.queues.retirement import closing_result
from dualplane.schemas.codec import encode
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.checkpoint import Checkpoint, Tracking, read_checkpoint
from dualplane.schemas.wire.results import Result
from dualplane.worker.stages.base import OrderedFrame, TrackerInput
from dualplane.worker.stages.plan import OrderedStages
from tests.support.samples.walks import RIGHT_HALF, STILL, UPWARDS, at, events, results, walk


def test_an_event_has_the_box_of_its_objects_detection():
    wobbling = [[at(0.2 + n / 40 + n % 2 / 100), at(0.1, feet=0.35)] for n in (*range(24), *range(24, 0, -1))]
    found = [(each, result) for result in results(wobbling, zones=RIGHT_HALF, lines=UPWARDS) for each in result.events]
    assert sorted(each.type for each, _ in found) == ["cross", "cross", "enter", "leave"]
    for event, result in found:
        assert [event.box] == [each.box for each in result.detections if each.track_id == event.track_id]


def test_an_object_that_is_not_detected_has_the_box_where_it_was_last_seen():
    _, leave = events([*walk(0.4, 0.8), *[[]] * 20], zones=RIGHT_HALF)
    _, dwell = events([*[[at(0.8)]] * 3, *[STILL] * 60], zones=RIGHT_HALF)
    assert leave.box == pytest.approx(at(0.8).box, abs=3)
    assert dwell.box == at(0.8).box


def test_a_crossing_out_of_sight_has_the_last_box_within_the_frame():
    (crossing,) = events([*walk(0.5, 0.95, 9), *[[]] * 10], lines={"exit": {"points": [[0.99, 1], [0.99, 0]]}})
    assert crossing.box == pytest.approx((890, 500, 1000, 800), abs=3)
    assert crossing.occupancy is None


def test_occupancy_counts_what_is_in_the_zone_after_the_frame():
    parked = at(0.9, feet=0.35)
    passing = [[*each, parked] for each in (*walk(0.3, 0.7), *walk(0.7, 0.3))]
    zones = {"dock": RIGHT_HALF["dock"] | {"dwell": None}}
    found = events([*passing, {}, []], zones=zones)
    assert [(each.type, each.occupancy) for each in found] == [("enter", 1), ("enter", 2), ("leave", 1), ("leave", 0)]


def run(saved, seq, *, may_be_repeat):
    """Two objects in a zone with a cool-down, on a worker that has only the checkpoint."""
    spec = StreamSpec(model="m", fps=1, zones={"dock": RIGHT_HALF["dock"] | {"cooldown": 60}})
    result = Result(stream="t/s", run="r", seq=seq, status="ok", captured_at=seq, width=1000, height=1000)
    frame = OrderedFrame(result, spec, TrackerInput([at(0.6), at(0.9)], 0.3), may_be_repeat=may_be_repeat)
    (stages := OrderedStages(saved)).run(frame)
    return frame.result, read_checkpoint(encode(Checkpoint(tracking=stages.state()))).tracking


def test_postponed_events_stay_muted_or_not_and_keep_their_own_frame():
    first, saved = run(Tracking(), 7, may_be_repeat=True)
    second, saved = run(saved, 8, may_be_repeat=False)
    assert (first.events, first.muted, saved.events) == ([], [], 2)
    assert [[(each.seq, each.captured_at, each.box) for each in part] for part in (second.events, second.muted)] == [
        [(7, 7, at(0.6).box)],
        [(7, 7, at(0.9).box)],
    ]


def test_a_deleted_stream_ends_its_muted_visits_too():
    closing = closing_result("t/s", run(Tracking(), 7, may_be_repeat=True)[1], now=9.0)
    for part, box in ((closing.events, at(0.6).box), (closing.muted, at(0.9).box)):
        assert [(each.type, each.box, each.occupancy) for each in part] == [("enter", box, 2), ("leave", box, 0)]
        assert all(each.id for each in part)
