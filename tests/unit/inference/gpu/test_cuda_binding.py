import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from dualplane.inference.errors import DeviceError
from dualplane.inference.gpu import cuda
from dualplane.inference.gpu.cuda import IoBinder
from tests.support.fakes.cuda import FakeCuda
from tests.support.samples.models import node

WAIT_S = 30


@pytest.fixture(scope="module")
def session():
    """Its outputs differ in type, and the size of `lit` follows the pixels."""
    nodes = [
        node("Cast", ["images"], ["floats"], to=TensorProto.FLOAT),
        node("Mul", ["floats", "gain"], ["scaled"]),
        node("Cast", ["scaled"], ["halves"], to=TensorProto.FLOAT16),
        node("NonZero", ["images"], ["lit"]),
        node("Identity", ["images"], ["same"]),
    ]
    inputs = [
        helper.make_tensor_value_info("images", TensorProto.UINT8, ["n", "h", "w", 3]),
        helper.make_tensor_value_info("gain", TensorProto.FLOAT, ["n", 1, 1, 1]),
    ]
    return open_graph(nodes, inputs, ["scaled", "halves", "lit", "same"])


@pytest.fixture
def gpu(monkeypatch):
    return FakeCuda().install(monkeypatch)


def open_graph(nodes, inputs, outputs):
    graph = helper.make_graph(nodes, "test", inputs, [helper.make_empty_tensor_value_info(name) for name in outputs])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def feeds(seed, count=2, side=8):
    random = np.random.default_rng(seed)
    planes = random.integers(0, 3, (count, 3, side, side), np.uint8)
    return {"images": planes.transpose(0, 2, 3, 1), "gain": random.random((count, 1, 1, 1), np.float32)}


def assert_same(outputs, wanted):
    for output, each in zip(outputs, wanted, strict=True):
        np.testing.assert_array_equal(output, each, strict=True)


class Held:
    """A session whose runs wait until they are let go."""

    def __init__(self, session):
        self.io_binding, self.get_outputs, self._run = (
            session.io_binding,
            session.get_outputs,
            session.run_with_iobinding,
        )
        self.entered, self.go = threading.Semaphore(0), threading.Event()

    def run_with_iobinding(self, bound):
        self.entered.release()
        assert self.go.wait(WAIT_S)
        self._run(bound)


def test_bound_runs_equal_plain_ones_and_later_runs_leave_their_answers_alone(gpu, session):
    binder = IoBinder(gpu.memory())
    batches = [feeds(0, 1), feeds(1, 16), feeds(2, 4, side=5), feeds(3, 1)]
    batches[-1]["images"][:] = 0  # So that `lit` is empty.
    for batch, outputs in [(batch, binder.run(session, batch)) for batch in batches]:
        assert_same(outputs, session.run(None, batch))


def test_threads_never_get_each_others_answers(gpu, session):
    binder = IoBinder(gpu.memory())
    batches = [feeds(seed, 1 + seed % 5, 32) for seed in range(200)]
    with ThreadPoolExecutor(8) as slots:
        for batch, outputs in zip(batches, slots.map(lambda batch: binder.run(session, batch), batches), strict=True):
            assert_same(outputs, session.run(None, batch))


def test_a_slot_copies_while_others_compute_and_then_waits_for_its_turn(gpu, session, monkeypatch):
    held = Held(session)
    binder = IoBinder(gpu.memory())
    with ThreadPoolExecutor(2) as slots:
        runs = [slots.submit(binder.run, held, feeds(seed)) for seed in range(2)]
        assert all(held.entered.acquire(timeout=WAIT_S) for _ in runs)
        monkeypatch.setattr(cuda, "_TURN_TIMEOUT_S", 0)
        with pytest.raises(DeviceError, match="has hung"):
            binder.run(session, feeds(2))
        assert feeds(2)["images"].tobytes() in [block.raw for block in gpu.blocks.values()]
        held.go.set()
        for seed, run in enumerate(runs):
            assert_same(run.result(), session.run(None, feeds(seed)))


def test_buffers_are_reused_even_after_failures_and_go_with_the_binder(gpu, session):
    binder = IoBinder(gpu.memory())
    binder.run(session, feeds(0, 1))
    binder.run(session, feeds(0, 8))
    addresses = set(gpu.blocks)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="Mul"):
            binder.run(session, feeds(0, 2) | {"gain": feeds(0, 3)["gain"]})
    binder.run(session, feeds(0, 4))
    assert set(gpu.blocks) == addresses
    assert len(addresses) == 2
    del binder
    assert not gpu.blocks


def test_only_numbers_are_copied_out(gpu):
    nodes = [node("Cast", ["x"], ["words"], to=TensorProto.STRING), node("SequenceConstruct", ["x"], ["list"])]
    odd = open_graph(nodes, [helper.make_tensor_value_info("x", TensorProto.FLOAT, [2])], ["words", "list"])
    assert IoBinder(gpu.memory()).run(odd, {"x": np.ones(2, np.float32)}) == [None, None]
