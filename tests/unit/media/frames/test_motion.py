import numpy as np
import pytest

from dualplane.media.frames.motion import MotionGate
from dualplane.media.frames.pictures import ColourSpace, RgbPicture, YuvPicture
from dualplane.schemas.site.cameras import MotionOptions


def passed(picture, frames=60, masks=(), **options):
    gate = MotionGate(MotionOptions(**options), masks)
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


def rectangle(left, top, right, bottom):
    return (left, top), (right, top), (right, bottom), (left, bottom)


MOST = (rectangle(0, 0, 0.8, 1),)


@pytest.mark.parametrize("scale", [1, 3])
def test_a_clock_under_a_tight_mask_is_no_motion_but_what_moves_beside_it_is(scale):
    def picture(number):
        pixels = np.full((120, 160, 3), 100, np.uint8)
        pixels[6:18, 8:64] = 255 * (number % 2)
        if number == 12:
            pixels[21:29, 30:36] = 200
        return pixels.repeat(scale, 0).repeat(scale, 1)

    overlapping = rectangle(0.05, 0.05, 0.3, 0.15), rectangle(0.2, 0.05, 0.4, 0.15)
    assert passed(picture, 20) == list(range(20))
    assert passed(picture, 20, overlapping) == [*START, *range(12, 17)]


def test_noise_and_light_are_judged_by_what_a_large_mask_leaves():
    assert passed(lambda n: noisy(n, sigma=25), 20, MOST) == START
    assert passed(lambda n: noisy(n, 160 if n >= 10 else 100), 20, MOST) == [*START, 10]


def test_a_mask_that_leaves_the_gate_no_pixel_does_not_blind_it():
    def picture(number):
        return np.roll(noisy(0, sigma=80).repeat(8, 1)[:, :160], 8 * number, 1)

    assert passed(picture, 8, (rectangle(0, 0, 0.995, 1),)) == list(range(8))


def test_the_thumbnail_stays_whole_for_freeze_detection():
    gate, thumbnails = MotionGate(MotionOptions(), MOST), [RgbPicture(noisy(n)).thumbnail for n in range(2)]
    for number, thumbnail in enumerate(thumbnails):
        gate.passes(thumbnail, number)
    assert all((each == RgbPicture(noisy(n)).thumbnail).all() for n, each in enumerate(thumbnails))
