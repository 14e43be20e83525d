import av

from dualplane.media.cameras.freeze_detection import FreezeDetector
from dualplane.media.frames.pictures import RgbPicture
from dualplane.media.frames.video_pictures import picture_of
from tests.support.fakes.cameras import encode_clip, scene


def frozen_at_s(pictures, stamps=None):
    decoder, detector = av.CodecContext.create("h264", "r"), FreezeDetector()
    frames = (frame for data, *_ in encode_clip(pictures, gop=10) for frame in decoder.decode(av.Packet(data)))
    for number, frame in enumerate(frames):
        if detector.check(picture_of(frame), number / 10, is_key=frame.key_frame, stamp=stamps or number):
            return number / 10
    return None


def test_a_repeated_picture_is_frozen_and_a_still_scene_is_not():
    size = (160, 120)
    assert 4 <= frozen_at_s([scene(0, size)] * 110) < 10
    assert frozen_at_s(scene(number, size, moving=False) for number in range(110)) is None
    assert frozen_at_s((scene(number, size) for number in range(60)), stamps=7) == 5


def test_connecting_again_does_not_thaw_a_camera_but_a_new_picture_does():
    detector = FreezeDetector(frozen=True)
    assert [bool(detector.check(RgbPicture(scene(n)), 100, is_key=True, stamp=None)) for n in (0, 0, 1)] == [
        True,
        True,
        False,
    ]
