"""Choosing a model's scale and colour, and its default threshold."""

import json
import re

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from dualplane.cli.commands.model import app
from dualplane.cli.site import LocalSite
from dualplane.gateway.state.model_files import fetch_and_try
from dualplane.inference import input_trial
from dualplane.inference.devices import choose_device
from dualplane.inference.files.description import Metadata
from dualplane.inference.input_trial import complete_options, pictures_of
from dualplane.inference.loading import SCALES
from dualplane.inference.model import Model
from dualplane.inference.sources import sha256_of, with_published_options
from dualplane.media.images.codec import encode_jpeg
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.site.models import ModelOptions, ModelSpec
from dualplane.schemas.site.spec import Site
from dualplane.vision.pixel_format import FormatUndecided
from tests.support.samples.models import node, write_constant, write_graph

RF_DETR, PLAIN = ("dets", "labels"), ("pred_boxes", "logits")


def picture(number):
    """Reddish, with a black and a white band."""
    pixels = np.full((32, 32, 3), (150 + 9 * number, 90, 60 - 5 * number), np.uint8)
    pixels[:8], pixels[-8:] = 0, 255
    return pixels


@pytest.fixture(autouse=True)
def _small_samples(monkeypatch):
    monkeypatch.setattr(input_trial, "_samples", lambda: list(map(picture, range(6))))


def write_detector(path, names, scale, colour="rgb", *, minds_colour=True, metadata=None):
    """Finds one object, if its input turns back into a reddish picture that spans 0 to 255."""
    mean, std = (np.reshape(each, (1, 3, 1, 1)).astype(float) for each in SCALES[scale])
    constants = {
        "order": [0, 1, 2] if colour == "rgb" else [2, 1, 0],
        "mean": mean,
        "std": std,
        "white": 255.0,
        "redness": np.reshape([0.02 * minds_colour, 0, -0.02 * minds_colour], (1, 3, 1, 1)),
        "slope": 0.06,
        "rows": [-1, 1, 1],
        "one_class": np.array([[3.0, -50.0]]),
        "zero": 0.0,
        "box": np.array([[0.5, 0.5, 0.4, 0.4]]),
    }
    nodes = [
        node("Gather", ["images", "order"], ["rgb"], axis=1),
        node("Mul", ["rgb", "std"], ["spread"]),
        node("Add", ["spread", "mean"], ["pixels"]),
        node("ReduceMin", ["pixels"], ["darkest"]),
        node("ReduceMax", ["pixels"], ["brightest"]),
        node("Sub", ["white", "brightest"], ["lack"]),
        *(node("Abs", [name], [f"{name}_error"]) for name in ("darkest", "lack")),
        node("Add", ["darkest_error", "lack_error"], ["error"]),
        node("Mul", ["error", "slope"], ["penalty"]),
        node("Mul", ["pixels", "redness"], ["tints"]),
        node("ReduceMean", ["tints"], ["tint"]),
        node("Min", ["tint", "zero"], ["blueness"]),
        node("Sum", ["blueness"] * 12, ["colour_penalty"]),
        node("Sub", ["colour_penalty", "penalty"], ["change"]),
        node("Reshape", ["change", "rows"], ["row"]),
        node("Add", ["row", "one_class"], [names[1]]),
        node("Mul", ["row", "zero"], ["nothing"]),
        node("Add", ["nothing", "box"], [names[0]]),
    ]
    return write_graph(path, nodes, [1, 3, 32, 32], {names[0]: [1, 1, 4], names[1]: [1, 1, 2]}, constants, metadata)


def write_blind(path, names, metadata=None):
    outputs = {names[0]: np.full((3, 4), 0.5), names[1]: np.full((3, 91), -9.0)}
    return write_constant(path, outputs, (1, 3, 32, 32), metadata)


def scores(path, options):
    [found] = Model(path, options, choose_device("cpu")).predict([encode_jpeg(picture(7), 98)]).items
    return [each.score for each in found.detections]


@pytest.mark.parametrize("colour", ["rgb", "bgr"])
@pytest.mark.parametrize("scale", SCALES)
def test_pictures_show_the_scale_and_colour(tmp_path, scale, colour):
    path = write_detector(tmp_path / "m.onnx", PLAIN, scale, colour)
    options, note = complete_options(path, ModelOptions())
    assert (options.scale or "0-1", options.colour or "rgb") == (scale, colour)
    assert f"scale {scale}, colour {colour} and fit stretch: on 6 pictures it did clearly better" in note
    assert scores(path, options) == [pytest.approx(0.95, abs=0.03)]


