"""Real H.264 and H.265, arriving on a clock that the test turns."""

import functools
import itertools
from typing import NamedTuple

import av
import pytest

from dualplane.media.cameras.decoder import PacketDecoder, VideoTrack
from dualplane.media.cameras.packet_queue import PacketQueue
from dualplane.media.frames.motion import MotionGate
from dualplane.media.frames.sampling import ArrivalSampler
from dualplane.media.frames.video_pictures import picture_of
from dualplane.schemas.site.cameras import MotionOptions
from tests.support.fakes.cameras import encode_clip, packets_of, scene

FPS, GOP = 15, 30


@functools.cache
def clip(codec="libx264", b_frames=0, gop=GOP, moves=range(0), frames=8 * GOP):
    def picture(number):
        pixels = scene(number, (160, 96), moving=False)
        if number >= moves.start and moves:
            left = 4 * (min(number, moves.stop) - moves.start) % 140
            pixels[60:80, left : left + 12] = 220
        return pixels

    return encode_clip(map(picture, range(frames)), codec=codec, fps=FPS, gop=gop, b_frames=b_frames)


class CountingDecoder(PacketDecoder):
    decoded = 0

    def decode(self, packet):
        self.decoded += 1
        return super().decode(packet)

    def decode_alone(self, packet):
        self.decoded += 1
        return super().decode_alone(packet)


class Outcome(NamedTuple):
    arrived: int
    told: int
    """Both in packets from the start."""
    is_run: bool
    stamp: int | None
    work: int
    """How many packets were decoded for it, once it was there."""


def play(data, fps, codec="h264", motion=None):
    """The outcomes, and the share of packets that were decoded. Checks each picture against a plain decoder's."""
    plain = av.CodecContext.create(codec, "r")
    right = {f.pts: picture_of(f).checksum() for each in (*packets_of(data), None) for f in plain.decode(each)}
    decoder = CountingDecoder(VideoTrack(av.CodecContext.create(codec, "r"), "RTSP"), "cpu")
    gate, keys, outcomes = motion and MotionGate(motion), [], []
    queue = PacketQueue(decoder, ArrivalSampler(fps), gate if motion and motion.keyframes else None)
    for number, packet in enumerate((*packets_of(data), None)):
        before = decoder.decoded
        for capture, at_s, is_sampled in queue.add(packet, number / FPS) if packet else queue.finish():
            if picture := capture and capture.picture():
                assert picture.checksum() == right[capture.stamp]
                keys += [capture.stamp] * capture.is_key
            if is_sampled:
                is_run = bool(picture) and (not gate or gate.passes(picture.thumbnail, at_s))
                stamp = capture and capture.stamp
                outcomes.append(Outcome(round(at_s * FPS), number, is_run, stamp, decoder.decoded - before))
    assert keys == sorted(set(keys))  # One that came twice would pass for a frozen camera's.
    return outcomes, decoder.decoded / len(data)


@pytest.mark.parametrize(("encoder", "codec"), [("libx264", "h264"), ("libx265", "hevc")])
@pytest.mark.parametrize(
    ("b_frames", "fps", "most_decoded"),
    [(0, None, 1), (0, 5, 0.95), (0, 0.5, 0.16), (0, 0.2, 0.35), (2, None, 1), (2, 5, 0.95), (3, 1, 0.7)],
)
def test_only_what_samples_need_is_decoded_and_none_is_delayed(encoder, codec, b_frames, fps, most_decoded):
    data = clip(encoder, b_frames)
    outcomes, decoded = play(data, fps, codec)
    assert decoded <= most_decoded
    assert len(outcomes) == pytest.approx(len(data) * (fps or FPS) / FPS, abs=2)
    assert {(each.told - each.arrived, each.work) for each in outcomes} == {(0, 1)}
    assert all(0 <= each.arrived - each.stamp <= b_frames for each in outcomes)  # As from a plain decoder.


@pytest.mark.parametrize("b_frames", [0, 2])
def test_a_decoder_with_threads_delays_no_sample_by_more_than_its_threads_do(monkeypatch, b_frames):
    monkeypatch.setattr("dualplane.media.cameras.decoder._ONE_CORE_PIXELS", -1)
    outcomes, decoded = play(clip("libx264", b_frames), 0.7)
    assert (len(outcomes), decoded < 0.9) == (12, True)
    assert all(each.told == each.arrived <= each.stamp + 3 + b_frames for each in outcomes)


def test_a_keyframe_that_comes_early_or_late_costs_no_sample():
    parts = [clip(gop=gop, frames=2 * gop) for gop in (12, 40, 7, 25)]
    starts = itertools.accumulate(map(len, parts), initial=0)
    data = [(each, start + n, key) for start, part in zip(starts, parts, strict=False) for each, n, key in part]
    outcomes, _ = play(data, 0.7)
    assert len(outcomes) == 9
    assert all(each.told == each.arrived == each.stamp for each in outcomes)


KEYFRAMES = MotionOptions(keyframes=True)


@pytest.mark.parametrize("b_frames", [0, 2])
def test_a_still_camera_decodes_only_keyframes_and_is_still_rechecked(b_frames):
    outcomes, decoded = play(data := clip(b_frames=b_frames), 5, motion=KEYFRAMES)
    assert decoded * len(data) <= 2 * GOP + 7  # The first group, the keyframes, and what is held at the end.
    assert len(outcomes) == pytest.approx(len(data) / 3, abs=1)
    assert [each.arrived for each in outcomes] == sorted({each.arrived for each in outcomes})
    assert [each.stamp for each in outcomes[4:] if each.is_run] == [90, 180]


@pytest.mark.parametrize(("encoder", "codec", "b_frames"), [("libx264", "h264", 0), ("libx265", "hevc", 2)])
def test_a_keyframe_that_differs_has_all_since_the_last_run_at_twice_the_pace(encoder, codec, b_frames):
    data = clip(encoder, b_frames, moves=range(70, 170), frames=9 * GOP)
    outcomes, _ = play(data, 5, codec, KEYFRAMES)
    plain, _ = play(data, 5, codec, MotionOptions())
    assert len(outcomes) == len(plain)
    moving, wanted = ([each for each in run if each.is_run and GOP < each.stamp < 200] for run in (outcomes, plain))
    assert [each.stamp for each in moving] == [each.stamp for each in wanted]
    assert moving[-1].stamp >= 170
    assert (moving[0].told, moving[-1].told) == (90, moving[-1].arrived)
    assert max(len(list(same)) for _, same in itertools.groupby(each.told for each in moving)) == 1


def test_no_frame_waits_long_for_a_keyframe_that_does_not_come():
    data = [*clip(frames=2 * GOP), *((each, 2 * GOP + n, key) for each, n, key in clip(gop=200, frames=200))]
    outcomes, _ = play(data, 5, motion=KEYFRAMES)
    assert len(outcomes) == pytest.approx(len(data) / 3, abs=2)
    assert max(each.told - each.arrived for each in outcomes) <= 5 * FPS
