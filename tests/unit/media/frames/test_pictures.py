import av
import numpy as np
import pytest

from dualplane.media.frames.pictures import ColourSpace, YuvPicture
from dualplane.media.frames.sizing import FrameSizing
from dualplane.media.frames.video_pictures import picture_of
from dualplane.media.images.codec import decode_image
from dualplane.schemas.records.cluster import ModelInput

COLOURS = np.array([[(200, 30, 30), (30, 200, 30), (30, 30, 200)], [(0, 0, 0), (255, 255, 255), (220, 180, 40)]])
BT709, BT601, BT2020, SMPTE240, LIMITED, FULL = 1, 5, 9, 7, 1, 2


def frame_of(name, matrix, colour_range, size):
    """Six patches of colour."""
    rgb = av.VideoFrame.from_ndarray(COLOURS.astype(np.uint8).repeat(64, 0).repeat(64, 1), "rgb24")
    frame = rgb.reformat(*size, name, dst_colorspace=matrix, dst_color_range=colour_range)
    frame.colorspace, frame.color_range = matrix, colour_range
    return frame


def patches(pixels, rows=2, columns=3):
    height, width, _ = pixels.shape
    return pixels[height // rows // 2 :: height // rows + 1, width // columns // 2 :: width // columns + 1].astype(int)


@pytest.mark.parametrize("size", [(384, 256), (381, 253)])
@pytest.mark.parametrize(
    ("name", "matrix", "colour_range"),
    [
        ("yuv420p", BT709, LIMITED),
        ("yuv420p", BT709, FULL),
        ("yuv420p", BT601, LIMITED),
        ("yuv420p", BT2020, LIMITED),
        ("yuv420p", SMPTE240, LIMITED),
        ("yuvj422p", BT601, FULL),
        ("yuv444p", BT709, LIMITED),
        ("nv12", BT709, LIMITED),
        ("yuyv422", BT601, LIMITED),
        ("yuv420p10le", BT709, LIMITED),
    ],
)
def test_colours_survive_any_format_range_and_matrix(name, matrix, colour_range, size):
    picture = picture_of(frame_of(name, matrix, colour_range, size))
    assert picture.size == size
    for wanted in (size, (95, 63)):
        for pixels in (decode_image(picture.jpeg(wanted)), picture.pixels(wanted)):
            assert pixels.shape[1::-1] == wanted
            assert np.abs(patches(pixels) - COLOURS).max() <= 5


@pytest.mark.parametrize("turns", [-1, 1, 2])
def test_a_turned_video_is_sent_upright(turns):
    planes = list(frame_of("yuv444p", BT601, FULL, (384, 256)).to_ndarray())
    picture, upright = YuvPicture(planes, ColourSpace(), turns), np.rot90(COLOURS, turns)
    assert picture.size == (128 * upright.shape[1], 128 * upright.shape[0])
    pixels = decode_image(picture.jpeg((picture.size[0] // 4, picture.size[1] // 4)))
    assert np.abs(patches(pixels, *upright.shape[:2]) - upright).max() <= 5


def test_the_thumbnail_is_the_same_whatever_size_was_sent():
    planes = list(np.random.default_rng(0).integers(0, 256, (3, 720, 1280), np.uint8))
    first, second = YuvPicture(planes, ColourSpace()), YuvPicture(planes, ColourSpace())
    first.jpeg((64, 36))
    assert np.array_equal(first.thumbnail, second.thumbnail)


@pytest.mark.parametrize(("width", "height"), [(33, 20), (34, 21)])
def test_a_jpeg_with_an_odd_side_does_not_depend_on_the_memory_after_its_planes(width, height):
    def jpeg(after):
        luma = np.full((height + 1, width), after, np.uint8)[:height]
        luma[:] = 120
        chroma = np.full(((height + 1) // 2, (width + 1) // 2), 128, np.uint8)
        return YuvPicture([luma, chroma, chroma], ColourSpace()).jpeg((width, height))

    assert jpeg(0) == jpeg(255)
    assert decode_image(jpeg(0)).shape == (height, width, 3)


def test_a_frame_of_the_models_size_is_closer_to_its_pixels_than_one_that_max_side_shrank():
    picture = YuvPicture(list(np.random.default_rng(0).integers(100, 156, (3, 128, 256), np.uint8)), ColourSpace())

    def error(sizing):
        return np.abs(decode_image(picture.jpeg_for(sizing)).astype(int) - picture.pixels((128, 64))).mean()

    for_model = FrameSizing(side_px=0, model=ModelInput(width=128, height=128, is_padded=True))
    assert error(for_model) < 0.6 * error(FrameSizing(side_px=128))