@pytest.mark.parametrize("decoder", [None, "rtdetr"])
def test_rf_detr_is_known_by_its_outputs_even_if_it_finds_nothing(tmp_path, decoder):
    options, note = complete_options(write_blind(tmp_path / "m.onnx", RF_DETR), ModelOptions(decoder=decoder))
    assert (options.scale, "RF-DETR has these outputs, but it is a guess" in note) == ("imagenet", True)


def test_try_reads_an_rf_detr_with_its_own_classes_external_data_and_numbered_labels(tmp_path):
    path, labels, image = (tmp_path / name for name in ("m.onnx", "labels.txt", "a.jpg"))
    model = onnx.load(write_detector(path, RF_DETR, "imagenet"))
    onnx.save(model, path, save_as_external_data=True, location="m.onnx.data", size_threshold=8)
    labels.write_text("1  vest\n0  hard hat\n")
    image.write_bytes(encode_jpeg(picture(7), 98))
    words = ["try", path, image, "--labels", labels, "--json", "--device", "cpu"]
    done = CliRunner().invoke(app, list(map(str, words)), env={"DUALPLANE_CACHE": str(tmp_path / "cache")})
    [found] = json.loads(done.stdout)["detections"]
    assert (found["label"], found["score"]) == ("hard hat", pytest.approx(0.95, abs=0.03))
    assert found["box"] == [9.6, 9.6, 22.4, 22.4]


def test_pictures_overrule_what_is_usual_for_a_named_decoder(tmp_path):
    path = write_detector(tmp_path / "m.onnx", RF_DETR, "0-255")
    assert complete_options(path, ModelOptions(decoder="rtdetr")).options.scale == "0-255"


def test_it_asks_if_the_outputs_fit_two_families_and_the_pictures_show_nothing(tmp_path):
    path = write_blind(tmp_path / "m.onnx", PLAIN)
    with pytest.raises(FormatUndecided, match=r"set scale \(0-255 or 0-1 or -1..1 or imagenet\) and colour"):
        complete_options(path, ModelOptions())
    answer = ModelOptions(scale="imagenet", colour="rgb")
    assert complete_options(path, answer) == (answer, None)


def test_the_advice_to_try_ones_own_pictures_leads_to_the_right_result(tmp_path, monkeypatch):
    monkeypatch.setattr(input_trial, "_samples", list)
    path = write_detector(tmp_path / "m.onnx", PLAIN, "imagenet")
    with pytest.raises(FormatUndecided, match="run `dualplane model try` on a dozen pictures"):
        complete_options(path, ModelOptions())
    assert "set scale" in CliRunner().invoke(app, ["inspect", str(path), "--device", "cpu"]).stdout
    for number in range(4):
        (tmp_path / f"{number}.jpg").write_bytes(encode_jpeg(picture(number), 98))
    done = CliRunner().invoke(app, ["try", str(path), str(tmp_path), "--json", "--device", "cpu"])
    assert [len(json.loads(line)["detections"]) for line in done.stdout.splitlines()] == [1] * 4
    assert "scale imagenet, colour rgb" in done.stderr


def test_the_advice_on_an_unusual_scale_leads_to_the_right_result(tmp_path):
    path = write_detector(tmp_path / "m.onnx", PLAIN, "-1..1", minds_colour=False)
    with pytest.raises(FormatUndecided, match="colour to the one that it was trained with") as asked:
        complete_options(path, ModelOptions())
    scale = re.search(r"set scale to (\S+),", str(asked.value))[1]
    assert scores(path, complete_options(path, ModelOptions(scale=scale, colour="rgb")).options)


def test_an_embedding_that_is_steady_only_on_another_scale_is_not_fed_imagenets(tmp_path):
    """Its features hardly respond to values under 10, and noise that follows the brightness takes over."""
    constants = {"sides": [2, 3], "ten": 10.0, "fast": 50.0, "weights": np.random.default_rng(0).normal(size=(3, 64))}
    nodes = [
        node("ReduceMean", ["images", "sides"], ["means"], keepdims=0),
        node("Sub", ["means", "ten"], ["above"]),
        node("Relu", ["above"], ["seen"]),
        node("LpNormalization", ["seen"], ["hue"]),
        node("Sin", ["means"], ["noise"]),
        node("Mul", ["hue", "fast"], ["signal"]),
        node("Add", ["signal", "noise"], ["mixed"]),
        node("MatMul", ["mixed", "weights"], ["features"]),
    ]
    path = write_graph(tmp_path / "m.onnx", nodes, [1, 3, 32, 32], {"features": [1, 64]}, constants)
    assert complete_options(path, ModelOptions(decoder="embedding", colour="rgb")).options.scale == "0-255"


def test_it_asks_about_a_classifier_with_its_channels_last(tmp_path):
    path = write_constant(tmp_path / "m.onnx", {"out": [0.2, 0.8]}, (1, 32, 32, 3))
    with pytest.raises(FormatUndecided, match="set scale"):
        complete_options(path, ModelOptions())


