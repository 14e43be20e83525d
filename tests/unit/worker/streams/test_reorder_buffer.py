import pytest

from dualplane.runtime.data.plane import Delivered
from dualplane.schemas.codec import Malformed, encode
from dualplane.schemas.wire.batches import pack_frames
from dualplane.schemas.wire.frames import EndOfRun, Frame, Origin
from dualplane.schemas.wire.results import Gap, Result
from dualplane.worker.scheduling.batching import shed_late
from tests.support.services.reorder_buffers import buffer_of, deliver, publishable, tags


def finish(frame):
    frame.finish(Result(stream=frame.stream.name, run="r", seq=frame.message.seq, status="ok"))


def published(buffer):
    outcomes = [outcome for delivery in publishable(buffer) for outcome in delivery.outcomes]
    return [(each.first, each.before) if isinstance(each, Gap) else each.seq for each in outcomes]


def test_frames_that_finish_out_of_order_leave_in_order():
    buffer = deliver(buffer_of(), 0, 1, 2)
    first, second, _ = buffer.stream.waiting
    finish(second)
    assert published(buffer) == []
    finish(first)
    assert published(buffer) == [0, 1]


def test_shed_frames_become_gaps_and_a_repeat_is_only_acknowledged():
    buffer = deliver(buffer_of(), 3, 3, 6)
    buffer.accept(Delivered(encode(EndOfRun(run="r", count=9)), next(tags)), 0)
    for frame in buffer.stream.waiting:
        finish(frame)
    assert published(buffer) == [(0, 3), 3, (4, 6), 6, (7, 9)]
    assert len(publishable(buffer)) == 4


def batch_of(*seqs, **fields):
    return pack_frames([Frame(run="r", seq=seq, sent_at=0, captured_at=0, image=b"%d" % seq, **fields) for seq in seqs])


def test_a_batch_may_be_acknowledged_only_with_its_last_frame_and_the_next_owner_runs_only_the_rest():
    buffer = buffer_of(delivery="lossless")
    buffer.accept(Delivered(batch_of(0, 1, 2), 7), 0)
    finish(buffer.stream.waiting[0])
    assert [(each.tag, each.ends_message) for each in publishable(buffer)] == [(7, False)]
    assert buffer.stream.stats.batch_bytes == 3
    buffer.results.note_published(1)

    successor = buffer_of(delivery="lossless", saved=buffer.results.checkpoint(released=True))
    successor.accept(Delivered(batch_of(0, 1, 2), 1, returns=1), 0)
    assert [frame.image for frame in successor.stream.waiting] == [b"1", b"2"]
    for frame in successor.stream.waiting:
        finish(frame)
    assert published(successor) == [1, 2]
    assert [each.ends_message for each in publishable(successor)] == [False, False, True]


@pytest.mark.parametrize(("delivery", "status"), [("lossless", None), ("lossless", "still"), ("live", "still")])
def test_a_prefetch_of_full_batches_is_read_as_its_results_leave(delivery, status):
    buffer, seen = buffer_of(delivery=delivery), []
    for first in range(0, 1024, 32):
        buffer.accept(Delivered(batch_of(*range(first, first + 32), origin=Origin(status=status)), next(tags)), 0)
    while buffer.stream.held:
        while buffer.stream.waiting:
            finish(buffer.stream.waiting.popleft())
        seen += published(buffer)
        assert len(buffer.results.checkpoint().unsent) < 128  # Of 28 kB each, with 300 detections.
        buffer.results.note_published(len(publishable(buffer)))
        buffer.read_more()
    assert seen == list(range(1024))


def test_a_batch_that_is_cut_off_or_too_long_is_malformed():
    whole = batch_of(0, 1)
    for body in (whole + b"0", *(whole[:length] for length in range(len(whole)))):
        assert isinstance(buffer_of().accept(Delivered(body, 1), 0), Malformed)


def test_a_new_owner_of_a_lossless_stream_claims_no_gap():
    buffer = deliver(buffer_of(delivery="lossless"), 40)
    finish(buffer.stream.waiting[0])
    assert published(buffer) == [40]


def test_a_malformed_message_is_reported_and_keeps_its_place():
    buffer = deliver(buffer_of(), 0)
    assert isinstance(buffer.accept(Delivered(b"junk", next(tags)), 0), Malformed)
    assert (buffer.stream.held, publishable(buffer)) == (2, [])


