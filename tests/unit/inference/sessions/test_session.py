"""How a model treats a device that runs only a few batch sizes, and that may fail."""

import pytest

from dualplane.inference.devices import Device
from dualplane.inference.errors import DeviceError
from dualplane.inference.gpu.providers import gpu_batch_sizes
from dualplane.inference.model import Model
from dualplane.inference.sessions import session
from dualplane.inference.sessions.session import Backend
from dualplane.schemas.site.models import ModelOptions
from tests.support.samples.models import jpeg, node, write_classifier, write_graph

CPU = Device("cpu", 0, "test")
IMAGES = [jpeg((250, 6 * n, 255 - 6 * n)) for n in range(37)]


@pytest.fixture
def path(tmp_path):
    return write_classifier(tmp_path / "model.onnx")


@pytest.fixture
def backend(monkeypatch):
    """The CPU's backend, with a GPU's list of sizes."""

    class Stepped(Backend):
        ran, precisions, errors = [], [], {}

        def __init__(self, *arguments, fp16, **options):
            super().__init__(*arguments, **options)
            self.precisions.append(fp16)

        def batch_sizes(self, most):
            return gpu_batch_sizes(most)

        def run(self, feeds):
            self.ran.append(size := len(next(iter(feeds.values()))))
            if size in self.errors:
                raise self.errors[size]
            return super().run(feeds)

    monkeypatch.setattr(session, "Backend", Stepped)
    return Stepped


@pytest.mark.parametrize(("count", "sizes"), [(1, [1]), (3, [4]), (5, [4, 1]), (11, [8, 4]), (37, [32, 4, 1])])
def test_a_batch_is_split_and_filled_up_to_the_sizes(path, backend, count, sizes):
    model = Model(path, ModelOptions(), CPU)
    alone = [model.predict([image]).items[0] for image in IMAGES[:count]]
    backend.ran.clear()
    assert model.predict(IMAGES[:count]).items == alone
    assert backend.ran == sizes


@pytest.mark.parametrize(("batch", "sizes"), [("batch", {1, 2, 4, 8, 16, 32}), (6, {6})])
def test_loading_runs_no_other_size_and_warming_runs_them_all(path, backend, batch, sizes):
    model = Model(write_classifier(path, batch=batch), ModelOptions(), CPU)
    assert set(backend.ran) <= sizes
    backend.ran.clear()
    model.warm_up()
    assert set(backend.ran) == sizes


def test_a_model_that_spoils_batches_is_warmed_singly(path, backend):
    nodes = [node("ReduceMean", ["images", "sides"], ["mean"], keepdims=0), node("CumSum", ["mean", "axis"], ["out"])]
    write_graph(path, nodes, ["n", 3, 16, 16], {"out": ["n", 3]}, {"sides": [2, 3], "axis": 0})
    model = Model(path, ModelOptions(decoder="embedding"), CPU)
    backend.ran.clear()
    model.warm_up()
    assert set(backend.ran) == {1}


@pytest.mark.parametrize("fp16", [False, True])
def test_the_precision_reaches_the_backend(path, backend, fp16):
    Model(path, ModelOptions(fp16=fp16), CPU)
    assert set(backend.precisions) == {fp16}


@pytest.mark.parametrize("size", [1, 4, 8], ids=["trial", "batch check", "predict"])
def test_a_devices_error_passes_unchanged(path, backend, size):
    error = backend.errors[size] = DeviceError("the GPU fell off the bus")
    with pytest.raises(DeviceError) as caught:
        Model(write_classifier(path, described=False), ModelOptions(), CPU).predict(IMAGES[:9])
    assert caught.value is error
