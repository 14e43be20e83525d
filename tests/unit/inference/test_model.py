import io
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from dualplane.inference.devices import Device
from dualplane.inference.files.description import Metadata
from dualplane.inference.model import Model
from dualplane.media.errors import BadFrame, DecodingDeferred
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.errors import ModelError
from tests.support.samples.models import (
    jpeg,
    node,
    square_jpeg,
    write_classifier,
    write_constant,
    write_graph,
    write_yolox,
)

CPU = Device("cpu", 0, "test")
COLOURS = [jpeg((250, 10 * n, 255 - 20 * n), (40 + n, 30)) for n in range(7)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def load(path, **options):
    return Model(path, ModelOptions(**options), CPU)


def scores(model, image):
    return {each.label: each.score for each in model.predict([image]).items[0].classes}


def boxes(model, image):
    return [(each.label, each.score, each.box) for each in model.predict([image]).items[0].detections]


def detr_outputs():
    logits = np.zeros((20, 92))
    logits[:, 91] = 12
    logits[3, 2], logits[7, 13] = 12, 20
    centred = np.full((20, 4), 0.5)
    centred[3], centred[7] = (0.25, 0.5, 0.1, 0.2), (0.9, 0.1, 0.4, 0.4)
    return {"logits": logits, "pred_boxes": centred}


def test_classifier_reports_the_softmax_best_first(path):
    model = load(write_classifier(path))
    prediction = model.predict([jpeg((0, 0, 255), (50, 20))]).items[0]
    assert (prediction.width, prediction.height, prediction.detections) == (50, 20, [])
    assert prediction.classes[0].label == "blue"
    assert [each.score for each in prediction.classes] == pytest.approx([0.9647, 0.0177, 0.0177], abs=1e-3)


def test_probabilities_are_not_softened_again(path):
    model = load(write_constant(path, {"p": [0.1, 0.7, 0.2]}), top_k=2)
    assert scores(model, jpeg()) == {"1": 0.7, "2": 0.2}


def test_options_override_the_files_labels(path):
    assert list(scores(load(write_classifier(path), labels=("r", "g", "b"), top_k=1), jpeg())) == ["r"]


def test_added_work_changes_no_score(path, tmp_path):
    busy = load(write_classifier(tmp_path / "busy.onnx", work=2))
    assert busy.predict(COLOURS).items == load(write_classifier(path)).predict(COLOURS).items


def test_yolox_box_follows_the_square_through_the_letterbox(path):
    model = load(write_yolox(path))
    assert boxes(model, square_jpeg(10, 20)) == [("person", 0.9, (10, 20, 42, 52))]
    assert boxes(model, square_jpeg(200, 40, 64, (512, 128))) == [("person", 0.9, (200, 40, 264, 104))]
    assert boxes(model, square_jpeg(20, 180, 64, (100, 256))) == [("person", 0.9, (20, 180, 84, 244))]
    assert boxes(model, jpeg((0, 0, 0))) == []
    assert boxes(load(path, threshold=0.95), square_jpeg(10, 20)) == []


@pytest.mark.parametrize("order", [1, -1])
def test_detr_boxes_are_scaled_clipped_and_named_by_category_id(path, order):
    model = load(write_constant(path, dict(list(detr_outputs().items())[::order])), labels="coco")
    assert model.decoder_name == "detr"
    assert boxes(model, jpeg(size=(200, 100))) == [
        ("stop sign", 0.9997, (140, 0, 200, 30)),
        ("bicycle", 0.4999, (40, 40, 60, 60)),
    ]


def test_a_broken_image_fails_alone(path):
    model = load(write_classifier(path))
    items = model.predict([b"", COLOURS[0], COLOURS[1][:-30], COLOURS[6]]).items
    assert [isinstance(item, BadFrame) for item in items] == [True, False, True, False]
    assert items[1::2] == model.predict([COLOURS[0], COLOURS[6]]).items
    assert model.predict([]).items == []


@pytest.mark.parametrize(("batch", "max_batch"), [("batch", 32), (1, 1), (4, 4)])
def test_any_number_of_images_fits_any_batch_dimension(path, batch, max_batch):
    model = load(write_classifier(path, batch=batch))
    alone = [model.predict([image]).items[0] for image in COLOURS]
    assert model.max_batch == max_batch
    assert model.predict(COLOURS * 5).items == alone * 5
    assert len({prediction.classes[0].score for prediction in alone}) == len(COLOURS)


def test_frames_of_other_shapes_do_not_affect_a_result(path):
    recipe = Metadata(preprocessing={"fit": "short_side", "size": 32})
    mean = node("ReduceMean", ["images", "sides"], ["logits"], keepdims=0)
    model = load(write_graph(path, [mean], ["n", 3, "h", "w"], {"logits": ["n", 3]}, {"sides": [2, 3]}, recipe))
    images = [jpeg((200, 90, 20), size) for size in [(64, 32), (32, 64), (40, 40), (64, 32), (900, 1)]]
    assert model.predict(images).items == [model.predict([image]).items[0] for image in images]


def test_threads_share_one_model(path):
    model = load(write_yolox(path))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: boxes(model, square_jpeg(x, 8))[0][2], range(64)))
    assert found == [(x, 8, x + 32, 40) for x in range(64)]


