import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from dualplane.cli.commands.model import app
from dualplane.inference import input_trial
from dualplane.inference.devices import Device
from dualplane.inference.model import Model
from dualplane.inference.quantize.conversion import float_nodes, prepare
from dualplane.inference.quantize.report import agreement, pick_frames, spread, warnings
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.wire.results import Classification, Detection
from dualplane.vision.decoders.base import Prediction
from tests.support.samples.models import jpeg, node, write_classifier, write_graph

COLOURS = [np.roll((150 + 4 * n, 60 - 2 * n, 30), n) for n in range(24)]
SAME = np.eye(3)[:, :, None, None] * np.full((3, 3), 1 / 9)
LAYERS = [
    node("Conv", ["images", "same"], ["first"]),
    node("Relu", ["first"], ["lit"]),
    node("Conv", ["lit", "same"], ["second"]),
    node("Conv", ["second", "same"], ["last"]),
    node("GlobalAveragePool", ["last"], ["pooled"]),
    node("Conv", ["pooled", "few"], ["decoded"]),
    node("Flatten", ["decoded"], ["logits"]),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(input_trial, "_samples", list)
    monkeypatch.chdir(tmp_path)
    write_net(tmp_path / "net.onnx")
    (tmp_path / "rgb.txt").write_text("red\ngreen\nblue\n")
    (tmp_path / "frames").mkdir()
    for number, colour in enumerate(COLOURS):
        (tmp_path / "frames" / f"{number}.jpg").write_bytes(jpeg(colour))
    return tmp_path


def write_net(path, batch="n"):
    """Its classes are the image's channels."""
    constants = {"same": SAME, "few": 4 * np.eye(3)[:, :, None, None]}
    return write_graph(path, LAYERS, [batch, 3, 16, 16], {"logits": [batch, 3]}, constants, {"author": "us"})


def run(words):
    return CliRunner().invoke(app, ["quantize", *words.split()], catch_exceptions=False)


@pytest.mark.parametrize(("batch", "opset"), [("n", 18), (4, 11)])
def test_the_copy_is_int8_describes_itself_and_answers_alike(folder, batch, opset):
    model = onnx.load(write_net(folder / "net.onnx", batch))
    model.opset_import[0].version = opset
    onnx.save(model, folder / "net.onnx")
    result = run("net.onnx frames -o small.onnx --labels rgb.txt --scale 0-1 --colour bgr --json")
    report = json.loads(result.stdout)
    assert (report["calibration_frames"], report["held_out_frames"], report["agreement"]) == (18, 6, 1)
    copy = onnx.load(folder / "small.onnx")
    assert any(each.data_type == onnx.TensorProto.INT8 and len(each.dims) == 4 for each in copy.graph.initializer)
    assert ("author", "us") in [(each.key, each.value) for each in copy.metadata_props]
    [found] = Model(folder / "small.onnx", ModelOptions(), Device("cpu", 0, "")).predict([jpeg((204, 51, 51))]).items
    assert (found.classes[0].label, found.classes[0].score) == ("blue", pytest.approx(0.846, abs=0.02))
    assert sorted(each.name for each in folder.iterdir()) == ["frames", "net.onnx", "rgb.txt", "small.onnx"]


def test_the_report_is_three_lines_and_a_copy_is_not_quantised_again(folder):
    (folder / "frames" / "broken.jpg").write_bytes(b"junk")
    result = run("net.onnx frames -o small.onnx")
    file, speed, agreed = result.stdout.splitlines()
    assert file == "file       small.onnx, calibrated on 18 frames"
    assert speed.startswith("speed-up")
    assert agreed == "agreement  100% on 6 other frames (the same best class)"
    assert "warning: 1 of the frames could not be read" in result.stderr
    with pytest.raises(DualplaneError, match="quantised already"):
        run("small.onnx frames -o smaller.onnx")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("net.onnx frames -o net.onnx", "the model itself"),
        ("net.onnx frames -o frames", "is a folder"),
        ("net.onnx frames -o missing/out.onnx", "cannot write missing/out.onnx"),
        ("net.onnx" + " frames/1.jpg" * 9 + " -o out.onnx", "needs 8 different, readable frames, and these give 1"),
        ("net.onnx nowhere -o out.onnx", "no file or folder nowhere"),
        ("plain.onnx frames -o out.onnx", "no float32 layers"),
    ],
)
def test_mistakes_are_named_and_leave_nothing_behind(folder, words, message):
    write_classifier(folder / "plain.onnx")
    before = {path: path.stat().st_size for path in folder.iterdir()}
    with pytest.raises(DualplaneError, match=message):
        run(words)
    assert {path: path.stat().st_size for path in folder.iterdir()} == before


