"""What a worker keeps of a stream's last seconds."""

from dualplane.schemas.wire.results import SHED_BY_BROKER, WITHHELD, Timings
from dualplane.worker.telemetry.stream_stats import StreamStats
from tests.support.services.reorder_buffers import deliver, flow_of


def summed(tally, now_s, deadline_s=1.0):
    tally.recent.sum_up(tally.outcomes, tally.reasons, deadline_s, now_s)
    return tally.recent


def test_latency_is_of_the_last_seconds_only():
    tally = StreamStats()
    tally.recent.samples.extend((1.0, float(taken_ms), 0, 0, 0, 1) for taken_ms in range(200, 0, -1))
    assert summed(tally, 2.0).latency_ms == (100, 198)
    assert summed(tally, 12.0).latency_ms is None


def test_stages_add_up_to_the_latency_whatever_the_producers_clock_says():
    flow = deliver(flow_of(), 0, sent_at=5000.0, now_s=1.0)
    deliver(flow, 1, sent_at=5001.0, now_s=2.03)
    flow.waiting[1].note_time(Timings(queue_ms=50, decode_ms=4, infer_ms=40), now_s=2.1)
    recent = summed(flow.tally, 2.1)
    assert recent.latency_ms == (100, 100)
    assert list(recent.stages().model_dump().values()) == [1, 30, 20, 4, 40, 6, {}]


def test_reasons_have_few_keys_and_losses_are_forgotten():
    tally = StreamStats()
    summed(tally, 0.0)
    for number in range(50):
        tally.note_outcome("late", f"it waited {number} s")
        tally.note_outcome("failed", f"error {number}")
    for status, reason in [("ok", None), ("still", None), ("dropped", WITHHELD), ("dropped", SHED_BY_BROKER)]:
        tally.note_outcome(status, reason)
    lost = {"past deadline": 50, "model failed": 50, "slowed": 1, "queue full": 1}
    assert tally.reasons == lost | {"no motion": 1}
    losses = summed(tally, 1.0).losses
    assert (losses.frames, losses.lost, losses.fault) == (104, lost, "error 49")
    assert [summed(tally, float(now_s)).losses is None for now_s in range(2, 13)] == [False] * 9 + [True] * 2


def test_a_frame_that_ran_but_ended_too_late_is_overdue_and_a_late_one_is_not():
    tally = StreamStats()
    tally.recent.samples.extend(
        [(1, 300, 0, 0, 0, 300), (1, 300, 0, 300, 0, 0), (1, 9, 0, 0, 0, 9), (1, 9, 0, 0, 0, 9)]
    )
    assert summed(tally, 1.0, deadline_s=0.25).losses.overdue == 0.25
