"""What the benchmark of splitting counts, and what it compares with."""

import math

import pytest

from benchmarks.splitting.cameras import DueFrame, LiveTrial, rate_of
from benchmarks.splitting.workers import WORKERS
from dualplane.policy.batching.splitting import DeviceSpeed
from dualplane.schemas.records.profiles import Cost


@pytest.mark.parametrize(("arm", "takers"), [("dualplane", []), ("any-free", ["slow"])])
def test_only_the_simple_rule_gives_a_slow_device_a_frame_that_it_would_make_late(arm, takers):
    speeds = {"fast": DeviceSpeed(Cost(each_s=0.01), 1), "slow": DeviceSpeed(Cost(each_s=0.1), 1)}
    splitter = WORKERS[arm].splitter({"fast": 1, "slow": 1})
    splitter.start(first := next(splitter.offers(speeds, 50, now_s=0)), 1)
    assert first.device == "fast"
    assert [offer.device for offer in splitter.offers(speeds, 49, now_s=0) if offer.accepts(0.09)] == takers


def test_neither_a_late_answer_nor_one_after_the_end_counts_as_speed():
    times_s = [(9.9, 10.1), (10.0, 10.5), (10.2, 11.3), (10.4, math.inf), (11.9, 12.1)]
    trial = LiveTrial([DueFrame("lax", 1.0, due_s, answered_s) for due_s, answered_s in times_s], since_s=10, seconds=2)
    assert (trial.on_time_fps, trial.share_on_time("lax")) == (1.0, 0.5)


@pytest.mark.parametrize("batch", [1, 2, 6])
def test_a_devices_rate_does_not_depend_on_where_its_batches_were_cut(batch):
    answers_s = [(frame // batch) * batch / 20 + frame % batch / 10_000 for frame in range(1, 40)]
    assert rate_of(answers_s) == pytest.approx(20)