def test_a_paused_buffer_finishes_only_what_has_started_and_can_be_resumed():
    buffer = deliver(buffer_of(), 0, 1, 2)
    started = buffer.stream.waiting.popleft()
    buffer.pause()
    deliver(buffer, 3)
    finish(started)
    assert (published(buffer), list(buffer.stream.waiting), buffer.is_drained) == ([0], [], False)
    buffer.results.note_published(1)
    assert buffer.is_drained
    buffer.resume()
    assert [frame.message.seq for frame in buffer.stream.waiting] == [1, 2, 3]


@pytest.mark.parametrize("clock_error_s", [0, -86_400, 86_400])
def test_deadlines_hold_whatever_the_producers_clock_says(clock_error_s):
    buffer = deliver(buffer_of(deadline=0.25), 0, sent_at=100 + clock_error_s, now_s=100.001)
    assert list(shed_late(buffer.stream, 0.01, now_s=100.1)) == []
    buffer.stream.waiting.clear()
    deliver(buffer, 1, sent_at=101 + clock_error_s, now_s=101.3)
    deliver(buffer, 2, sent_at=101.2 + clock_error_s, now_s=101.3)
    assert [frame.message.seq for frame, _ in shed_late(buffer.stream, 0.01, now_s=101.3)] == [1]


def test_a_backlog_from_before_the_worker_came_is_as_old_as_it_says():
    buffer = deliver(buffer_of(backlog=1), 0, sent_at=40, now_s=100)
    assert [reason for _, reason in shed_late(buffer.stream, 0.01, now_s=100)] == [
        "it waited 60.000 s, and the deadline is 1 s"
    ]


def test_a_producer_that_was_suspended_is_not_late_for_ever():
    buffer = deliver(buffer_of(), 0)
    for second in range(1, 35):
        buffer.stream.waiting.clear()
        deliver(buffer, second, sent_at=second, now_s=3600 + second)
    assert list(shed_late(buffer.stream, 0.01, now_s=3634)) == []


def test_a_frame_that_cannot_finish_in_time_yields_to_a_newer_one_but_the_newest_runs():
    buffer = deliver(buffer_of(deadline=0.25), 0, 1)
    assert [frame.message.seq for frame, _ in shed_late(buffer.stream, service_s=0.5, now_s=0)] == [0]


def test_lossless_frames_are_never_late():
    assert list(shed_late(deliver(buffer_of(delivery="lossless"), 0, 1).stream, 9, now_s=1e6)) == []


@pytest.mark.parametrize("arrivals_per_s", [5, 40], ids=["a full link", "a backlog"])
def test_a_live_streams_rate_is_what_its_producer_sends_however_quickly_that_arrives(arrivals_per_s):
    buffer = buffer_of()
    for seq in range(200):
        frame, now_s = Frame(run="r", seq=seq, sent_at=seq / 10, captured_at=0, image=b"x"), seq / arrivals_per_s
        buffer.accept(Delivered(encode(frame), next(tags)), now_s)
        buffer.stream.stats.measure_rates(now_s)
    assert buffer.stream.stats.fps == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize("jump_s", [3600, 5, -3600])
def test_a_jump_of_the_producers_clock_does_not_change_its_rate(jump_s):
    buffer = buffer_of()
    for seq in range(200):
        frame = Frame(run="r", seq=seq, sent_at=seq / 10 + jump_s * (seq > 197), captured_at=0, image=b"x")
        buffer.accept(Delivered(encode(frame), next(tags)), seq / 10)
        buffer.stream.stats.measure_rates(seq / 10)
    assert buffer.stream.stats.fps == pytest.approx(10, rel=0.1)


@pytest.mark.parametrize("wrong_by_s", [0, 3600, -3600])
def test_the_next_owner_knows_how_long_frames_waited_for_it_whatever_the_producers_clock(wrong_by_s):
    first = deliver(buffer_of(deadline=1), 0, sent_at=100 + wrong_by_s, now_s=100)
    successor = buffer_of(deadline=1, backlog=2, saved=first.results.checkpoint(released=True))
    deliver(successor, 1, sent_at=101 + wrong_by_s, now_s=104)
    deliver(successor, 2, sent_at=103.5 + wrong_by_s, now_s=104)
    assert [frame.message.seq for frame, _ in shed_late(successor.stream, 0.01, now_s=104)] == [1]
