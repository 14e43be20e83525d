"""Readies a graph for quantisation, and tells which of its nodes stay in float."""

import math
from collections.abc import Mapping
from pathlib import Path

import onnx
import onnxruntime
from onnx import helper, version_converter

from dualplane.inference.files.onnx_file import default_opset, read_onnx_file
from dualplane.vision.errors import ModelError

_OPSET_WITH_CHANNEL_SCALES = 13
_IR_WITH_PLAIN_WEIGHTS = 4
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# YOLOv8 decodes its boxes with a convolution of 16 weights, which is arithmetic and no layer.
_MIN_LAYER_WEIGHTS = 33


def prepare(path: Path, prepared: Path, properties: Mapping[str, str]) -> onnx.GraphProto:
    """Writes the model with batch norms and constants folded in, a name on every node, and `properties`."""
    model = read_onnx_file(path)
    if any("Linear" in node.op_type or "Integer" in node.op_type for node in model.graph.node):
        raise ModelError(f"{path.name} is quantised already; give the original")
    # Old exports list their weights as inputs, and what a caller could replace is never folded.
    weights = {each.name for each in model.graph.initializer}
    for each in [each for each in model.graph.input if each.name in weights]:
        model.graph.input.remove(each)
    model.ir_version = max(model.ir_version, _IR_WITH_PLAIN_WEIGHTS)
    if default_opset(model) < _OPSET_WITH_CHANNEL_SCALES:
        model = version_converter.convert_version(model, _OPSET_WITH_CHANNEL_SCALES)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(prepared)
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    model = onnx.load(prepared)
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}.{number}"
    helper.set_model_props(model, dict(properties))
    onnx.save(model, prepared)
    return model.graph


def float_nodes(graph: onnx.GraphProto, stem: int) -> list[str] | None:
    """Those that int8 would ruin, and the first `stem` layers. None if that leaves no layer to quantise."""
    layers = _layers(graph)
    delicate = _head(graph, layers) | _without_picture(graph)
    inner = [name for name in layers if name not in delicate]
    if stem >= len(inner):
        return None
    names = [node.name for node in graph.node]
    return sorted(delicate.union(names[: names.index(inner[stem])]))


def _head(graph: onnx.GraphProto, layers: list[str]) -> set[str]:
    """The last layers and the arithmetic after them. It mixes scores with pixels, which no one scale fits."""
    needed_by_a_layer: set[str] = set()
    head = set()
    for node in reversed(graph.node):
        if needed_by_a_layer.isdisjoint(node.output):
            head.add(node.name)
        if node.name in layers or node.name not in head:
            needed_by_a_layer.update(filter(None, node.input))
    return head


def _without_picture(graph: onnx.GraphProto) -> set[str]:
    """Arithmetic on sizes and positions, which has to be exact."""
    from_picture = {each.name for each in graph.input}
    blind = set()
    for node in graph.node:
        if node.op_type in ("Shape", "Size") or from_picture.isdisjoint(node.input):
            blind.add(node.name)
        else:
            from_picture.update(filter(None, node.output))
    return blind


def _layers(graph: onnx.GraphProto) -> list[str]:
    weights = {
        each.name
        for each in graph.initializer
        if each.data_type == onnx.TensorProto.FLOAT and math.prod(each.dims) >= _MIN_LAYER_WEIGHTS
    }
    return [node.name for node in graph.node if node.op_type in _LAYERS and node.input[1] in weights]
