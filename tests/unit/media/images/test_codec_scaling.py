"""A large JPEG is decoded at a half, a quarter or an eighth, and nothing but the time shows it."""

from typing import get_args

import numpy as np
import pytest
from PIL import Image

from dualplane.inference.devices import Device
from dualplane.inference.model import Model
from dualplane.media.errors import BadFrame
from dualplane.media.images.codec import decode_scaled
from dualplane.schemas.site.models import Fit, ModelOptions
from dualplane.vision.preprocessing import Preprocessing, Preprocessor
from tests.support.samples.models import jpeg, node, write_classifier, write_graph, write_yolox
from tests.support.samples.stills import AS_RECORDED, JPEGS
from tests.support.samples.worst_images import saved

CPU = Device("cpu", 0, "test")


def recorded(pixels, orientation):
    image, exif = Image.fromarray(pixels), Image.Exif()
    exif[0x0112] = orientation
    turned = image.transpose(AS_RECORDED[orientation]) if orientation > 1 else image
    return saved(turned, "JPEG", exif=exif, quality=95)


@pytest.mark.parametrize(
    ("fit", "frame", "reduction"),
    [
        ("stretch", (127, 900), 1),
        ("stretch", (128, 900), 2),
        ("stretch", (900, 511), 4),
        ("stretch", (2000, 1100), 8),
        ("letterbox", (512, 200), 8),
        ("letterbox", (200, 500), 4),
        ("short_side", (400, 256), 4),
        ("crop", (900, 512), 4),
        ("crop", (900, 500), 2),
    ],
)
def test_the_picture_is_the_smallest_that_covers_the_input(fit, frame, reduction):
    preprocessor = Preprocessor(Preprocessing(fit=fit, size=64, crop_share=0.5), None)
    picture = decode_scaled(jpeg(size=frame), preprocessor.max_shrink)
    assert (picture.frame, picture.reduction) == (frame, reduction)
    assert picture.pixels.shape[1::-1] == tuple(-(-side // reduction) for side in frame)


@pytest.mark.parametrize("fit", get_args(Fit))
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_patch_keeps_its_place_in_a_turned_frame_of_odd_size(fit, orientation):
    pixels = np.zeros((409, 601, 3), np.uint8)
    pixels[90:250, 200:380] = 255
    preprocessor = Preprocessor(Preprocessing(fit=fit, size=(48, 40)), None)
    picture = decode_scaled(recorded(pixels, orientation), preprocessor.max_shrink)
    resized = np.empty((*preprocessor.input_size(picture.frame)[::-1], 3), np.uint8)
    placement = preprocessor.fit_into(picture, resized)
    assert (picture.reduction, placement.frame) == (8, (601, 409))
    y, x = np.mgrid[: resized.shape[0], : resized.shape[1]] + 0.5
    places = np.dstack([x, y]) * placement.scale + placement.offset
    is_near = (np.abs(places - (290, 170)) < (130, 120)).all(axis=2)
    centre = np.average(places[is_near], axis=0, weights=resized[is_near][:, 0])
    assert centre == pytest.approx((290, 170), abs=1.5)


@pytest.mark.parametrize("size", [(301, 259), (771, 517), (1027, 1283)])
def test_a_detector_finds_the_same_box_in_a_jpeg_as_in_a_png(tmp_path, size):
    pixels = np.zeros((*size[::-1], 3), np.uint8)
    pixels[100:250, 60:260] = 255
    model = Model(write_yolox(tmp_path / "m.onnx"), ModelOptions(), CPU)
    for found in model.predict([recorded(pixels, 7), saved(Image.fromarray(pixels), "PNG")]).items:
        assert (found.width, found.height) == size
        assert [each.box for each in found.detections] == [pytest.approx((60, 100, 260, 250), abs=max(size) / 128)]


@pytest.mark.parametrize("reduction", [2, 4, 8])
@pytest.mark.parametrize("name", JPEGS)
def test_every_kind_of_jpeg_is_still_read_whole_or_refused(name, reduction):
    picture = decode_scaled(JPEGS[name], lambda frame: reduction)
    assert picture.frame == (128, 96)
    assert picture.part((80, 24, 104, 40))[0].min() > 200
    for ending in (b"", b"\xff\xd9", bytes(5000)):
        with pytest.raises(BadFrame, match="cut off"):
            decode_scaled(JPEGS[name][:-60] + ending, lambda frame: reduction)


def classify_crops(model, image, boxes):
    whole = model.decode([image], keep={0}).kept[0]
    return [each.classes for each in model.predict_decoded([whole.crop(box) for box in boxes])]


def test_large_crops_are_cut_from_the_right_place(tmp_path):
    pixels = np.zeros((301, 901, 3), np.uint8)
    for channel in range(3):
        pixels[:, 300 * channel : 300 * channel + 300, channel] = 255
    model = Model(write_classifier(tmp_path / "m.onnx"), ModelOptions(), CPU)
    found = classify_crops(model, recorded(pixels, 6), [(610, 0, 990, 400), (0, 0, 290, 290), (310, 9, 590, 299)])
    assert [classes[0].label for classes in found] == ["blue", "red", "green"]
    assert [classes[0].score for classes in found] == pytest.approx([0.9647] * 3, abs=0.005)


def test_a_small_crop_keeps_its_detail_beside_a_large_one(tmp_path):
    nodes = [node("ReduceMax", ["images", "sides"], ["logits"], keepdims=0)]
    path = write_graph(tmp_path / "m.onnx", nodes, ["n", 3, 32, 32], {"logits": ["n", 3]}, {"sides": [2, 3]})
    model = Model(path, ModelOptions(decoder="classify"), CPU)
    pixels = np.zeros((512, 512, 3), np.uint8)
    pixels[:, ::2, 1] = 255
    image, small, large = saved(Image.fromarray(pixels), "JPEG", subsampling=0), (8, 8, 40, 40), (0, 0, 512, 512)
    sharp, blurred = classify_crops(model, image, [small, large])
    assert sharp == classify_crops(model, image, [small])[0]
    assert sharp[0].score > 0.95 > blurred[0].score
