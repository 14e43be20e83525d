import pytest

from dualplane.runtime.data.plane import Delivered
from dualplane.schemas.codec import Malformed, encode
from dualplane.schemas.wire.frames import EndOfRun
from dualplane.schemas.wire.results import Gap, Result
from dualplane.worker.scheduling.batching import shed_late
from tests.support.services.reorder_buffers import deliver, flow_of, tags


def finish(job):
    job.finish(Result(stream=job.flow.stream, run="r", seq=job.frame.seq, status="ok"))


def published(flow):
    outcomes = [outcome for slot in flow.finished() for outcome in slot.outcomes]
    return [(each.first, each.before) if isinstance(each, Gap) else each.seq for each in outcomes]


def test_frames_that_finish_out_of_order_leave_in_order():
    flow = deliver(flow_of(), 0, 1, 2)
    first, second, _ = flow.waiting
    finish(second)
    assert published(flow) == []
    finish(first)
    assert published(flow) == [0, 1]


def test_shed_frames_become_gaps_and_a_repeat_is_only_acknowledged():
    flow = deliver(flow_of(), 3, 3, 6)
    flow.accept(Delivered(encode(EndOfRun(run="r", count=9)), next(tags)), 0)
    for job in flow.waiting:
        finish(job)
    assert published(flow) == [(0, 3), 3, (4, 6), 6, (7, 9)]
    assert len(flow.finished()) == 4


def test_a_new_owner_of_a_lossless_stream_claims_no_gap():
    flow = deliver(flow_of(delivery="lossless"), 40)
    finish(flow.waiting[0])
    assert published(flow) == [40]


def test_a_malformed_message_is_reported_and_keeps_its_place():
    flow = deliver(flow_of(), 0)
    assert isinstance(flow.accept(Delivered(b"junk", next(tags)), 0), Malformed)
    assert (flow.held, flow.finished()) == (2, [])


def test_a_sealed_flow_finishes_only_what_has_started_and_can_be_unsealed():
    flow = deliver(flow_of(), 0, 1, 2)
    started = flow.waiting.popleft()
    flow.seal()
    deliver(flow, 3)
    finish(started)
    assert (published(flow), list(flow.waiting), flow.is_drained) == ([0], [], False)
    flow.forget(1)
    assert flow.is_drained
    flow.unseal()
    assert [job.frame.seq for job in flow.waiting] == [1, 2, 3]


@pytest.mark.parametrize("clock_error_s", [0, -86_400, 86_400])
def test_deadlines_hold_whatever_the_producers_clock_says(clock_error_s):
    flow = deliver(flow_of(deadline=0.25), 0, sent_at=100 + clock_error_s, now_s=100.001)
    assert list(shed_late(flow, 0.01, now_s=100.1)) == []
    flow.waiting.clear()
    deliver(flow, 1, sent_at=101 + clock_error_s, now_s=101.3)
    deliver(flow, 2, sent_at=101.2 + clock_error_s, now_s=101.3)
    assert [job.frame.seq for job, _ in shed_late(flow, 0.01, now_s=101.3)] == [1]


def test_a_backlog_from_before_the_worker_came_is_as_old_as_it_says():
    flow = deliver(flow_of(backlog=1), 0, sent_at=40, now_s=100)
    assert [reason for _, reason in shed_late(flow, 0.01, now_s=100)] == ["it waited 60.000 s, and the deadline is 1 s"]


def test_a_producer_that_was_suspended_is_not_late_for_ever():
    flow = deliver(flow_of(), 0)
    for second in range(1, 35):
        flow.waiting.clear()
        deliver(flow, second, sent_at=second, now_s=3600 + second)
    assert list(shed_late(flow, 0.01, now_s=3634)) == []


def test_a_frame_that_cannot_finish_in_time_yields_to_a_newer_one_but_the_newest_runs():
    flow = deliver(flow_of(deadline=0.25), 0, 1)
    assert [job.frame.seq for job, _ in shed_late(flow, service_s=0.5, now_s=0)] == [0]


def test_lossless_frames_are_never_late():
    assert list(shed_late(deliver(flow_of(delivery="lossless"), 0, 1), 9, now_s=1e6)) == []
