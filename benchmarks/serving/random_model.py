"""A ResNet-18 with random weights: the real one's work, with nothing to download."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from dualplane.inference.devices import choose_device
from dualplane.inference.files.description import Metadata
from dualplane.inference.model import Model
from dualplane.schemas.site.models import ModelOptions

CLASSES = 10
WIDTHS = (64, 64, 128, 128, 256, 256, 512, 512)
"""Of its blocks, each of two convolutions and a shortcut."""


def write_random_resnet(path: Path, options: ModelOptions, images: Sequence[bytes]) -> Path:
    """Its scores are centred on `images`. Otherwise one class would win for them all, and any answer would agree."""
    model = _resnet(np.random.default_rng(0))
    onnx.save(model, path)
    [logits] = Model(path, options, choose_device("cpu")).raw_outputs(images)
    model.graph.initializer[-1].CopyFrom(
        numpy_helper.from_array(-logits.mean(axis=0), model.graph.initializer[-1].name)
    )
    onnx.save(model, path)
    return path


def _resnet(random: np.random.Generator) -> onnx.ModelProto:
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []

    def add(operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        names = []
        for each in inputs:
            if not isinstance(each, str):
                weights.append(numpy_helper.from_array(each, f"weight{len(weights)}"))
            names.append(each if isinstance(each, str) else weights[-1].name)
        nodes.append(helper.make_node(operator, names, [f"value{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def drawn(*shape: int) -> np.ndarray:
        """Scaled so that values neither grow nor fade from layer to layer."""
        return random.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))

    def conv(value: str, given: int, made: int, side: int, stride: int = 1) -> str:
        kernel, bias = drawn(made, given, side, side), np.zeros(made, np.float32)
        return add("Conv", value, kernel, bias, strides=[stride] * 2, pads=[side // 2] * 4)

    value = add("Relu", conv("images", 3, WIDTHS[0], 7, 2))
    value = add("MaxPool", value, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for given, made in zip((WIDTHS[0], *WIDTHS), WIDTHS, strict=False):
        inner = conv(add("Relu", conv(value, given, made, 3, made // given)), made, made, 3)
        value = add("Relu", add("Add", inner, value if made == given else conv(value, given, made, 1, 2)))
    features = add("Flatten", add("GlobalAveragePool", value))
    logits = add("Gemm", features, drawn(CLASSES, WIDTHS[-1]), np.zeros(CLASSES, np.float32), transB=1)
    graph = helper.make_graph(
        nodes,
        "random",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, "height", "width"])],
        [helper.make_tensor_value_info(logits, TensorProto.FLOAT, ["batch", CLASSES])],
        weights,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    helper.set_model_props(model, Metadata(decoder="classify").as_properties())
    return model