@pytest.mark.parametrize(("answer", "scale", "fit"), [([0.2, 0.8], "0-1", "crop"), ([-2.0, 3.0], None, None)])
def test_an_ultralytics_classifier_is_known_without_its_metadata(tmp_path, answer, scale, fit):
    """The one that gives logits is YOLOv5's, which takes the decoder's own input."""
    path = write_constant(tmp_path / "m.onnx", {"output0": answer}, (1, 3, 32, 32))
    options, _ = complete_options(path, ModelOptions())
    assert (options.scale, options.fit) == (scale, fit)
    assert complete_options(path, ModelOptions(fit="stretch")).options.fit == "stretch"


def test_what_the_user_gave_is_never_overruled(tmp_path):
    path = write_detector(tmp_path / "m.onnx", PLAIN, "imagenet", "bgr")
    assert complete_options(path, ModelOptions(scale="0-1")).options.scale == "0-1"
    options, _ = complete_options(path, ModelOptions(scale="imagenet", colour="rgb"))
    assert options.colour == "rgb"


@pytest.mark.parametrize("metadata", [Metadata(decoder="rtdetr"), {"stride": "32", "names": str(list(range(91)))}])
def test_metadata_settles_it_without_a_trial(tmp_path, metadata):
    assert complete_options(write_blind(tmp_path / "m.onnx", PLAIN, metadata), ModelOptions()) == (ModelOptions(), None)


def test_the_demos_clip_gives_eight_pictures(monkeypatch):
    monkeypatch.undo()
    assert [each.shape for each in pictures_of([])] == [(272, 362, 3)] * 8


def test_the_gateway_stores_the_choice_and_keeps_it_for_that_file(tmp_path):
    folder, path = ModelFolder(tmp_path), write_blind(tmp_path / "m.onnx", RF_DETR)
    sha256 = sha256_of(path)
    folder.path(sha256).parent.mkdir(exist_ok=True)
    path.rename(folder.path(sha256))
    spec = ModelSpec(source=f"sha256:{sha256}", threshold=0.5)
    checked = fetch_and_try(spec, folder, None)
    assert (checked.options, checked.chosen) == (ModelOptions(threshold=0.5, scale="imagenet"), ("scale",))
    tried = ModelRecord(name="m", source=spec.source, sha256=sha256, options=ModelOptions(), input=checked.input)
    assert fetch_and_try(spec, folder, tried).options == ModelOptions(threshold=0.5)
    assert fetch_and_try(spec, folder, tried.model_copy(update={"sha256": "0"})).options.scale == "imagenet"


HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@pytest.mark.parametrize(
    ("source", "config", "wanted"),
    [
        ("model.onnx", HALVES | {"do_center_crop": True}, {"mean": (127.5,) * 3, "std": (127.5,) * 3, "fit": "crop"}),
        ("onnx/model_fp16.onnx", HALVES | {"do_normalize": False}, {"mean": (0,) * 3, "std": (255,) * 3, "fit": None}),
        ("model.onnx", {"do_rescale": False, "do_flip_channel_order": True}, {"std": (1,) * 3, "colour": "bgr"}),
        ("other.onnx", HALVES, {"mean": None}),
        ("model.onnx", {"size": 224}, {"mean": None}),
        ("model.onnx", ["not", "a", "map"], {"mean": None}),
    ],
)
def test_the_publishers_configuration_beside_the_file_goes_into_the_site(tmp_path, source, config, wanted):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    write_blind(tmp_path / source, PLAIN)
    spec = LocalSite(Site(models={"m": ModelSpec(source=source)}), tmp_path).site.models["m"]
    assert spec.model_dump(include=set(wanted)) == wanted
    assert with_published_options(ModelSpec(source=source, scale="0-1"), tmp_path).mean is None


@pytest.mark.parametrize(("given", "threshold"), [({}, 0.9), ({"threshold": 0.3}, 0.3), ({"threshold": 0}, 0)])
def test_a_catalog_models_threshold_is_its_own_unless_one_is_given(given, threshold):
    sent = Site(models={"m": ModelSpec(source="detr-resnet-50", **given)}).model_dump_json(exclude_none=True)
    assert with_published_options(Site.model_validate_json(sent).models["m"]).threshold == threshold


@pytest.mark.parametrize(("given", "threshold"), [({}, 0.8), ({"threshold": 0.3}, 0.3)])
def test_a_file_may_have_a_threshold_of_its_own(tmp_path, given, threshold):
    path = write_blind(tmp_path / "m.onnx", PLAIN, Metadata(decoder="rtdetr", threshold=0.8))
    assert complete_options(path, ModelOptions(**given)).options.threshold == threshold
