import pytest

from dualplane.worker.telemetry.slowdown import SlowdownMeter


def after(times_s, period_s):
    meter = SlowdownMeter()
    for number, taken_s in enumerate(times_s):
        meter.note(taken_s, 0.01, number * period_s)
    return meter.ratio


@pytest.mark.parametrize("period_s", [0.005, 0.1])
def test_a_device_at_half_speed_shows_within_seconds_however_many_batches_it_runs(period_s):
    assert after([0.01] * 5 + [0.02] * round(4 / period_s), period_s) == pytest.approx(2, abs=0.1)


def test_one_batch_that_was_held_up_counts_for_little():
    assert after([0.01, 0.01, 3.0], period_s=3.0) < 1.2
