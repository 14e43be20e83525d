"""What a worker keeps of a stream's last seconds."""

from dualplane.schemas.wire.results import SHED_BY_BROKER, WITHHELD, Timings
from dualplane.worker.telemetry.stream_stats import StreamStats
from tests.support.services.reorder_buffers import buffer_of, deliver


def summed(stats, now_s, deadline_s=1.0):
    stats.recent.update(stats.outcomes, stats.reasons, deadline_s, now_s)
    return stats.recent


def test_latency_is_of_the_last_seconds_only():
    stats = StreamStats()
    stats.recent.samples.extend((1.0, float(taken_ms), 0, 0, 0, 1, {}) for taken_ms in range(200, 0, -1))
    assert summed(stats, 2.0).latency_ms == (100, 198)
    assert summed(stats, 12.0).latency_ms is None


def test_stages_add_up_to_the_latency_whatever_the_producers_clock_says():
    buffer = deliver(buffer_of(), 0, sent_at=5000.0, now_s=1.0)
    deliver(buffer, 1, sent_at=5001.0, now_s=2.03)
    buffer.stream.waiting[1].note_time(Timings(queue_ms=50, decode_ms=4, infer_ms=40), now_s=2.1)
    recent = summed(buffer.stream.stats, 2.1)
    assert recent.latency_ms == (100, 100)
    assert list(recent.stages().model_dump().values()) == [1, 30, 20, 4, 40, 6, {}]


def test_reasons_have_few_keys_and_losses_are_forgotten():
    stats = StreamStats()
    summed(stats, 0.0)
    for number in range(50):
        stats.note_outcome("late", f"it waited {number} s")
        stats.note_outcome("failed", f"error {number}")
    for status, reason in [("ok", None), ("still", None), ("dropped", WITHHELD), ("dropped", SHED_BY_BROKER)]:
        stats.note_outcome(status, reason)
    lost = {"past deadline": 50, "model failed": 50, "slowed": 1, "queue full": 1}
    assert stats.reasons == lost | {"no motion": 1}
    losses = summed(stats, 1.0).losses
    assert (losses.frames, losses.lost, losses.fault) == (104, lost, "error 49")
    assert [summed(stats, float(now_s)).losses is None for now_s in range(2, 13)] == [False] * 9 + [True] * 2


def test_a_frame_that_ran_but_ended_too_late_is_overdue_and_a_late_one_is_not():
    stats = StreamStats()
    stats.recent.samples.extend(
        [(1, 300, 0, 0, 0, 300), (1, 300, 0, 300, 0, 0), (1, 9, 0, 0, 0, 9), (1, 9, 0, 0, 0, 9)]
    )
    stats.outcomes.update(ok=3, late=1)
    assert summed(stats, 1.0, deadline_s=0.25).losses.overdue == 0.25


def test_frames_without_motion_are_not_taken_for_overdue_when_those_that_ran_are():
    stats = StreamStats()
    stats.recent.samples.extend([(1, 300, 0, 0, 0, 300)] * 2)
    stats.outcomes.update(ok=2, still=18)
    assert summed(stats, 1.0, deadline_s=0.25).losses.overdue == 0.1
