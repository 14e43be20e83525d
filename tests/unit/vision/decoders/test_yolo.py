"""The YOLOs' other tasks and export forms. Each holds the same two objects."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

from dualplane.inference.devices import Device
from dualplane.inference.model import Model
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.wire.results import MAX_OUTLINE_POINTS
from dualplane.vision.decoders.outlines import mask_outline, rotated_overlaps
from dualplane.vision.drawing import draw_preview
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Placement
from tests.support.samples.models import jpeg, write_constant

SHAPE, CELLS = ["batch", 3, 64, 128], 168
FRAME = jpeg((0, 0, 0), (256, 64))
"""In the input it is half as large, and starts 16 pixels down."""
NAMES = "{0: 'cat', 1: 'dog'}"
# Centre, size, score and class. The second is weak.
OBJECTS = [((40, 32, 48, 24), 0.9, 1), ((100, 32, 16, 16), 0.2, 0)]
BOX = (32, 8, 128, 56)


def table(family, own=(), idle=None):
    """`own` are the task's columns of both objects, and `idle` those of the other cells."""
    if family == "end2end":
        rows = np.zeros((300, 6 + len(own)))
        for at, ((x, y, w, h), score, index) in enumerate(OBJECTS):
            box = (x, y, w, h) if len(own) == 1 else (x - w / 2, y - h / 2, x + w / 2, y + h / 2)
            rows[at] = (*box, score, index, *own)
        return rows
    objectness = [1] * (family == "yolov5")
    cell = (64, 32, 10, 10, *(0 for _ in objectness), 0.001, 0.001, *(own if idle is None else idle))
    rows = np.tile(cell, (3 * CELLS if objectness else CELLS, 1))
    for at, (box, score, index) in enumerate([*OBJECTS, (OBJECTS[0][0], 0.8, 1)]):
        rows[at] = (*box, *objectness, *np.eye(2)[index] * score, *own)
    return rows if objectness else rows.T


def load(tmp_path, outputs, metadata=None, **options):
    path = write_constant(tmp_path / "m.onnx", {f"out{at}": each for at, each in enumerate(outputs)}, SHAPE, metadata)
    return Model(path, ModelOptions(**options), Device("cpu", 0, "test"))


def only(model):
    [found] = model.predict([FRAME]).items[0].detections
    assert (found.label, found.score) in (("dog", 0.9), ("1", 0.9))
    return found


def extent(outline):
    return (*np.min(outline, axis=0), *np.max(outline, axis=0))


def prototypes():
    """The second is positive from x = 24 on and above y = 40, so the box has to bound it on two sides."""
    maps = np.full((8, 16, 32), -1.0)
    maps[1, :10, 6:] = 1
    return maps


