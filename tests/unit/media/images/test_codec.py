import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from dualplane.media.errors import BadFrame
from dualplane.media.images.codec import decode_image, resize
from tests.support.samples.worst_images import saved

Y, X = np.mgrid[:32, :48]
PIXELS = np.dstack([X * 5, Y * 7, 250 - X * 2 - Y * 3]).astype(np.uint8)
PICTURE = Image.fromarray(PIXELS)
GREY = (X * 5).astype(np.uint8)


def assert_shows(data, wanted):
    pixels = decode_image(data)
    assert (pixels.shape, pixels.dtype) == (wanted.shape, np.uint8)
    assert np.abs(pixels.astype(int) - wanted).mean() < 5


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *[(kind, "RGB") for kind in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")],
        ("JPEG", "CMYK"),
        ("TIFF", "CMYK"),
        ("PNG", "RGBA"),
    ],
)
def test_formats_and_colour_models_give_the_same_picture(kind, mode):
    assert_shows(saved(PICTURE.convert(mode), kind), PIXELS)


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("JPEG", GREY),
        ("PNG", GREY),
        *[(kind, GREY.astype(np.uint16) * 257) for kind in ("PNG", "TIFF", "PPM")],
        ("TIFF", GREY.astype(np.float32) / 255),
    ],
)
def test_grey_of_any_depth_keeps_its_levels(kind, values):
    assert_shows(saved(Image.fromarray(values), kind), np.dstack([GREY] * 3))


def test_transparent_pixels_are_white():
    assert (decode_image(saved(Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "PNG")) == 255).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(kind, orientation):
    tagged = PICTURE.copy()
    tagged.getexif()[0x0112] = orientation
    assert_shows(saved(PICTURE, kind, exif=tagged.getexif()), np.asarray(ImageOps.exif_transpose(tagged)))


def test_harmless_jpeg_quirks_are_accepted():
    data = saved(PICTURE, "JPEG")
    assert_shows(saved(PICTURE, "JPEG", progressive=True), PIXELS)
    assert_shows(data + bytes(100), PIXELS)
    assert_shows(data[:-2] + bytes(40) + data[-2:], PIXELS)
    assert_shows(data[:2] + b"\xff\xe1\x00\x0cExif\0\0junk" + data[2:], PIXELS)


@pytest.mark.parametrize("options", [{}, {"progressive": True}])
def test_a_jpeg_cut_anywhere_is_bad(options):
    data = saved(PICTURE, "JPEG", **options)
    for length in range(len(data) - 2):
        with pytest.raises(BadFrame):
            decode_image(data[:length])


@pytest.mark.parametrize(
    "data",
    [
        b"hello",
        saved(PICTURE, "PNG")[:-40],
        saved(PICTURE, "EPS"),
        saved(PICTURE, "JPEG")[:-60] + b"\xff\xd9",
    ],
    ids=["text", "cut PNG", "PostScript", "cut JPEG with an end marker"],
)
def test_other_broken_input_is_bad(data):
    with pytest.raises(BadFrame):
        decode_image(data)


@pytest.mark.parametrize("side", [7100, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    jpeg = saved(PICTURE, "JPEG").replace(struct.pack(">BHH", 8, 32, 48), struct.pack(">BHH", 8, side, side), 1)
    png = saved(PICTURE, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    for data in (jpeg, png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]):
        with pytest.raises(BadFrame, match="50 megapixels"):
            decode_image(data)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "BMP", "GIF"]), st.integers(0, 700), st.integers(0, 255))
def test_a_damaged_byte_gives_pixels_or_a_bad_frame(kind, position, value):
    data = bytearray(saved(PICTURE, kind))
    data[position % len(data)] = value
    try:
        pixels = decode_image(bytes(data))
    except BadFrame:
        return
    assert pixels.shape[2] == 3
    assert pixels.size > 0


def test_shrinking_averages_fine_detail():
    stripes = np.zeros((128, 128, 3), np.uint8)
    stripes[:, ::8] = 240
    assert resize(stripes, 16, 16) == pytest.approx(30, abs=1)


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_a_sensor_of_fewer_bits_in_a_16_bit_file_is_as_bright_as_the_picture(bits):
    grey, file = np.tile(np.arange(256), (8, 1)), io.BytesIO()
    Image.fromarray((grey << (bits - 8)).astype(np.uint16)).save(file, "TIFF")
    assert np.abs(decode_image(file.getvalue())[..., 0] - grey).max() <= 1
