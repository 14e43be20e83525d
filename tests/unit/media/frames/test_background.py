"""What an ingest service sends for moving tiles."""

import numpy as np
import pytest

from dualplane.ingest.recording_reader import RecordingReader
from dualplane.media.files.reader import SourceFrame
from dualplane.media.frames.encoder import FrameEncoder
from dualplane.media.frames.pictures import ColourSpace, RgbPicture, YuvPicture
from dualplane.media.frames.sizing import FrameSizing, sizing_for
from dualplane.media.images.codec import decode_image
from dualplane.schemas.control.messages import StreamAssignment
from dualplane.schemas.records.bookmarks import Playhead, Sampling
from dualplane.schemas.site.cameras import MotionOptions, SourceOptions
from dualplane.schemas.site.spec import StreamSpec

SIZING = FrameSizing(has_still_background=True)
LEFT_HALF = (((0, 0), (0.5, 0), (0.5, 1), (0, 1)),)


def picture(seed, *lefts, size=(640, 128), side=12, is_yuv=True):
    """Bright squares on a noisy grey."""
    luma = np.random.default_rng(seed).integers(76, 85, size[::-1], np.uint8)
    for left in lefts:
        luma[40 : 40 + side, left : left + side] = 220
    if not is_yuv:
        return RgbPicture(np.dstack([luma] * 3))
    chroma = np.full(((size[1] + 1) // 2, (size[0] + 1) // 2), 128, np.uint8)
    return YuvPicture([luma, chroma, chroma], ColourSpace(0.2126, 0.0722, is_full_range=False))


def sent(encoder, *pictures, step_s=0.2):
    return [decode_image(encoder.encode(each, n * step_s, b"its own").image) for n, each in enumerate(pictures)]


@pytest.mark.parametrize("kind", [{}, {"is_yuv": False}, {"size": (641, 127)}])
def test_only_what_moves_changes_and_what_has_stopped_stays_in_the_picture(kind):
    frames = sent(FrameEncoder(SIZING, None), *(picture(n, x, **kind) for n, x in enumerate((60, 100, 100))))
    assert np.array_equal(frames[0][:, 220:], frames[1][:, 220:])
    assert np.array_equal(frames[1], frames[2])
    assert frames[2][46, 66, 0] < 100 < 200 < frames[2][46, 106, 0]


def masked(motion=None, **mask):
    spec = StreamSpec(model="m", tiles={"moving": True}, masks={"left": {"points": LEFT_HALF[0], **mask}})
    sizing = sizing_for(StreamAssignment(stream="s", epoch=1, spec=spec, models={}))
    return FrameEncoder(sizing, motion, spec.motion_masks)


def test_who_walks_through_a_mask_of_only_motion_is_shown_where_they_are_but_opens_no_gate():
    pictures = [picture(n, 60 + 40 * (n % 2), side=24) for n in range(8)]
    frames = sent(masked(only="motion"), *pictures[:2])
    assert frames[1][46, 66, 0] < 100 < 200 < frames[1][46, 106, 0]
    gated = masked(MotionOptions(), only="motion")
    assert [gated.encode(each, n / 2).still for n, each in enumerate(pictures)][-2:] == [True, True]


def test_masked_motion_changes_nothing_until_the_recheck_unless_it_reaches_out_of_the_mask():
    pictures = [picture(n, left, side=24) for n, left in enumerate((60, 100, 314, 100))]
    frames = sent(masked(), *pictures, step_s=2)
    assert np.array_equal(frames[0], frames[1])
    assert (frames[2][46, 316:324, 0] > 200).all()
    assert frames[3][46, 66, 0] < 100 < 200 < frames[3][46, 106, 0]


def test_what_is_too_small_for_the_motion_gate_opens_it_on_a_stream_with_tiles():
    pictures = [picture(0, size=(1280, 720))] * 6 + [picture(0, 600, size=(1280, 720), side=10)]
    encoders = FrameEncoder(FrameSizing(), MotionOptions()), FrameEncoder(SIZING, MotionOptions())
    stills = [[each.encode(shown, n / 10).still for n, shown in enumerate(pictures)][-2:] for each in encoders]
    assert stills == [[True, True], [True, False]]


def test_frames_that_are_passed_over_count_for_those_after_them():
    whole, resumed = FrameEncoder(SIZING, None), FrameEncoder(SIZING, None)
    for n in range(2):
        whole.encode(picture(n, 50 * n), n)
        resumed.pass_over(lambda n=n: picture(n, 50 * n), n)
    assert resumed.encode(picture(2, 400), 2) == whole.encode(picture(2, 400), 2)


@pytest.mark.parametrize("motion", [False, {"recheck": 3}])
def test_a_recording_gives_the_same_frames_wherever_it_is_resumed(motion):
    pictures = [picture(n, 20 * min(n, 5), size=(192, 64)) for n in range(16)]

    def frames():
        for n, each in enumerate(pictures):
            yield SourceFrame(lambda encoder, at_s, each=each: encoder.encode(each, at_s), n / 2)

    def read(playhead, count):
        reader, options = RecordingReader(frames, playhead), SourceOptions(motion=motion)
        return [reader.read(options, Sampling(fps=1, loop=True), SIZING) for _ in range(count)]

    whole = read(Playhead(), 12)
    for done, sample in enumerate(whole, 1):
        assert read(sample.after, len(whole) - done) == whole[done:]
