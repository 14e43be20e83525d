"""Images that are expensive to decode: which are refused, and which are slow."""

import zlib

import numpy as np
import pytest
from PIL import Image

from dualplane.media.errors import BadFrame, SlowImage
from dualplane.media.images import codec
from dualplane.media.images.codec import DecodedImage, PixelBudget, decode_image, decode_scaled
from dualplane.media.images.headers import is_slow
from dualplane.vision.preprocessing import Preprocessing, Preprocessor
from tests.support.samples.worst_images import blank_png, jpeg_of_scans, png_chunk, run_length_bmp, saved

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))
JPEG = saved(NOISE, "JPEG")
PROFILE = png_chunk(b"iCCP", b"a\0\0" + zlib.compress(bytes(1000)))


def jpeg_claiming(width, height, jpeg=JPEG):
    return jpeg.replace(b"\x08\x00\x30\x00\x40", b"\x08" + height.to_bytes(2) + width.to_bytes(2), 1)


def with_segments(segments):
    return JPEG[:2] + segments + JPEG[2:]


def cases(**by_name):
    return [pytest.param(*case, id=name) for name, case in by_name.items()]


@pytest.mark.parametrize(
    ("image", "words"),
    cases(
        thin_png=(blank_png(1, 1).replace(b"IHDR\0\0\0\1\0\0\0\1", b"IHDR\0\0\0\1\2\xfa\xf0\x80"), "1x50000000, and a"),
        wide_jpeg=(jpeg_claiming(32_769, 8), "a side may have 32768 pixels at most; shrink it"),
        **{kind: (saved(Image.new("L", (1, 32_769)), kind), "a side may") for kind in ("BMP", "TIFF", "GIF", "PPM")},
        scans=(jpeg_of_scans((8, 8), 101), "100 scans at most; save it again"),
        segments=(with_segments(b"\xff\xe2\0\2" * 2000), "2000 segments"),
        chunks=(blank_png(8, 8, chunks=png_chunk(b"abCd", b"") * 65_536), "65536 chunks"),
        compressed_chunks=(blank_png(8, 8, chunks=PROFILE * 33), "32 chunks of compressed metadata"),
    ),
)
def test_an_image_past_a_limit_is_refused_with_the_cause_and_the_fix(image, words):
    with pytest.raises(BadFrame, match=words):
        decode_image(image)


@pytest.mark.parametrize("fit", ["stretch", "letterbox", "crop", "short_side"])
@pytest.mark.parametrize("size", [(1, 32_768), (32_768, 1)])
def test_the_most_extreme_shapes_give_inputs_and_crops_of_the_usual_size(fit, size):
    preprocessor, image = Preprocessor(Preprocessing(size=64, fit=fit), None), saved(Image.new("L", size), "PNG")
    whole = DecodedImage.of(decode_image(image))
    frame, crop = preprocessor.fit_image(whole), preprocessor.fit_image(whole.crop((0, 0, *size)))
    assert frame.placement.frame == size
    assert max(frame.pixels.shape + crop.pixels.shape) <= 128


@pytest.mark.parametrize(
    ("image", "slow"),
    cases(
        **{kind: (saved(NOISE, kind), False) for kind in ("JPEG", "PNG", "WEBP", "BMP")},
        **{kind: (saved(NOISE, kind), True) for kind in ("TIFF", "GIF", "PPM", "AVIF")},
        uhd=(jpeg_claiming(3840, 2160), False),
        twelve_megapixels=(jpeg_claiming(4000, 3000), False),
        progressive=(jpeg_of_scans((64, 48), 10), False),
        no_image=(b"hello", False),
        refused_at_once=(jpeg_claiming(60_000, 60_000), False),
        large_jpeg=(jpeg_claiming(8000, 6000), True),
        narrow_jpeg=(jpeg_claiming(30_000, 400), True),
        large_progressive=(jpeg_claiming(1920, 1080, jpeg_of_scans((64, 48), 10)), True),
        scans=(jpeg_of_scans((64, 48), 100), True),
        padding=(with_segments(b"\xff" * 1000), True),
        metadata=(with_segments(b"\xff\xe1\xff\xff" + bytes(65_533)), True),
        cut_header=(JPEG[:30], True),
        large_png=(blank_png(1280, 800), True),
        second_png_header=(blank_png(8, 8, chunks=blank_png(1280, 800)[8:33]), True),
        compressed_chunk=(blank_png(8, 8, chunks=PROFILE), True),
        lossless_webp=(saved(NOISE, "WEBP", lossless=True), True),
        run_lengths=(run_length_bmp(8, 8), True),
    ),
)
def test_an_image_is_slow_unless_its_header_proves_otherwise(image, slow):
    assert is_slow(image) == slow


def test_a_jpeg_with_quirks_has_the_budget_of_other_formats():
    budget, quirky = PixelBudget(other=100), JPEG[:-2] + bytes(40) + JPEG[-2:]
    assert decode_scaled(JPEG, min, budget).frame == decode_scaled(quirky, min).frame == (64, 48)
    with pytest.raises(SlowImage):
        decode_scaled(quirky, min, budget)


@pytest.mark.parametrize(
    "image",
    [
        saved(NOISE.convert("P"), "PNG", transparency=int(np.asarray(NOISE.convert("P"))[0, 0])),
        saved(Image.fromarray(np.arange(48 * 64, dtype=np.uint16).reshape(48, 64)), "PNG"),
    ],
    ids=["palette", "16 bits"],
)
def test_converting_in_strips_changes_no_pixel(image, monkeypatch):
    whole = decode_image(image)
    monkeypatch.setattr(codec, "_STRIP_PIXELS", 64 * 5)
    assert np.array_equal(decode_image(image), whole)
