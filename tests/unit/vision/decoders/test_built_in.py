"""Every layout holds the same scene, so every decoder must give the same boxes."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from dualplane.inference.devices import Device
from dualplane.inference.model import Model
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.errors import ModelError
from tests.support.samples.models import jpeg, node, write_constant, write_graph

WIDTH, HEIGHT, CELLS = 128, 64, 168
SHAPE = ["batch", 3, HEIGHT, WIDTH]
UNIT = np.array([WIDTH, HEIGHT] * 2)
LABELS = ("cat", "dog", "fox")
# Corners in the input's pixels, score and class. The last is weak.
SCENE = [((16, 20, 48, 40), 0.9, 2), ((64, 24, 120, 44), 0.6, 0), ((2, 18, 12, 30), 0.2, 1)]
DOUBLE = ((17, 20, 49, 40), 0.8, 2)
FRAME = jpeg(size=(256, 64))
STRETCHED = [("fox", 0.9, (32, 20, 96, 40)), ("cat", 0.6, (128, 24, 240, 44))]
CENTRED = [("fox", 0.9, (32, 8, 96, 48)), ("cat", 0.6, (128, 16, 240, 56))]
TOP_LEFT = [("fox", 0.9, (32, 40, 96, 64)), ("cat", 0.6, (128, 48, 240, 64))]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def load(path, **options):
    return Model(path, ModelOptions(**options), Device("cpu", 0, "test"))


def boxes(model, **options):
    return [(each.label, each.score, each.box) for each in model.predict([FRAME], **options).items[0].detections]


def table(rows, *, double=False, unit=1, as_corners=False, classes=3):
    """A box and then a score for each class."""
    values = np.full((rows, 4 + classes), 0.001)
    values[:, :4] = (60, 30, 70, 40) if as_corners else (64, 32, 10, 10)
    for row, ((x1, y1, x2, y2), score, index) in enumerate([*SCENE[::-1], *[DOUBLE] * double], start=5):
        values[row, :4] = (x1, y1, x2, y2) if as_corners else ((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1)
        values[row, 4 + index] = score
    values[:, :4] /= unit
    return values


def with_objectness(values):
    return np.column_stack([values[:, :4], np.full(len(values), 0.95), values[:, 4:] / 0.95])


def ranked(values):
    return np.column_stack([values[:, :4], values[:, 4:].max(axis=1), values[:, 4:].argmax(axis=1)])


def logits_and_boxes(values):
    return {"logits": np.log(values[:, 4:] / (1 - values[:, 4:])), "pred_boxes": values[:, :4]}


def with_background(values):
    return {"scores": np.column_stack([1 - values[:, 4:].sum(axis=1), values[:, 4:]]), "boxes": values[:, :4]}


def reverse(outputs):
    return dict(reversed(outputs.items()))


CORNERS = table(200, double=True, as_corners=True)
UNIT_CORNERS = table(200, double=True, as_corners=True, unit=UNIT)
CERTAIN = {
    "v5": ("yolov5", {"out": with_objectness(table(3 * CELLS, double=True))}, CENTRED),
    "v5 normalised": ("yolov5", {"out": with_objectness(table(3 * CELLS, double=True, unit=UNIT))}, CENTRED),
    "v8": ("yolov8", {"out": table(CELLS, double=True).T}, CENTRED),
    "v8 normalised": ("yolov8", {"out": table(CELLS, double=True, unit=UNIT).T}, CENTRED),
    "end to end": ("end2end", {"out": ranked(table(300, as_corners=True))}, CENTRED),
    "rtdetr table": ("rtdetr", {"out": table(300, unit=UNIT)}, STRETCHED),
    "rtdetr logits": ("rtdetr", logits_and_boxes(table(300, unit=UNIT)), STRETCHED),
    "rtdetr boxes first": ("rtdetr", reverse(logits_and_boxes(table(300, unit=UNIT))), STRETCHED),
    "ultraface": ("scores_boxes", with_background(UNIT_CORNERS), STRETCHED),
    "ssd boxes first": ("scores_boxes", reverse(with_background(CORNERS)), STRETCHED),
}
UNCERTAIN = {
    "v8 by rows": ("yolov8", {"out": table(CELLS, double=True)}, CENTRED),
    "v8 by rows normalised": ("yolov8", {"out": table(CELLS, double=True, unit=UNIT)}, CENTRED),
    "v6": ("yolov5", {"out": with_objectness(table(CELLS, double=True))}, CENTRED),
    "decoded yolox": ("yolox", {"out": with_objectness(table(CELLS, double=True))}, TOP_LEFT),
    "end to end normalised": ("end2end", {"out": ranked(table(300, as_corners=True, unit=UNIT))}, CENTRED),
    "rtdetr ranked": ("rtdetr", {"out": ranked(table(300, unit=UNIT))}, STRETCHED),
    "no background": ("scores_boxes", {"boxes": CORNERS[:, :4], "scores": CORNERS[:, 4:]}, STRETCHED),
}


@pytest.mark.parametrize("case", CERTAIN | UNCERTAIN)
def test_each_layout_gives_the_scene_and_keeps_the_promise_of_min_score(path, case):
    decoder, outputs, wanted = (CERTAIN | UNCERTAIN)[case]
    model = load(write_constant(path, outputs, SHAPE), decoder=decoder, labels=LABELS)
    assert boxes(model) == boxes(model, min_score=0.7) == wanted
    *usual, weak = boxes(model, min_score=0.1)
    assert (usual, weak[:2]) == (wanted, ("dog", 0.2))


@pytest.mark.parametrize("case", CERTAIN)
def test_a_certain_layout_is_detected(path, case):
    decoder, outputs, _ = CERTAIN[case]
    model = load(write_constant(path, outputs, SHAPE))
    assert (model.decoder_name, [label for label, _, _ in boxes(model)]) == (decoder, ["2", "0"])


@pytest.mark.parametrize("case", UNCERTAIN)
def test_an_uncertain_layout_is_asked_about(path, case):
    decoder, outputs, _ = UNCERTAIN[case]
    with pytest.raises(ModelError, match=f"cannot tell .*; set the decoder to .*{decoder}"):
        load(write_constant(path, outputs, SHAPE))


def test_the_question_names_only_what_could_read_it(path):
    with pytest.raises(ModelError, match=r"\[N,512\]; set the decoder to classify or embedding$"):
        load(write_constant(path, {"out": np.linspace(-1, 1, 512)}))
    with pytest.raises(ModelError, match=r"no decoder reads .*\[N,2,3,4\]; install a plug-in, or set .* raw$"):
        load(write_constant(path, {"out": np.ones((2, 3, 4))}))


def test_other_detrs_with_a_sigmoid_are_read_like_rtdetr(path):
    model = load(write_constant(path, logits_and_boxes(table(300, unit=UNIT, classes=91)), SHAPE), labels="coco")
    assert model.decoder_name == "rtdetr"


def test_rf_detr_may_have_four_classes_and_boxes_that_overhang(path):
    outputs = {"dets": [[0.5, 0.5, 1.2, 0.5]], "labels": [[0.1, 0.2, 0.9, 0.3]]}
    model = load(write_constant(path, outputs, SHAPE))
    [found] = model.predict([jpeg()]).items[0].detections
    assert (model.decoder_name, found.label) == ("rtdetr", "2")


def test_the_number_of_labels_settles_some_doubts(path):
    assert boxes(load(write_constant(path, {"out": table(CELLS)}, SHAPE), labels=LABELS)) == CENTRED
    assert load(write_constant(path, {"out": np.arange(80)}), labels="coco").decoder_name == "classify"
    with pytest.raises(ModelError, match=r"set the decoder to yolov5 or yolox$"):
        load(write_constant(path, {"out": np.tile([64, 32, 10, 10, 0, 0, 0, 0], (CELLS, 1))}, SHAPE), labels=LABELS)


def test_yolox_is_not_read_as_yolov5(path):
    write_constant(path, {"out": np.tile([0.4, -0.2, 1.5, 0.3, 0.1, 0.1], (CELLS, 1))}, SHAPE)
    with pytest.raises(ModelError, match=r"try the decoder yolox$"):
        load(path, decoder="yolov5")


def test_rtdetr_is_told_the_size_for_its_boxes(path):
    rows = ranked(table(300, as_corners=True, unit=UNIT))
    nodes = [
        node("Cast", ["orig_target_sizes"], ["size"], to=TensorProto.FLOAT),
        node("Concat", ["size", "size"], ["twice"], axis=1),
        node("Mul", ["unit_boxes", "twice"], ["boxes"]),
        node("Identity", ["classes"], ["labels"]),
        node("Identity", ["best"], ["scores"]),
    ]
    constants = {"unit_boxes": rows[None, :, :4], "best": rows[None, :, 4], "classes": rows[None, :, 5]}
    sizes = helper.make_tensor_value_info("orig_target_sizes", TensorProto.INT64, ["batch", 2])
    outputs = {"labels": [1, 300], "boxes": [1, 300, 4], "scores": [1, 300]}
    model = load(write_graph(path, nodes, SHAPE, outputs, constants, also=[sizes]), labels=LABELS)
    assert (model.decoder_name, boxes(model), len(boxes(model, min_score=0.1))) == ("rtdetr", STRETCHED, 3)


@pytest.mark.parametrize("rows", [0, 300])
def test_an_end_to_end_model_may_find_nothing(path, rows):
    model = load(write_constant(path, {"out": np.zeros((rows, 6))}, SHAPE), threshold=0)
    assert (model.decoder_name, boxes(model)) == ("end2end", [])


def test_a_class_beyond_the_labels_is_an_error(path):
    with pytest.raises(ModelError, match="found class 2, but has 2 labels"):
        load(write_constant(path, CERTAIN["end to end"][1], SHAPE), labels=("cat", "dog"))


def test_labels_may_name_the_background(path):
    assert boxes(load(write_constant(path, CERTAIN["ultraface"][1], SHAPE), labels=("none", *LABELS))) == STRETCHED


@pytest.mark.parametrize("names", ["{0: 'cat', 2: 'fox', 1: 'dog'}", "['cat', 'dog', 'fox']"])
def test_ultralytics_metadata_gives_labels_and_size(path, names):
    write_constant(path, CERTAIN["v8"][1], metadata={"names": names, "imgsz": "[64, 128]", "task": "detect"})
    assert boxes(load(path)) == CENTRED
    assert boxes(load(path, labels=("a", "b", "c")))[0][0] == "c"


@pytest.mark.parametrize("names", ["cat, dog", "{1: 'cat'}", "[" * 5000, "{[]: 1}"], ids=range(4))
def test_names_of_another_form_are_passed_over(path, names):
    assert boxes(load(write_constant(path, CERTAIN["v8"][1], SHAPE, {"names": names})))[0][0] == "2"


@pytest.mark.parametrize(("written", "case"), [("YOLO11", "v8"), ("RT-DETR", "rtdetr table"), ("ultraface",) * 2])
def test_a_decoder_goes_by_its_models_names_too(path, written, case):
    assert load(write_constant(path, CERTAIN[case][1], SHAPE), decoder=written).decoder_name == CERTAIN[case][0]


def test_an_embedding_is_passed_on_as_it_is(path):
    write_constant(path, {"hidden": np.ones((5, 3)), "pooled": [0.5, -2, 8]})
    prediction = load(path, decoder="embedding").predict([FRAME]).items[0]
    assert (prediction.embedding, prediction.classes, prediction.tensors) == ([0.5, -2, 8], [], {})


def test_raw_gives_every_output_by_name(path):
    write_constant(path, {"grid": [[1, 2, 3], [4, 5, 6]], "count": 7})
    tensors = load(path, decoder="raw").predict([FRAME]).items[0].tensors
    assert {name: (each.shape, each.values) for name, each in tensors.items()} == {
        "grid": ((2, 3), [1, 2, 3, 4, 5, 6]),
        "count": ((), [7]),
    }


def test_too_many_raw_values_are_refused_at_load(path):
    load(write_constant(path, {"a": np.zeros(50_000)}), decoder="raw")
    with pytest.raises(ModelError, match=r"50,001 values a frame, and a result holds 50,000 at most; use a decoder"):
        load(write_constant(path, {"a": np.zeros(50_000), "b": [0]}), decoder="raw")
