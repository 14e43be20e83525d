import numpy as np
import pytest

from dualplane.media.frames.encoder import MotionGate
from dualplane.schemas.site.cameras import MotionOptions


def passed(picture, frames=60, **options):
    gate = MotionGate(MotionOptions(**options))
    return [number for number in range(frames) if gate.passes(picture(number), number / 5)]


def noisy(number, level=100, sigma=10):
    return np.random.default_rng(number).normal(level, sigma, (120, 160, 3)).clip(0, 255).astype(np.uint8)


START = list(range(6))


@pytest.mark.parametrize("picture", [noisy, lambda n: noisy(n, sigma=25), lambda n: noisy(n, 100 + n / 5)])
def test_noise_and_fading_light_pass_only_at_each_recheck(picture):
    assert passed(picture) == [*START, 30, 55]


def test_a_lighting_step_is_run_once():
    assert passed(lambda n: noisy(n, 160 if n >= 20 else 100), recheck=60) == [*START, 20]


def test_a_small_object_passes_and_so_does_the_moment_after_it():
    def picture(number):
        pixels = noisy(number)
        if 20 <= number < 25:
            pixels[50:58, 4 * number : 4 * number + 4] = 200
        return pixels

    assert passed(picture, recheck=60) == [*START, *range(20, 31)]
    assert passed(picture, recheck=60, sensitivity=0) == START


def test_a_change_too_slow_to_see_between_two_frames_adds_up():
    def picture(number):
        pixels = noisy(number, sigma=1)
        pixels[40:80, 40:80] += number // 2
        return pixels

    assert 16 <= passed(picture, recheck=60)[len(START)] <= 50
