"""The sites that capacity is measured on."""

import pytest

from benchmarks.placing.sites import JUDGED_S, Shift, generate_site


def test_a_seed_decides_the_whole_site():
    assert generate_site(1000) == generate_site(1000) != generate_site(1001)


@pytest.mark.parametrize(("time_s", "factor"), [(-5, 1), (10, 1), (12, 0.75), (20, 0.5), (32, 0.75), (40, 1)])
def test_a_shift_fades_in_and_out(time_s, factor):
    assert Shift(0.5, at_s=10, fade_s=4, until_s=30).at(time_s) == factor


def test_the_judged_frames_are_the_same_whenever_a_camera_was_opened():
    for camera in generate_site(1000).cameras:
        early, late = ([each for each in camera.frames(opened_s) if each[0] >= 0] for opened_s in (-30, -5))
        assert early == late


def test_a_gated_camera_sends_its_declared_rate_only_while_it_is_awake():
    camera = next(each for each in generate_site(1000).cameras if each.group is not None)
    due_s = [due_s for due_s, _ in camera.frames(0)]
    awake_s = sum(map(camera.is_awake, range(int(JUDGED_S))))
    assert camera.spec.motion
    assert sum(map(camera.is_awake, due_s)) == pytest.approx(awake_s * camera.spec.fps, rel=0.1)
    assert sum(not camera.is_awake(each) for each in due_s) == pytest.approx((JUDGED_S - awake_s) / 5, abs=3)


def test_a_group_wakes_twice_and_over_some_seconds():
    group = [each for each in generate_site(1000).cameras if each.group == 0]
    for wake in range(2):
        starts_s = [each.awake[wake].start_s for each in group]
        assert 1 < max(starts_s) - min(starts_s) < 10
