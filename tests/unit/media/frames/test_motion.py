import numpy as np
import pytest

from dualplane.media.frames.motion import MotionGate
from dualplane.media.frames.pictures import ColourSpace, RgbPicture, YuvPicture
from dualplane.schemas.site.cameras import MotionOptions


def passed(picture, frames=60, **options):
    gate = MotionGate(MotionOptions(**options))
    return [number for number in range(frames) if gate.passes(RgbPicture(picture(number)).thumbnail, number / 5)]


def noisy(number, level=100, sigma=10):
    return np.random.default_rng(number).normal(level, sigma, (120, 160, 3)).clip(0, 255).astype(np.uint8)


START = list(range(4))


@pytest.mark.parametrize("picture", [noisy, lambda n: noisy(n, sigma=25), lambda n: noisy(n, 100 + n / 5)])
def test_noise_and_fading_light_pass_only_at_each_recheck(picture):
    assert passed(picture) == [*START, 28, 53]


def test_a_lighting_step_is_run_once():
    assert passed(lambda n: noisy(n, 160 if n >= 20 else 100), recheck=60) == [*START, 20]


def test_a_small_object_passes_and_so_does_the_moment_after_it():
    def picture(number):
        pixels = noisy(number)
        if 20 <= number < 25:
            pixels[50:58, 4 * number : 4 * number + 4] = 200
        return pixels

    assert passed(picture, recheck=60) == [*START, *range(20, 29)]
    assert passed(picture, recheck=60, sensitivity=0) == START


def test_an_object_that_differs_only_in_colour_passes():
    def picture(number):
        planes = [np.full(shape, 128, np.uint8) for shape in ((240, 320), (120, 160), (120, 160))]
        planes[2][50:58, 50:58] += 20 * (number >= 20)
        return YuvPicture(planes, ColourSpace()).thumbnail

    gate = MotionGate(MotionOptions(recheck=60))
    assert [n for n in range(40) if gate.passes(picture(n), n / 5)] == [*START, 20, 21, 22, 23]


def test_who_sways_in_place_is_run_once_a_second_and_who_walks_every_time():
    def person(left):
        pixels = np.full((120, 160, 3), 100, np.uint8)
        pixels[30:90, left : left + 20] = 200
        return pixels

    assert passed(lambda n: person(40 + n % 2), 30) == [*START, 8, 13, 18, 23, 28]
    assert passed(lambda n: person(10 + n), 30) == list(range(30))
    assert passed(lambda n: person(40 + (n >= 10)), 30) == [*START, 10, 15]  # A zone needs to see it twice.


@pytest.mark.parametrize("step", [1, 4])
def test_a_small_faint_object_that_travels_is_run_every_time(step):
    def picture(number):
        pixels = np.full((120, 160, 3), 100, np.uint8)
        pixels[50:56, 10 + step * number : 12 + step * number] = 130
        return pixels

    assert passed(picture, 30) == list(range(30))


def test_a_change_too_slow_to_see_between_two_frames_adds_up():
    def picture(number):
        pixels = noisy(number, sigma=1)
        pixels[40:80, 40:80] += number // 2
        return pixels

    assert 16 <= passed(picture, recheck=60)[len(START)] <= 50
