"""What reaches a model's input, and whether its batches are trusted."""

import io

import pytest
from onnx import TensorProto
from PIL import Image

from dualplane.inference.devices import Device
from dualplane.inference.model import Model
from dualplane.schemas.errors import InvalidInput
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.site.site_file import parse_site
from dualplane.vision.errors import ModelError
from tests.support.samples.models import jpeg, node, write_constant, write_graph

FLOAT, HALF, BYTE = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.UINT8
IMAGENET = [(1 - 0.485) / 0.229, (0.2 - 0.456) / 0.224, -0.406 / 0.225]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def load(path, **options):
    return Model(path, ModelOptions(**options), Device("cpu", 0, "test"))


def fed(path, shape, kind=FLOAT, metadata=None, **options):
    """The input that an orange frame becomes."""
    echo = node("Cast", ["images"], ["seen"], to=FLOAT)
    write_graph(path, [echo], shape, {"seen": shape}, metadata=metadata, kind=kind)
    file = io.BytesIO()
    Image.new("RGB", (50, 50), (255, 51, 0)).save(file, "PNG")
    return load(path, decoder="raw", **options).predict([file.getvalue()]).items[0].tensors["seen"]


@pytest.mark.parametrize("batch", ["n", 1, 4])
@pytest.mark.parametrize(("kind", "wanted"), [(FLOAT, [1, 0.2, 0]), (HALF, [1, 0.2, 0]), (BYTE, [255, 51, 0])])
def test_layout_and_type_come_from_the_graph(path, batch, kind, wanted):
    assert fed(path, [batch, 3, 16, 24], kind).values[:: 16 * 24] == pytest.approx(wanted, abs=1e-3)
    assert fed(path, [batch, 16, 24, 3], kind).values == pytest.approx(wanted * 16 * 24, abs=1e-3)


@pytest.mark.parametrize("shape", [["n", 1, 16, 24], ["n", 16, 24, 1]])
def test_one_channel_is_the_brightness(path, shape):
    assert set(fed(path, shape, BYTE, colour="bgr").values) == {round(0.299 * 255 + 0.587 * 51)}


@pytest.mark.parametrize(
    ("shape", "size", "wanted"),
    [
        (["n", 3, "h", "w"], "48x32", (3, 32, 48)),
        (["n", "c", "h", "w"], 32, (3, 32, 32)),
        (["n", "h", "w", 3], (48, 32), (32, 48, 3)),
        (["n", 32, 48, "c"], None, (32, 48, 3)),
        (["n", 3, 32, 48], "48x32", (3, 32, 48)),
    ],
)
def test_open_dimensions_are_filled_in(path, shape, size, wanted):
    assert fed(path, shape, size=size).shape == wanted


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"colour": "bgr", "scale": "0-255"}, [0, 51, 255]),
        ({"scale": "-1..1"}, [1, -0.6, -1]),
        ({"scale": "imagenet"}, IMAGENET),
        ({"scale": "imagenet", "colour": "bgr"}, IMAGENET[::-1]),
        ({"scale": "0-1", "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}, IMAGENET),
        ({"colour": "bgr", "mean": (104, 117, 123)}, [-104, -66, 132]),
        ({"mean": 127, "std": 128}, [1, -76 / 128, -127 / 128]),
    ],
)
def test_colour_and_scale_can_be_set(path, options, wanted):
    assert fed(path, [1, 16, 16, 3], **options).values[:3] == pytest.approx(wanted, abs=1e-4)


def test_a_default_mean_follows_its_channel(path):
    mean = node("ReduceMean", ["images", "sides"], ["out"], keepdims=0)
    write_graph(path, [mean], [1, 3, 16, 16], {"out": [1, 3]}, {"sides": [2, 3]})
    embedding = load(path, decoder="embedding", colour="bgr").predict([jpeg((255, 51, 0))]).items[0].embedding
    assert embedding == pytest.approx(IMAGENET[::-1], abs=0.03)


def test_an_ultralytics_classifier_is_fed_on_its_own_scale(path):
    mean = node("ReduceMean", ["images", "sides"], ["out"], keepdims=0)
    properties = {"task": "classify", "names": "{0: 'r', 1: 'g', 2: 'b'}"}
    write_graph(path, [mean], [1, 3, 16, 16], {"out": [1, 3]}, {"sides": [2, 3]}, properties)
    best = load(path).predict([jpeg((255, 255, 0))]).items[0].classes[0]
    assert best.score == pytest.approx(0.4223, abs=0.005)


