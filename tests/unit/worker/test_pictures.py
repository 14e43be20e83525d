"""What an image becomes as an event's picture."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from dualplane.inference.decoding_process import DecodingProcess
from dualplane.media.errors import BadFrame
from dualplane.media.frames.pictures import RgbPicture
from dualplane.media.frames.sizing import FrameSizing
from dualplane.media.images.codec import encode_jpeg
from dualplane.media.images.headers import is_plain_jpeg
from dualplane.worker.pictures import MOST_BYTES, MOST_SIDE_PX, JpegMaker
from dualplane.worker.scheduling import decoding_pool
from dualplane.worker.scheduling.decoding_pool import DecodingPool
from dualplane.worker.streams.pictures import WaitingPicture
from tests.support.waiting import eventually


def white_corner(width, height):
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[: height // 2, : width // 2] = 255
    return pixels


def saved(pixels, kind="JPEG", **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def turned(pixels):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "secret"})
    return saved(np.rot90(pixels).copy(), exif=exif)


@pytest.fixture
async def make(monkeypatch):
    pool, processes = DecodingPool(1), []
    monkeypatch.setattr(decoding_pool, "DecodingProcess", lambda: processes.append(DecodingProcess()) or processes[-1])
    maker = JpegMaker(pool)
    yield lambda image, has_run=True: maker.make("t", WaitingPicture("0" * 32, image, has_run))
    for process in processes:
        process.close()
    await eventually(lambda: not any(each.is_alive for each in processes))


async def test_what_ingest_sends_passes_as_it_is(make):
    image = RgbPicture(white_corner(1920, 1080)).jpeg_for(FrameSizing(side_px=640))
    assert await make(image) is image
    assert await make(image, has_run=False) is image


SMALL = white_corner(64, 32)


@pytest.mark.parametrize(
    ("image", "size"),
    [
        (encode_jpeg(white_corner(2560, 1280)), (1280, 640)),
        (saved(SMALL, "PNG"), (64, 32)),
        (saved(white_corner(2560, 1280), "PNG"), (1280, 640)),
        (turned(SMALL), (64, 32)),
        (saved(SMALL, comment="secret"), (64, 32)),
        (saved(SMALL, progressive=True), (64, 32)),
        (encode_jpeg(SMALL) + b"secret\xff\xd9", (64, 32)),
    ],
    ids=["large", "png", "slow", "turned", "comment", "progressive", "trailer"],
)
async def test_any_other_image_becomes_a_small_upright_jpeg_without_metadata(make, image, size):
    picture = await make(image)
    assert is_plain_jpeg(picture, MOST_SIDE_PX)
    assert b"secret" not in picture
    shown = Image.open(io.BytesIO(picture)).convert("L")
    assert shown.size == size
    assert [shown.getpixel((x, y)) > 128 for y in (2, size[1] - 2) for x in (2, size[0] - 2)] == [True, *[False] * 3]


async def test_noise_is_shrunk_until_it_fits(make):
    noise = encode_jpeg(np.random.default_rng(0).integers(0, 256, (1280, 1280, 3), np.uint8))
    assert len(await make(noise)) <= MOST_BYTES < len(noise)


@pytest.mark.parametrize("has_run", [True, False])
async def test_an_image_that_is_cut_off_is_refused(make, has_run):
    with pytest.raises(BadFrame):
        await make(encode_jpeg(white_corner(640, 480))[:-900], has_run)
