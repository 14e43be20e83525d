import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualplane.policy.streams.overload import (
    ALLOWANCE_LASTS_S,
    UNLIMITED_FPS,
    AdaptiveLimit,
    RateRequest,
    Throttle,
    allowances,
)

ASKS = {"door": RateRequest(5, 1, 10, (1,)), "yard": RateRequest(0, 1, 10, (1,)), "shed": RateRequest(0, 2, 20, (1,))}


@pytest.mark.parametrize(
    ("limit", "allowed"),
    [
        (math.inf, {}),
        (40, {}),
        (22, {"yard": 4, "shed": 8}),
        (8, {"door": 5, "yard": 1, "shed": 2}),
        (0, {"door": 1, "yard": 1, "shed": 2}),
    ],
)
def test_the_lowest_priority_falls_first_and_none_below_its_minimum(limit, allowed):
    assert allowances(ASKS, (limit,)) == pytest.approx(allowed)


amounts = st.floats(0.1, 100)


@given(
    st.lists(st.builds(RateRequest, st.integers(0, 2), amounts, amounts, st.tuples(amounts, amounts)), max_size=8),
    st.tuples(st.floats(0, 1e4), st.floats(0, 1e4)),
)
def test_what_is_allowed_fits_every_resource_unless_the_minimums_do_not(asks, limits):
    allowed = allowances(dict(enumerate(asks)), limits)
    for resource, limit in enumerate(limits):
        used = sum(min(allowed.get(key, math.inf), ask.fps) * ask.costs[resource] for key, ask in enumerate(asks))
        assert used <= max(limit, sum(ask.floor_fps * ask.costs[resource] for ask in asks)) + 1e-6


def test_a_limit_drops_only_for_lateness_that_lasts_and_rises_again():
    adaptive = AdaptiveLimit()

    def after(times, wait, any_late, wanted=150):
        for _ in range(times):
            adaptive.update(served=100, floor=10, wanted=wanted, wait=wait, any_late=any_late)
        return adaptive.limit

    assert after(9, wait=0.9, any_late=False) == after(9, wait=0.1, any_late=True) == math.inf
    assert after(1, wait=1, any_late=True) == math.inf
    assert after(1, wait=1, any_late=True) == 75
    assert 75 < after(3, wait=0, any_late=False) < 100
    assert 112 < after(10, wait=0, any_late=False) < 120
    assert after(1, wait=0, any_late=False, wanted=100) == math.inf


@pytest.mark.parametrize("fps", [1, 3.5, 9, 10])
def test_a_throttle_lets_the_allowed_rate_through_until_it_lapses(fps):
    throttle, admitted = Throttle(), 0
    for tick in range(1000):
        throttle.allow(fps, tick / 10)
        admitted += throttle.admits(tick / 10)
    assert admitted == pytest.approx(100 * fps, abs=2)
    assert all(throttle.admits(100 + ALLOWANCE_LASTS_S + tick / 100) for tick in range(9))


@pytest.mark.parametrize("wait", [0.3, 0.6])
def test_where_long_waits_are_normal_a_limit_still_rises_again(wait):
    adaptive = AdaptiveLimit()
    for turn in range(100):
        adaptive.update(served=min(adaptive.limit, 100), floor=10, wanted=100, wait=wait, any_late=turn < 2)
    assert adaptive.limit == math.inf


def test_once_it_is_unlimited_a_throttle_lets_through_frames_that_are_sent_in_one_tick_of_the_clock():
    throttle = Throttle()
    throttle.allow(2, now_s=5)
    throttle.allow(UNLIMITED_FPS, now_s=6)
    assert all(throttle.admits(6.1) for _ in range(5))
