"""Images that are expensive to decode: which are refused, which are slow, and the process that decodes those."""

import asyncio
import contextlib
import zlib

import numpy as np
import psutil
import pytest
from PIL import Image

from dualplane.inference.decoding_process import DecodeRequest, DecodingProcess
from dualplane.media.errors import BadFrame, SlowImage
from dualplane.media.images import codec
from dualplane.media.images.codec import PixelBudget, decode_image, decode_scaled
from dualplane.media.images.headers import is_slow
from dualplane.schemas.errors import Unavailable
from dualplane.vision.preprocessing import Preprocessing, Preprocessor
from tests.support.samples.worst_images import blank_png, jpeg_of_scans, png_chunk, run_length_bmp, saved

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))
JPEG = saved(NOISE, "JPEG")
PROFILE = png_chunk(b"iCCP", b"a\0\0" + zlib.compress(bytes(1000)))
LETTERBOX = Preprocessor(Preprocessing(fit="letterbox"), (32, 32))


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
    frame, (crop,) = preprocessor.fit(decode_image(image)), preprocessor.fit_crops(image, [(0, 0, *size)])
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


@contextlib.asynccontextmanager
async def started():
    process = DecodingProcess()
    try:
        await finish(process, JPEG)
        yield process, psutil.Process(process._child.pid)
    finally:
        process.close()
        await process._child.wait()


async def finish(process, image, **options):
    return await process.work(DecodeRequest(image, LETTERBOX, **options), 120)


async def test_a_process_gives_the_same_inputs_as_a_thread_within_its_limits():
    image, boxes = saved(NOISE, "TIFF"), ((3, 4, 30, 40), (100, 100, 120, 120))
    async with started() as (process, _):
        reply, wanted = await finish(process, image, preview_px=16), LETTERBOX.fit(np.asarray(NOISE))
        assert np.array_equal(reply.inputs[0].pixels, wanted.pixels)
        assert (reply.inputs[0].placement, decode_image(reply.preview).shape) == (wanted.placement, (12, 16, 3))
        crop, missed = (await finish(process, image, boxes=boxes)).inputs
        assert np.array_equal(crop.pixels, LETTERBOX.fit_crops(image, boxes)[0].pixels)
        assert missed is None

        largest = saved(Image.new("L", (10_000, 5_000)), "JPEG")
        assert isinstance((await finish(process, largest)).inputs, SlowImage)
        assert (await finish(process, largest, may_be_huge=True)).inputs[0].placement.frame == (10_000, 5_000)

        spent = (await finish(process, jpeg_of_scans((4000, 4000), 100), most_cpu_s=0.01)).inputs
        assert (type(spent), "may take 0.01 s at most" in str(spent), process.is_alive) == (BadFrame, True, False)


async def test_a_process_is_paused_between_turns_and_its_death_costs_one_frame():
    request = DecodeRequest(run_length_bmp(4000, 4000), LETTERBOX)
    async with started() as (process, child):
        assert await process.work(request, 0.001) is None
        async with asyncio.timeout(30):
            while child.status() != psutil.STATUS_STOPPED:  # noqa: ASYNC110 - Nothing tells of it.
                await asyncio.sleep(0.01)
        assert child.rlimit(psutil.RLIMIT_DATA)[0] == 512 * 2**20
        child.kill()
        assert isinstance((await process.work(request, 120)).inputs, Unavailable)