def test_warm_up_measures_a_frame(path):
    assert load(write_classifier(path)).warm_up() > 0


def test_decoder_is_detected_without_metadata(path):
    assert load(write_classifier(path, described=False)).decoder_name == "classify"
    assert boxes(load(write_yolox(path, described=False)), square_jpeg(0, 0)) == [("0", 0.9, (0, 0, 32, 32))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decoder": "yolo"}, "did you mean 'yolox'"),
        ({"decoder": "detr"}, r"gives \[N,3\]; try the decoder classify"),
        ({"decoder": "yolox"}, r"gives \[N,3\]; try the decoder classify"),
        ({"labels": ("a", "b")}, "3 classes, but 2 labels"),
        ({"labels": "coco"}, "3 classes, but coco has 80 or 91"),
        ({"labels": "names.txt"}, "not built in"),
        ({"size": 64}, "fixed at 32x32"),
    ],
)
def test_options_that_do_not_fit_are_refused(path, options, message):
    with pytest.raises(ModelError, match=message):
        load(write_classifier(path), **options)


@pytest.mark.parametrize("spoil", [lambda data: data[:200], lambda data: b"", lambda data: b"<html>"])
def test_a_file_that_is_not_a_model_is_refused_quietly(path, spoil, capfd):
    path.write_bytes(spoil(write_classifier(path).read_bytes()))
    with pytest.raises(ModelError, match="not an ONNX model, or is cut off"):
        load(path)
    assert capfd.readouterr() == ("", "")


def test_crops_are_classified_in_pixels_of_the_upright_frame(path):
    pixels = np.zeros((40, 90, 3), np.uint8)
    for channel in range(3):
        pixels[:, 30 * channel : 30 * channel + 30, channel] = 255
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(file, "PNG", exif=exif)
    wanted = {
        (60, 0, 90, 40): "blue",
        (-50, -50, 20.5, 900): "red",
        (40.2, 3.2, 40.3, 3.3): "green",
        (5, 5, 5, 20): None,
        (20, 20, 10, 10): None,
        (90, 0, 120, 40): None,
        (-30, 0, -5, 40): None,
        (float("nan"), 0, 10, 10): None,
    }
    model = load(write_classifier(path, batch=2))
    crops = list(map(model.decode([file.getvalue()], keep={0}).kept[0].crop, wanted))
    found = list(model.predict_decoded([crop for crop in crops if crop]))
    assert [crop is not None for crop in crops] == [label is not None for label in wanted.values()]
    assert [each.classes[0].label for each in found] == ["blue", "red", "green"]
    assert found[0].classes[0].score == pytest.approx(0.9647, abs=1e-3)
    assert list(model.predict_decoded([])) == []


