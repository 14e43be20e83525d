import io

import pytest
from PIL import Image

from dualplane.media.cameras.sources.mjpeg import JpegSplitter
from dualplane.media.images.codec import encode_jpeg
from tests.support.fakes.cameras import scene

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
