import json

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from dualplane.cli.commands.model import app
from dualplane.inference import input_trial
from dualplane.schemas.errors import InvalidInput
from tests.support.samples.models import node, split_weights, square_jpeg, write_constant, write_graph, write_yolox
from tests.support.samples.videos import cut, write_video


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(input_trial, "_samples", list)
    monkeypatch.chdir(tmp_path)
    write_yolox(tmp_path / "yolox.onnx", described=False)
    (tmp_path / "dock.jpg").write_bytes(square_jpeg(40, 50))
    return tmp_path


def run(command):
    result = CliRunner().invoke(app, [*command.split(), "--device", "cpu"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_inspect_says_how_a_model_is_fed_and_read():
    assert run("inspect yolox.onnx --labels coco --scale 0-255 --colour bgr").splitlines() == [
        "input    images float32[?,3,128,128]",
        "output   output float32[?,336,85]",
        "image    NCHW, float32, 128x128, 3 channels",
        "decoder  yolox",
        "fit      letterbox_top_left",
        "colour   bgr",
        "scale    0-255",
        "labels   80: person, bicycle, car, motorcycle, airplane, ...",
        "batch    up to 32 images",
    ]


def test_inspect_takes_the_options_of_try():
    found = json.loads(run("inspect yolox.onnx --json --fit CROP --colour RGB --mean 1,2,3 --std 2"))
    wanted = {"size": [128, 128], "fit": "crop", "crop_share": 1, "colour": "rgb", "mean": [1, 2, 3], "std": [2, 2, 2]}
    assert found["preprocessing"] == wanted


def test_inspect_shows_a_model_that_needs_a_decoder(folder):
    write_constant(folder / "m.onnx", {"out": np.arange(512)})
    found = json.loads(run("inspect m.onnx --json"))
    assert (found["decoder"], found["candidates"]) == (None, ["classify", "embedding"])
    assert found["outputs"] == [{"name": "out", "type": "float32", "shape": [None, 512]}]
    assert "set the decoder to classify or embedding" in run("inspect m.onnx")
    assert run("try m.onnx dock.jpg --decoder embedding") == "dock.jpg  ok  an embedding of 512 values\n"
    assert run("try m.onnx dock.jpg --decoder raw") == "dock.jpg  ok  out [512]\n"


def test_try_finds_what_is_small_with_tiles_and_refuses_them_without_a_detector(folder):
    pixels = np.zeros((128, 1024, 3), np.uint8)
    pixels[32:48, 104:120] = 255
    Image.fromarray(pixels).save("wide.png")
    command = "try yolox.onnx wide.png --labels coco --scale 0-255 --colour bgr"
    assert [run(f"{command} {flag}").split("  ")[-1] for flag in ("", "--tiles")] == ["nothing\n", "1 person\n"]
    write_constant(folder / "m.onnx", {"out": np.arange(512)})
    with pytest.raises(InvalidInput, match="tiles need a model that finds objects"):
        run("try m.onnx dock.jpg --decoder embedding --max-tiles 4")


def test_inspect_says_why_batches_are_not_used(folder):
    nodes = [node("ReduceMean", ["images", "sides"], ["mean"], keepdims=0), node("CumSum", ["mean", "axis"], ["out"])]
    write_graph(folder / "m.onnx", nodes, ["n", 3, 16, 16], {"out": ["n", 3]}, {"sides": [2, 3], "axis": 0})
    assert "batch    one image at a time: in a batch, it answers differently" in run("inspect m.onnx")


@pytest.mark.parametrize(
    ("words", "where"),
    [("dock.jpg --preview", "previews"), ("--preview dock.jpg", "previews"), ("dock.jpg --preview a/b", "a/b")],
)
def test_preview_draws_the_box(folder, words, where):
    assert run(f"try yolox.onnx {words}") == "dock.jpg  ok  1 0\n"
    colourful = np.ptp(np.asarray(Image.open(folder / where / "00000-dock.jpg")), axis=2) > 40
    rows, columns = np.nonzero(colourful[60:])  # Below the caption.
    assert (columns.min(), columns.max(), 60 + rows.max()) == pytest.approx((40, 72, 82), abs=2)
    assert not colourful[62:76, 48:64].any()
    assert (folder / "dock.jpg").read_bytes() == square_jpeg(40, 50)


def test_try_goes_on_after_a_cut_off_video_and_then_says_what_is_missing(folder):
    cut(write_video(folder / "cut.mp4", stamps=range(30)), 10)
    result = CliRunner().invoke(app, ["try", "yolox.onnx", "cut.mp4", "dock.jpg", "--device", "cpu"])
    assert result.exit_code == 1
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["cut.mp4"] * 10 + ["dock.jpg"]
    assert result.stderr.splitlines()[-1].startswith(
        "error: cut.mp4 is cut off at 1.0 s of 3.0 s: 20 of its 30 frames are missing;"
    )


def test_a_preview_that_cannot_be_written_is_one_line():
    with pytest.raises(InvalidInput, match=r"cannot write .*; give --preview a writable folder"):
        run("try yolox.onnx dock.jpg --preview=dock.jpg")


def test_quantize_does_not_replace_a_model_that_has_external_data(folder, monkeypatch):
    monkeypatch.setenv("DUALPLANE_CACHE", str(folder / "cache"))
    split_weights(write_yolox(folder / "whole.onnx"), folder / "split.onnx")
    with pytest.raises(InvalidInput, match="is the model itself"):
        CliRunner().invoke(app, ["quantize", "split.onnx", ".", "-o", "split.onnx"], catch_exceptions=False)