WEIGHTS = np.eye(8)[1]
HEADS = [np.ones((3, 64 // stride, 128 // stride, 7)) for stride in (8, 16, 32)]
FAMILIES = ["yolov8", "yolov5", "end2end"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("told", ["nothing", "metadata", "family"])
def test_a_mask_becomes_an_outline_in_the_frames_pixels(tmp_path, family, told):
    metadata = {"task": "segment", "names": NAMES} if told == "metadata" else None
    options = {"decoder": family} if told == "family" else {}
    found = only(load(tmp_path, [table(family, WEIGHTS), prototypes()], metadata, **options))
    assert found.box == BOX
    assert extent(found.outline) == (49, 9, 127, 47)
    assert found.keypoints == ()


def test_only_what_is_shown_gets_an_outline(tmp_path):
    model = load(tmp_path, [prototypes(), table("yolov8", WEIGHTS)])
    for least_shown, wanted in ((0.3, [True, False]), (0.2, [True, True])):
        found = model.infer(model.decode([FRAME]), 0.1, least_shown)[0].detections
        assert [bool(each.outline) for each in found] == wanted


def test_an_empty_mask_leaves_the_box(tmp_path):
    found = only(load(tmp_path, [table("yolov8", np.eye(8)[0]), prototypes()]))
    assert (found.box, found.outline) == (BOX, ())


def traced(mask):
    size = mask.shape[::-1]
    box = np.float32([0, 0, *size])
    return mask_outline(np.ones(1, "f"), np.float32(mask[None]) - 0.5, box, Placement(size, size, (1, 1)))


def test_an_object_that_a_post_divides_has_both_parts_in_its_outline():
    mask = np.zeros((60, 100))
    mask[10:51, 10:41] = mask[10:51, 60:81] = mask[55:58, 95:98] = 1
    assert (cv2.contourArea(traced(mask)), extent(traced(mask))) == (40 * 30 + 40 * 20, (10.5, 10.5, 80.5, 50.5))


def test_a_ragged_mask_keeps_to_the_limit():
    mask = np.ones((200, 400))
    mask[:3, ::4] = mask[-30:, ::10] = 0
    assert 4 <= len(traced(mask)) <= MAX_OUTLINE_POINTS


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("has_metadata", [True, False])
@pytest.mark.parametrize(
    ("points", "wanted"),
    [
        ([(20, 24, 0.75), (60, 60, 0.25)], ((40, 16, 0.75), (120, 64, 0.25))),
        ([(20, 24), (60, 40), (30, 30)], ((40, 16, 1), (120, 48, 1), (60, 28, 1))),
    ],
)
def test_key_points_come_with_or_without_scores(tmp_path, family, has_metadata, points, wanted):
    metadata = {"task": "pose", "names": NAMES, "kpt_shape": str(list(np.shape(points)))} if has_metadata else None
    model = load(tmp_path, [table(family, np.ravel(points))], metadata)
    assert (model.decoder_name, only(model).box, only(model).keypoints) == ("pose", BOX, wanted)


def test_key_points_on_a_0_1_scale_are_not_taken_for_classes(tmp_path):
    rows = table("yolov8", (0.25, 0.5, 0.75))
    rows[:4] /= [[128], [64], [128], [64]]
    with pytest.raises(ModelError, match=r"set the decoder to .*pose"):
        load(tmp_path, [rows])
    assert only(load(tmp_path, [rows], decoder="pose")).keypoints == ((64, 32, 0.75),)


@pytest.mark.parametrize(("columns", "decoder"), [(6, "end2end"), (7, "obb"), (57, "pose"), (30, "pose")])
def test_suppression_in_the_graph_is_known_by_its_shape_and_never_batched(tmp_path, caplog, columns, decoder):
    model = load(tmp_path, [np.zeros((300, columns))])
    assert (model.decoder_name, model.max_batch) == (decoder, 1)
    assert "suppresses overlaps itself" in caplog.text


def test_the_family_may_be_named_for_an_export_with_suppression(tmp_path):
    assert only(load(tmp_path, [table("end2end")], decoder="yolov8")).box == BOX


@pytest.mark.parametrize("family", ["yolov8", "end2end"])
def test_a_rotated_box_is_an_outline_that_the_frame_cuts_off(tmp_path, family):
    found = only(load(tmp_path, [table(family, [np.pi / 2])]))
    assert found.box == extent(found.outline) == (56, 0, 104, 64)


def test_an_angle_turns_clockwise_and_is_asked_about_if_it_could_be_a_score(tmp_path):
    rows = table("yolov8", [np.arctan2(3, 4)])
    rows[2:4] = [[20], [10]]
    with pytest.raises(ModelError, match="set the decoder to obb or yolov8"):
        load(tmp_path, [rows])
    for told in ({"decoder": "obb"}, {"labels": ("cat", "dog")}, {"metadata": {"task": "obb", "names": NAMES}}):
        found = only(load(tmp_path, [rows], **told))
        assert (found.outline, found.box) == (((70, 12), (102, 36), (90, 52), (58, 28)), (58, 12, 102, 52))


def test_slanted_neighbours_do_not_overlap_though_their_upright_boxes_do():
    boxes = np.float32([(50, 50, 80, 10, np.pi / 4), (58, 42, 80, 10, np.pi / 4), (52, 52, 80, 10, np.pi / 4)])
    same, neighbour, double = rotated_overlaps(boxes[0], boxes)
    assert same > 0.99 > double > 0.9 > 0.1 > neighbour


@pytest.mark.parametrize("decoder", [None, "yolov5"])
@pytest.mark.parametrize(
    "outputs",
    [
        [table("yolov5"), *HEADS],
        [*HEADS, np.ones((3, 1, 2, 7)), table("yolov5")],
        [HEADS[0].reshape(-1, 7), table("yolov5"), *(each.reshape(-1, 7) for each in HEADS[1:])],
        [table("yolov5"), *(np.ones((21, *each.shape[1:3])) for each in HEADS)],
        [table("yolov5", WEIGHTS), *(np.ones((*each.shape[:3], 15)) for each in HEADS), prototypes()],
    ],
    ids=["table first", "four heads first", "flat heads", "heads as maps", "with masks"],
)
def test_raw_heads_beside_the_table_are_passed_over(tmp_path, outputs, decoder):
    assert only(load(tmp_path, outputs, decoder=decoder, labels=("cat", "dog"))).box == BOX


@pytest.mark.parametrize(
    ("outputs", "metadata"),
    [
        ([table("yolov8", np.linspace(-2, 2, 32))], None),
        (HEADS, None),
        ([np.zeros((64, 128))], {"task": "semantic"}),
    ],
    ids=["masks without prototypes", "only raw heads", "a class for each pixel"],
)
def test_what_cannot_be_read_is_refused(tmp_path, outputs, metadata):
    with pytest.raises(ModelError, match="no decoder reads"):
        load(tmp_path, outputs, metadata)


def test_too_many_key_points_are_refused_at_load(tmp_path):
    with pytest.raises(ModelError, match="257 key points, and a detection holds 256"):
        load(tmp_path, [table("yolov8", [30] * 514)])


@pytest.mark.parametrize(
    ("outputs", "lit", "dark"),
    [
        ([table("yolov8", WEIGHTS), prototypes()], (49, 35), (80, 35)),
        ([table("yolov8", (30, 34, 0.9, 50, 34, 0.1))], (60, 36), (100, 36)),
    ],
)
def test_a_preview_shows_outlines_and_the_points_that_are_seen(tmp_path, outputs, lit, dark):
    picture = Image.open(io.BytesIO(draw_preview(FRAME, load(tmp_path, outputs).predict([FRAME]).items[0])))
    assert max(picture.getpixel(lit)) > 100 > max(picture.getpixel(dark))
