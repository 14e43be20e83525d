from fractions import Fraction

import numpy as np
import pytest

from dualplane.media.files.reader import read_frames
from dualplane.media.files.video import read_pictures
from dualplane.media.frames.pictures import RgbPicture
from dualplane.media.frames.pixel_aspect import PixelAspect, jpeg_aspect, shown_size
from dualplane.media.images.codec import decode_image
from dualplane.media.probe import probe
from dualplane.schemas.site.cameras import SourceOptions
from tests.support.samples.videos import write_anamorphic


def white_box(image):
    rows, columns = np.nonzero(decode_image(image)[..., 1] > 128)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize(
    ("kind", "how", "size", "box"),
    [
        ("mp4", {}, (64, 48), [0, 0, 32, 24]),
        ("mp4", {"in_codec": 2}, (128, 48), [0, 0, 64, 24]),
        ("mp4", {"in_container": "3/2"}, (96, 48), [0, 0, 48, 24]),
        ("mp4", {"in_codec": 2, "in_container": "3/2"}, (96, 48), [0, 0, 48, 24]),
        ("mp4", {"in_codec": 2, "turned": 90}, (48, 128), [0, 64, 24, 128]),
        ("mov", {"in_codec": 2, "turned": 90, "codec": "png"}, (48, 128), [0, 64, 24, 128]),
        ("mp4", {"in_codec": 40}, (64, 48), [0, 0, 32, 24]),
        ("ts", {"in_codec": "1/2"}, (32, 48), [0, 0, 16, 24]),
        ("flv", {"in_codec": 2}, (128, 48), [0, 0, 64, 24]),
        ("avi", {"in_codec": 2, "codec": "mjpeg"}, (128, 48), [0, 0, 64, 24]),
    ],
)
def test_a_video_is_read_as_a_player_shows_it(tmp_path, kind, how, size, box):
    path = write_anamorphic(tmp_path / "video", kind, **how)
    found = probe(SourceOptions(source=str(path)))
    assert [(found.width, found.height)] * 3 == [picture.size for picture, _ in read_pictures(path, None)] == [size] * 3
    assert [white_box(frame.image) for frame in read_frames(path)] == [box] * 3


def test_the_shape_may_change_on_the_way(tmp_path):
    parts = [write_anamorphic(tmp_path / "part", "ts", in_codec=ratio).read_bytes() for ratio in (2, "1/2", None)]
    (tmp_path / "video").write_bytes(b"".join(parts))
    widths = [picture.size[0] for picture, _ in read_pictures(tmp_path / "video", None)]
    assert widths == [128] * 3 + [32] * 3 + [64] * 3


def test_a_container_that_is_wrong_leaves_the_word_to_the_codec():
    aspect = PixelAspect(Fraction(255))
    aspect.update(Fraction(16, 11))
    assert shown_size(704, 576, aspect.ratio) == (1024, 576)


def test_rounding_is_no_stretch_and_no_stretch_passes_a_limit():
    assert shown_size(854, 480, Fraction(1280, 1281)) == (854, 480)
    assert shown_size(8000, 6000, Fraction(2)) == (8000, 6000)


@pytest.mark.parametrize(("unit", "across", "down", "ratio"), [(0, 2, 1, 2), (1, 2, 1, 1), (0, 1, 0, 1), (0, 99, 1, 1)])
def test_a_jpeg_states_a_ratio_only_without_a_unit(unit, across, down, ratio):
    assert jpeg_aspect(b"\xff\xd8\xff\xe0\0\x10JFIF\0\1\2" + bytes([unit, 0, across, 0, down])) == ratio


def test_no_row_is_skipped_where_the_height_shrinks_further_than_the_width():
    pixels = np.zeros((64, 32, 3), np.uint8)
    pixels[::4] = 200
    assert set(RgbPicture(pixels, aspect=Fraction(2)).pixels((16, 16)).flat) == {50}
