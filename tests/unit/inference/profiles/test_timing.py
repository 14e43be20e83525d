import numpy as np
import pytest

from dualplane.inference.devices import choose_device
from dualplane.inference.profiles.timing import count_operations, time_batches
from dualplane.schemas.site.models import ModelOptions
from tests.support.samples.models import node, write_graph

CPU = choose_device("cpu")


def write_small_net(path, *, between="Relu"):
    """A convolution to 8 channels at half the size, another to 4, and a product to 10 classes."""
    nodes = [
        node("Conv", ["images", "first"], ["half"], strides=[2, 2], pads=[1] * 4),
        node(between, ["half"], ["active"]),
        node("Conv", ["active", "second"], ["features"]),
        node("ReduceMean", ["features", "sides"], ["means"], keepdims=0),
        node("Gemm", ["means", "head"], ["logits"]),
    ]
    shapes = {"first": (8, 3, 3, 3), "second": (4, 8, 1, 1), "head": (4, 10)}
    constants = {name: np.random.default_rng(0).normal(size=shape) for name, shape in shapes.items()}
    return write_graph(path, nodes, ["n", 3, "h", "w"], {"logits": ["n", 10]}, constants | {"sides": [2, 3]})


def by_hand(side):
    return 3 * side**2 + 2 * ((side // 2) ** 2 * (8 * 27 + 4 * 8) + 4 * 10)


@pytest.mark.parametrize(("count", "side"), [(1, 32), (1, 64), (4, 64)])
def test_operations_are_counted_for_one_image(tmp_path, count, side):
    path = write_small_net(tmp_path / "net.onnx")
    assert count_operations(path, {"images": (count, 3, side, side)}) == by_hand(side)


def test_operations_behind_an_unknown_operator_are_estimated_from_the_weights(tmp_path):
    path = write_small_net(tmp_path / "net.onnx", between="Unheard")
    assert by_hand(64) <= count_operations(path, {"images": (1, 3, 64, 64)}) < 1.5 * by_hand(64)


def test_an_open_model_is_timed_as_configured_and_then_at_smaller_sizes(tmp_path):
    path = write_small_net(tmp_path / "net.onnx")
    samples = time_batches(path, ModelOptions(decoder="classify", size=128), CPU, 100)
    found = [(sample.workload.operations, sample.count) for sample in samples]
    assert found == [(by_hand(side), count) for side in (128, 64, 96) for count in (1, 2, 4, 8, 16)]


def test_with_no_time_to_spare_two_counts_are_still_timed(tmp_path):
    path = write_small_net(tmp_path / "net.onnx")
    samples = time_batches(path, ModelOptions(decoder="classify", size=64), CPU, 0)
    assert [(sample.workload.input_bytes, sample.count) for sample in samples] == [(3 * 64**2, 1), (3 * 64**2, 2)]
