"""However a picture was saved, a detector finds the same box in it."""

import pytest

from dualplane.inference.devices import Device
from dualplane.inference.model import Model
from dualplane.media.errors import BadFrame
from dualplane.media.images.codec import decode_image
from dualplane.schemas.site.models import ModelOptions
from tests.support.samples.models import write_yolox
from tests.support.samples.stills import BOX, JPEG, JPEGS, STILLS, with_thumbnail


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return Model(write_yolox(tmp_path_factory.mktemp("stills") / "m.onnx"), ModelOptions(), Device("cpu", 0, "test"))


@pytest.mark.parametrize("name", STILLS)
def test_the_box_is_that_of_the_clean_picture(detector, name):
    [found] = detector.predict([STILLS[name]]).items
    assert (found.width, found.height, [each.box for each in found.detections]) == (128, 96, [BOX])


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9", bytes(5000)], ids=["bare", "end marker", "padding"])
@pytest.mark.parametrize("name", JPEGS)
def test_a_cut_off_jpeg_is_bad(name, ending):
    for lost in (60, 300):
        with pytest.raises(BadFrame, match="cut off"):
            decode_image(JPEGS[name][:-lost] + ending)


def test_a_jpeg_that_ends_with_its_thumbnail_is_bad():
    jpeg = with_thumbnail(JPEG)
    with pytest.raises(BadFrame, match="cut off"):
        decode_image(jpeg[: jpeg.index(b"\xff\xd9") + 2])


def test_heic_is_named():
    with pytest.raises(BadFrame, match="is HEIC, which cannot be read; convert it"):
        decode_image(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
