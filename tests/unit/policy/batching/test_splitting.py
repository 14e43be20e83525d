import heapq
import itertools
import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dualplane.policy.batching.splitting import QUANTUM_S, DeviceSpeed, Splitter
from dualplane.schemas.records.profiles import Cost


def play(units, truth, profile=None, slots=None, most=10_000):
    """Runs a pool to its end on made-up time. Returns when it ended, and each chunk's device and size."""
    speeds = {device: DeviceSpeed(cost, most) for device, cost in (profile or truth).items()}
    splitter, order = Splitter(slots or dict.fromkeys(truth, 1)), itertools.count()
    now_s, running, chunks = 0.0, [], []
    while units or running:
        while units and (offer := next(splitter.offers(speeds, units, now_s), None)):
            taken_s = truth[offer.device].of(offer.most)
            heapq.heappush(running, (now_s + taken_s, next(order), splitter.start(offer, offer.most), offer, taken_s))
            chunks.append((offer.device, offer.most))
            units -= offer.most
        now_s, _, chunk, offer, taken_s = heapq.heappop(running)
        splitter.finish(chunk)
        speeds[offer.device].note(offer.most, taken_s, now_s)
    return now_s, chunks


def each(**each_s):
    return {device: Cost(each_s=s) for device, s in each_s.items()}


def test_the_first_chunks_follow_the_profile():
    _, chunks = play(1000, each(fast=0.001, slow=0.004))
    assert chunks[:2] == [("fast", 50), ("slow", 12)]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    units=st.integers(1, 400),
    devices=st.lists(st.tuples(st.floats(0.0005, 0.3), st.integers(1, 3)), min_size=1, max_size=4),
)
@example(units=3, devices=[(0.25, 3), (0.09375, 1)])
@example(units=2, devices=[(0.0075, 1), (0.0044, 3)])
def test_all_devices_together_do_each_unit_once_and_are_never_slower_than_the_best_alone(units, devices):
    truth = {str(n): Cost(each_s=each_s) for n, (each_s, _) in enumerate(devices)}
    slots = {str(n): count for n, (_, count) in enumerate(devices)}
    ended_s, chunks = play(units, truth, slots=slots)
    assert sum(count for _, count in chunks) == units
    assert ended_s <= min(-(-units // count) * each_s for each_s, count in devices) * 1.0001


@pytest.mark.parametrize(
    "profile", [each(fast=0.001, slow=0.003), each(fast=0.003, slow=0.001)], ids=["right", "wrong"]
)
def test_a_long_job_runs_at_the_sum_of_the_rates_whatever_the_profile_said(profile):
    ended_s, _ = play(4000, each(fast=0.001, slow=0.003), profile)
    assert ended_s == pytest.approx(3.0, rel=0.01)


def test_a_job_that_sharing_would_hardly_shorten_stays_whole():
    assert play(10, each(fast=0.001, slow=0.003))[1] == [("fast", 10)]
    assert play(400, each(fast=0.001, slow=0.003))[0] == pytest.approx(0.3, rel=0.03)


@pytest.mark.parametrize(("deadline_s", "chunk"), [(0.1, 50), (1.0, 100), (math.inf, 250)])
def test_chunks_are_as_long_as_the_tightest_deadline_allows(deadline_s, chunk):
    speed = DeviceSpeed(Cost(each_s=0.001), 1000)
    speed.allow_for(deadline_s)
    assert speed.chunk == chunk


@pytest.mark.parametrize(
    ("fixed_s", "deadline_s", "chunk"), [(0, 0.1, 25), (0, 0.001, 10), (0, 1, 100), (0.01, 0.1, 40)]
)
def test_once_a_profile_tells_the_fixed_cost_chunks_shrink_for_a_very_tight_deadline(fixed_s, deadline_s, chunk):
    speed = DeviceSpeed(Cost(each_s=0.001), 1000)
    speed.allow_for(deadline_s)
    speed.expect(Cost(fixed_s=fixed_s, each_s=0.001))
    assert speed.chunk == pytest.approx(chunk, abs=1)


def test_a_profile_that_is_off_is_made_up_for_within_one_short_job():
    ended_s, _ = play(120, each(fast=0.001, slow=0.003), each(fast=0.001, slow=0.002))
    assert ended_s == pytest.approx(0.09, rel=0.1)


def test_a_small_job_avoids_a_device_with_a_large_fixed_cost():
    truth = {"gpu": Cost(fixed_s=0.02, each_s=0.0001), "cpu": Cost(each_s=0.002)}
    assert play(5, truth)[1] == [("cpu", 5)]
    assert {device for device, _ in play(5000, truth)[1]} == {"cpu", "gpu"}


@pytest.mark.parametrize(("taken_s", "chunk"), [(QUANTUM_S / 2, 60), (QUANTUM_S, 50), (QUANTUM_S * 2, 40)])
def test_a_chunk_changes_by_a_fifth_as_its_device_runs_ahead_or_behind(taken_s, chunk):
    speed = DeviceSpeed(Cost(each_s=0.001), most=100)
    speed.note(50, taken_s, now_s=0)
    assert speed.chunk == chunk


def test_a_chunk_that_was_not_filled_does_not_grow():
    speed = DeviceSpeed(Cost(each_s=0.001), most=100)
    speed.note(3, 0.003, now_s=0)
    assert speed.chunk == 50


def test_one_stall_is_soon_forgotten_and_a_slow_spell_is_forgiven_in_time():
    speed = DeviceSpeed(Cost(each_s=0.01), most=1)
    for taken_s in (*[0.01] * 20, 60):
        speed.note(1, taken_s, now_s=0)
    assert speed.estimate(0, now_s=0).each_s < 0.015
    for _ in range(30):
        speed.note(1, 0.1, now_s=0)
    assert [speed.estimate(0, now_s).each_s for now_s in (0, 200)] == pytest.approx([0.1, 0.01], rel=0.02)


def test_a_profile_that_comes_late_keeps_what_was_measured():
    speed = DeviceSpeed(Cost(each_s=0.004), most=100)
    speed.note(8, 0.02, now_s=0)
    speed.expect(Cost(fixed_s=0.002, each_s=0.001))
    assert speed.estimate(0, now_s=0).finish_s(8) == pytest.approx(0.02)


def test_work_that_was_left_to_a_faster_device_is_taken_once_that_is_overdue_or_retired():
    speeds = {device: DeviceSpeed(cost, 1) for device, cost in each(fast=0.01, slow=0.1).items()}
    splitter = Splitter({"fast": 1, "slow": 1})
    splitter.start(next(splitter.offers(speeds, 2, now_s=0)), 1)

    def takers(now_s):
        return [offer.device for offer in splitter.offers(speeds, 1, now_s)]

    assert (takers(0.02), takers(0.2)) == ([], ["slow"])
    splitter.retire("fast")
    assert takers(0.02) == ["slow"]