@pytest.mark.parametrize(
    ("shape", "kind", "options", "message"),
    [
        ([1, 4, 16, 16], FLOAT, {}, r"takes images float32\[1,4,16,16\]; use an image model"),
        ([1, 3, 16, 16], TensorProto.INT64, {}, "takes images int64"),
        ([1, 3, 16, "w"], FLOAT, {}, "both sides fixed or both open"),
        ([1, 3, 16, 24], FLOAT, {"size": "16x24"}, "fixed at 24x16, not 16x24"),
        ([1, 3, 16, 16], BYTE, {"scale": "0-1"}, "takes uint8, so it scales the pixels itself"),
    ],
)
def test_what_cannot_be_fed_is_refused(path, shape, kind, options, message):
    with pytest.raises(ModelError, match=message):
        fed(path, shape, kind, **options)


def from_site(options):
    return parse_site(f"version: 1\nmodels:\n  m: {{source: m.onnx, {options}}}\n".encode(), "s").site.models["m"]


def test_a_site_file_sets_them_all():
    spec = from_site("size: 640x384, fit: Letterbox, colour: BGR, scale: 0-1, mean: [0.4, 0.5, 0.6], std: [0.25]")
    assert (spec.size, spec.fit, spec.colour, spec.scale) == ((640, 384), "letterbox", "bgr", "0-1")
    assert (spec.mean, spec.std) == ((0.4, 0.5, 0.6), (0.25, 0.25, 0.25))
    assert (from_site("size: [640, 384]").size, from_site("size: 640").size) == ((640, 384), 640)
    assert ModelOptions.model_validate_json(spec.model_dump_json()).size == (640, 384)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("fit: leterbox", "did you mean 'letterbox'"),
        ("size: 640x", "as in 640x384"),
        ("size: [3, 640, 640]", "as in 640x384"),
        ("size: 8", "too small"),
        ("mean: [1, 2]", "one number for each of the three channels"),
        ("std: [0]", "too small"),
        ("mean: [0.485, 0.456, 0.406]", "set scale to 0-1"),
        ("scale: 0-1, mean: [127]", "set scale to 0-255"),
        ("scale: imagenet, std: [2]", "has its own mean and std"),
    ],
)
def test_a_site_files_mistakes_are_named(options, message):
    with pytest.raises(InvalidInput, match=f"^s:3: .*{message}"):
        from_site(options)


SPOILERS = {
    "the same answer": [
        node("Slice", ["good", "zero", "one"], ["first"]),
        node("Shape", ["good"], ["shape"]),
        node("Expand", ["first", "shape"], ["out"]),
    ],
    "answers differently": [node("CumSum", ["good", "axis"], ["out"])],
    "a row for each image": [node("Reshape", ["good", "flat"], ["row"]), node("Identity", ["row"], ["out"])],
    "fails on a batch": [
        node("Reshape", ["good", "single"], ["row"]),
        node("Add", ["good", "row"], ["twice"]),
        node("Sub", ["twice", "good"], ["out"]),
    ],
}


def write_spoilt(path, spoiler, batch):
    mean = node("ReduceMean", ["images", "sides"], ["good"], keepdims=0)
    constants = {"sides": [2, 3], "zero": [0], "one": [1], "axis": 0, "flat": [-1], "single": [3]}
    return write_graph(path, [mean, *spoiler], [batch, 3, 16, 16], {"out": None}, constants)


@pytest.mark.parametrize(
    ("fault", "batch"), [*((fault, "n") for fault in SPOILERS), ("the same answer", 4), ("answers differently", 2)]
)
def test_a_model_that_spoils_batches_runs_singly(path, tmp_path, caplog, fault, batch):
    model = load(write_spoilt(path, SPOILERS[fault], batch), decoder="embedding")
    honest = load(write_spoilt(tmp_path / "b.onnx", [node("Identity", ["good"], ["out"])], batch), decoder="embedding")
    images = [jpeg((250, 0, 0)), jpeg((0, 250, 0)), jpeg((0, 0, 250))]
    assert (model.max_batch, honest.max_batch > 1) == (1, True)
    assert model.predict(images).items == honest.predict(images).items
    assert [fault in message for message in caplog.messages] == [True]


def test_a_faint_dependence_on_the_image_is_still_checked(path):
    faint = [*SPOILERS["the same answer"][:2], node("Expand", ["first", "shape"], ["same"])]
    faint += [node("Constant", [], ["tiny"], value_float=1e-5), node("Mul", ["same", "tiny"], ["out"])]
    assert load(write_spoilt(path, faint, "n"), decoder="embedding").max_batch == 1


def test_batches_that_cannot_be_checked_are_not_used(path, caplog):
    assert load(write_constant(path, {"p": [0.2, 0.8]})).max_batch == 1
    assert "its batches cannot be checked" in caplog.text
