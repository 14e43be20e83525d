"""A GPU is sent bytes and normalises them in the graph. Here the CPU stands in for it."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from dualplane.inference.devices import Device
from dualplane.inference.errors import DeviceError
from dualplane.inference.model import Model
from dualplane.inference.sessions import session
from dualplane.inference.sessions.session import Backend
from dualplane.media.images.codec import encode_jpeg
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.errors import ModelError
from tests.support.samples.models import node, square_jpeg, write_graph, write_yolox

CPU, GPU = Device("cpu", 0, "test"), Device("cuda", 0, "test")
FLOAT, HALF, DOUBLE, BYTE = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.UINT8
IMAGES = [encode_jpeg(np.random.default_rng(n).integers(0, 256, (30, 40, 3), np.uint8)) for n in range(3)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    class StandIn(Backend):
        opened, sent, refusal = [], set(), None

        def __init__(self, path, device, threads, *, graph, **_):
            self.is_gpu = device == GPU
            if self.is_gpu:
                self.opened.append("folded" if graph else "plain")
            if graph and self.refusal:
                raise self.refusal
            super().__init__(path, CPU, threads, graph=graph)

        def run(self, feeds):
            if self.is_gpu:
                self.sent.add(next(iter(feeds.values())).dtype.name)
            return super().run(feeds)

    monkeypatch.setattr(session, "Backend", StandIn)
    return StandIn


def write_echo(path, shape, kind=FLOAT, **more):
    return write_graph(path, [node("Cast", ["images"], ["seen"], to=FLOAT)], shape, {"seen": shape}, kind=kind, **more)


def assert_same_input(path, tolerance=1e-6, **options):
    models = (Model(path, ModelOptions(decoder="raw", **options), device) for device in (GPU, CPU))
    for got, wanted in zip(*(model.predict(IMAGES).items for model in models), strict=True):
        assert got.tensors["seen"].shape == wanted.tensors["seen"].shape
        np.testing.assert_allclose(got.tensors["seen"].values, wanted.tensors["seen"].values, tolerance, tolerance)


@pytest.mark.parametrize(("kind", "tolerance"), [(FLOAT, 1e-6), (DOUBLE, 1e-6), (HALF, 1e-3)])
@pytest.mark.parametrize(
    "shape",
    [["n", 3, 16, 24], [4, 16, 24, 3], [1, 1, 16, 24], ["n", 16, 24, 1], ["n", "c", "h", "w"], [None, None, None, 3]],
)
@pytest.mark.parametrize("options", [{"scale": "0-255"}, {"scale": "imagenet", "colour": "bgr"}, {"scale": "0-1"}])
def test_the_model_sees_the_same_values(path, gpu, kind, tolerance, shape, options):
    assert_same_input(write_echo(path, shape, kind), tolerance, size=(24, 16), **options)
    assert (gpu.opened, gpu.sent) == (["folded"], {"uint8"})


def test_other_inputs_are_still_fed(path, gpu):
    mask = helper.make_tensor_value_info("pixel_mask", TensorProto.INT64, ["n", "h", "w"])
    sizes = helper.make_tensor_value_info("orig_target_sizes", TensorProto.INT64, ["n", 2])
    assert_same_input(write_echo(path, ["n", 3, "h", "w"], also=[mask, sizes]), size=16, fit="short_side")
    assert gpu.opened == ["folded"]


def test_a_decoder_is_detected_before_the_gpu_is_opened(path, gpu):
    write_yolox(path, described=False)
    images = [square_jpeg(10, 20), square_jpeg(50, 70)]
    folded, plain = (Model(path, ModelOptions(), device) for device in (GPU, CPU))
    assert (folded.predict(images).items, folded.max_batch) == (plain.predict(images).items, 32)
    assert gpu.opened == ["folded"]


@pytest.mark.parametrize(("shape", "kind"), [(["n", 3, 16, 16], BYTE), (["n", 16, 16, 3], BYTE), ([1, 3, 3, 9], FLOAT)])
def test_what_cannot_be_rewritten_runs_as_it_is(path, gpu, shape, kind):
    assert_same_input(write_echo(path, shape, kind), colour="bgr")
    assert gpu.opened == ["plain"]


def test_an_ancient_graph_runs_as_it_is(path, gpu):
    model = onnx.load(write_echo(path, [1, 3, 16, 16]))
    model.opset_import[0].version = 6
    onnx.save(model, path)
    assert_same_input(path)
    assert gpu.opened == ["plain"]


def test_a_rewritten_graph_that_is_refused_gives_way_to_the_original(path, gpu):
    gpu.refusal = ModelError("no kernel")
    assert_same_input(write_echo(path, [1, 3, 16, 16]))
    assert (gpu.opened, gpu.sent) == (["folded", "plain"], {"float32"})


def test_a_devices_error_is_not_taken_for_the_graphs(path, gpu):
    gpu.refusal = DeviceError("the GPU fell off the bus")
    with pytest.raises(DeviceError, match="off the bus"):
        Model(write_yolox(path), ModelOptions(), GPU)
    assert gpu.opened == ["folded"]