@pytest.mark.parametrize(("stem", "also"), [(0, []), (1, ["first", "lit"])])
def test_the_head_and_the_stem_stay_in_float(folder, stem, also):
    graph = prepare(folder / "net.onnx", folder / "prepared.onnx", {})
    names = float_nodes(graph, stem)
    assert [each.output[0] for each in graph.node if each.name in names] == [
        *also,
        "last",
        "pooled",
        "decoded",
        "logits",
    ]
    assert float_nodes(graph, 2) is None


def test_arithmetic_on_sizes_stays_in_float(folder):
    sizes = [
        node("Shape", ["images"], ["width"], start=3),
        node("Cast", ["width"], ["count"], to=onnx.TensorProto.FLOAT),
        node("Add", ["count", "count"], ["twice"]),
    ]
    nodes = [LAYERS[0], *sizes, node("Add", ["first", "twice"], ["lit"]), *LAYERS[2:4]]
    path = write_graph(folder / "open.onnx", nodes, [1, 3, "h", "w"], {"last": [1, 3, None, None]}, {"same": SAME})
    graph = prepare(path, folder / "prepared.onnx", {})
    in_float = {each.output[0] for each in graph.node if each.name in float_nodes(graph, 0)}
    assert in_float == {"width", "count", "twice", "last"}


def test_no_frame_is_both_calibrated_on_and_held_out(folder):
    frames = pick_frames([folder / "frames"] * 2, lambda *_: None)
    assert sorted(frames.calibration + frames.held_out) == sorted(map(jpeg, COLOURS))


@pytest.mark.parametrize(
    ("count", "wanted"), [(3, range(3)), (8, range(8)), (9, range(0, 9, 2)), (99, range(0, 99, 16))]
)
def test_frames_are_spread_over_all_the_sources(count, wanted):
    assert spread(iter(range(count)), 8) == list(wanted)


def test_agreement_counts_what_each_kind_of_model_answers():
    def seen(*found):
        return Prediction(9, 9, [Detection(label=label, score=0.5, box=(x, 0, x + 10, 10)) for label, x in found])

    def named(label):
        return Prediction(9, 9, classes=[Classification(label=label, score=1)])

    ours, theirs = (
        seen(("cat", 0), ("cat", 1), ("dog", 20), ("cow", 40), ("pig", 60)),
        [("cat", 1), ("cat", 20), ("cow", 47)],
    )
    assert agreement([(ours, seen(*theirs))])[0] == 2 * 1 / 8
    assert agreement([(seen(), seen())])[0] is None
    assert agreement([(named("a"), named("a")), (named("a"), named("b"))])[0] == 0.5
    assert agreement([(Prediction(9, 9, embedding=[3, 4]), Prediction(9, 9, embedding=[2, 0]))])[0] == pytest.approx(
        0.6
    )


@pytest.mark.parametrize(
    ("speed_up", "share", "words"),
    [(2, 0.9, None), (0.9, 1, "slower"), (1.05, 1, "hardly faster"), (2, 0.7, "differ much"), (2, None, "unknown")],
)
def test_a_poor_copy_is_warned_of(speed_up, share, words):
    assert [words in each for each in warnings(speed_up, share, 0)] == ([True] if words else [])