def test_wrong_metadata_is_named(path):
    with pytest.raises(ModelError, match=r"metadata is wrong \(fit"):
        load(write_constant(path, {"p": [0.5, 0.5]}, metadata=Metadata(preprocessing={"fit": "squash"})))


def test_nan_output_is_an_error_not_a_result(path):
    nodes = [node("ReduceMean", ["images", "sides"], ["mean"], keepdims=0), node("Log", ["mean"], ["logits"])]
    model = load(write_graph(path, nodes, [1, 3, 8, 8], {"logits": [1, 3]}, {"sides": [2, 3]}))
    assert len(scores(model, jpeg((255, 255, 255)))) == 3
    with pytest.raises(ModelError, match="NaN"):
        model.predict([jpeg((0, 0, 0))])


def test_a_runtime_failure_is_one_line(path, capfd):
    flatten = node("Reshape", ["images", "shape"], ["logits"])
    write_graph(path, [flatten], ["n", 3, 4, 4], {"logits": ["n", 48]}, {"shape": [0, 47]})
    with pytest.raises(ModelError, match=r"^[^\n]+$"):
        load(path)
    assert capfd.readouterr() == ("", "")


def write_scored_yolox(path, cell_scores):
    """Boxes 32 pixels wide and 8 apart, row by row, so that suppression has work to do."""
    output = np.zeros((336, 7))
    output[:, 2:4], output[:, 5] = np.log(4), 1
    output[: len(cell_scores), 4] = cell_scores
    return write_constant(path, {"output": output}, shape=("batch", 3, 128, 128))


@pytest.mark.parametrize("threshold", [0.3, 0.33333])
@pytest.mark.parametrize("nudge", [-7e-5, -4e-5, 0, 1e-5])
def test_min_score_adds_weak_detections_and_changes_no_other(path, threshold, nudge):
    cell_scores = np.random.default_rng(0).uniform(0, 0.29, 256)
    cell_scores[[20, 21, 90, 200]] = 0.9, 0.8, 0.5, threshold + nudge
    model, image = load(write_scored_yolox(path, cell_scores), threshold=threshold), jpeg(size=(128, 128))
    usual = model.predict([image]).items[0].detections
    more = model.predict([image], min_score=0.1).items[0].detections
    assert [each for each in more if each.score >= threshold] == usual
    assert len(more) > len(usual) >= 2
    assert min(each.score for each in more) >= 0.1
    assert model.predict([image], min_score=0.7).items[0].detections == usual


def test_min_score_reaches_detr_and_leaves_classifiers_alone(path, tmp_path):
    detr = load(write_constant(path, detr_outputs()), threshold=0.9)
    assert [each.score for each in detr.predict([jpeg()], min_score=0.1).items[0].detections] == [0.9997, 0.4999]
    assert len(boxes(detr, jpeg())) == 1
    classifier = load(write_classifier(tmp_path / "classifier.onnx"))
    assert classifier.predict(COLOURS, min_score=0.1).items == classifier.predict(COLOURS).items


def test_equal_scores_keep_the_order_of_their_classes(path):
    model = load(write_constant(path, {"p": [0, 0.25, 0, 0.5, 0.25]}), top_k=9)
    assert list(scores(model, jpeg()).items()) == [("3", 0.5), ("1", 0.25), ("4", 0.25), ("0", 0), ("2", 0)]


def test_a_batch_stops_decoding_when_its_time_is_up(path, monkeypatch):
    model, ticks = load(write_classifier(path)), itertools.count()
    with monkeypatch.context() as patched:
        patched.setattr(time, "perf_counter", lambda: 0.02 * next(ticks))
        batch = model.decode([COLOURS[0], b"broken", *COLOURS[:3]], extra_s=0.05)
    assert {n: type(each) for n, each in batch.errors.items()} == {
        1: BadFrame,
        3: DecodingDeferred,
        4: DecodingDeferred,
    }
    assert batch.each_s == pytest.approx([0.02, 0.02, 0.02, 0, 0])
    assert list(model.infer(batch)) == [0, 2]
