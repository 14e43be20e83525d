import io
import random

import av
import numpy as np
import pytest
from PIL import Image

from dualplane.ingest.publisher import CoreMeter
from dualplane.media.cameras.buffer import CameraBuffer
from dualplane.media.cameras.camera import pause_s
from dualplane.media.cameras.freeze_detection import FreezeDetector
from dualplane.media.cameras.mjpeg import JpegSplitter
from dualplane.media.frames.motion import MotionGate
from dualplane.media.frames.sampling import ArrivalSampler
from dualplane.media.images.codec import encode_jpeg
from dualplane.schemas.site.cameras import MotionOptions
from dualplane.schemas.wire.frames import Origin
from tests.support.fakes.cameras import encode_clip, scene

JPEGS = [encode_jpeg(scene(number, (64, 48))) for number in range(3)]


def split(data, step):
    splitter = JpegSplitter()
    return [image for at in range(0, len(data), step) for image in splitter.feed(data[at : at + step])]


@pytest.mark.parametrize("step", [1, 7, 10**6])
@pytest.mark.parametrize(
    "between", [b"\r\n--b\r\nContent-Length: 5\r\n\r\n", b"\n----b\n\n", b"b\r\n\r\n", b"\0\0", b""]
)
def test_pictures_are_found_whatever_is_between_them(between, step):
    progressive = io.BytesIO()
    Image.fromarray(scene(0, (64, 48))).save(progressive, "JPEG", progressive=True)
    with_thumbnail = b"\xff\xd8\xff\xe1" + (len(JPEGS[1]) + 2).to_bytes(2) + JPEGS[1] + JPEGS[0][2:]
    images = [JPEGS[0], with_thumbnail, progressive.getvalue(), JPEGS[2]]
    assert split(b"".join(between + image for image in images), step) == images


@pytest.mark.parametrize("step", [1, 10**6])
@pytest.mark.parametrize("cut", [30, 100, 300, -50])
def test_a_cut_off_picture_does_not_take_the_next_with_it(cut, step):
    broken, *whole = split(b"\r\n--b\r\n\r\n".join([JPEGS[0][:cut], *JPEGS[1:]]), step)
    assert broken.startswith(JPEGS[0][:cut])
    assert whole == JPEGS[1:]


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


def frozen_at_s(pictures, stamps=None):
    decoder, detector = av.CodecContext.create("h264", "r"), FreezeDetector()
    frames = (frame for data, *_ in encode_clip(pictures, gop=10) for frame in decoder.decode(av.Packet(data)))
    for number, frame in enumerate(frames):
        if detector.check(
            frame.to_ndarray(format="rgb24"), number / 10, is_key=frame.key_frame, stamp=stamps or number
        ):
            return number / 10
    return None


def test_a_repeated_picture_is_frozen_and_a_still_scene_is_not():
    size = (160, 120)
    assert 4 <= frozen_at_s([scene(0, size)] * 110) < 10
    assert frozen_at_s(scene(number, size, moving=False) for number in range(110)) is None
    assert frozen_at_s((scene(number, size) for number in range(60)), stamps=7) == 5


def test_connecting_again_does_not_thaw_a_camera_but_a_new_picture_does():
    detector = FreezeDetector(frozen=True)
    assert [bool(detector.check(scene(n), 100, is_key=True, stamp=None)) for n in (0, 0, 1)] == [True, True, False]


def test_sampling_keeps_the_rate_and_loses_nothing_to_jitter():
    fast, matched, chance = ArrivalSampler(5), ArrivalSampler(5), random.Random(0)
    assert sum(fast.keeps(number / 25) for number in range(2500)) == 501
    assert all(matched.keeps(number / 5 + chance.uniform(0, 0.1)) for number in range(500))


@pytest.mark.parametrize(("live", "left"), [(True, [3, 10, 97, 98, 99]), (False, list(range(100)))])
def test_a_slow_broker_costs_a_live_camera_frames_but_no_delay_and_no_event(live, left):
    buffer = CameraBuffer(live=live)
    for number in range(100):
        origin = Origin(camera_state="frozen" if number == 3 else None, status="still" if number > 10 else None)
        buffer.put(b"" if origin.status else b"image", number, origin, number / 5)
    assert [frame.seq for frame in iter(buffer.take, None)] == left
    assert buffer.skipped == 100 - len(left)


def test_pauses_are_jittered_and_bounded():
    chance = random.Random(0)
    pauses_s = {pause_s(10**6, "unreachable", chance) for _ in range(50)}
    assert len(pauses_s) == 50
    assert 2 <= min(pauses_s) < max(pauses_s) <= 4 < pause_s(10, "unauthorized", chance)


def test_the_cost_of_decoding_stands_while_the_camera_is_down():
    meter = CoreMeter()
    readings = [(1, 0, True), (1.5, 5, True), (1.5, 50, False), (1.5, 60, True), (2.5, 65, True)]
    assert [meter.cores(cpu_s, now_s, reading=up) for cpu_s, now_s, up in readings] == [None, 0.1, 0.1, 0.1, 0.2]
