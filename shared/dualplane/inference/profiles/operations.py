"""Counts the arithmetic that an ONNX graph does for one image."""

import math
from collections.abc import Mapping
from pathlib import Path

import onnx

_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}
"""Each with the position of its weights among its inputs."""
_PRODUCTS = ("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul")
_LARGEST_SHAPE_CONSTANT = 1024

Shapes = Mapping[str, tuple[int, ...]]


def count_operations(path: Path, inputs: Shapes) -> float:
    """Multiplications and additions in convolutions and matrix products, for inputs of the given shapes.

    Where shapes cannot be inferred, each weight is taken to be used once at every position of the last known
    feature map. Reading the input counts too, so that the answer is never zero.
    """
    graph = _with_inferred_shapes(onnx.load(path, load_external_data=False), inputs)
    weights = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    shapes = _known_shapes(graph) | weights
    largest = max(inputs.values(), key=math.prod)
    total, positions = float(math.prod(largest)), 1
    for node in graph.node:
        if node.op_type not in (*_CONVOLUTIONS, *_PRODUCTS, "ConvTranspose"):
            continue
        products = _products(node, shapes)
        if products is None:
            products = positions * max(math.prod(shapes.get(name, ())) for name in node.input[1:])
        elif node.op_type not in _PRODUCTS and (output := shapes.get(node.output[0])):
            positions = output[0] * math.prod(output[2:])
        total += 2 * products
    return total / largest[0]


def _products(node: onnx.NodeProto, shapes: Shapes) -> int | None:
    given, made = shapes.get(node.input[0]), shapes.get(node.output[0])
    if node.op_type in _PRODUCTS:
        is_transposed = any(each.name == "transA" and each.i for each in node.attribute)
        return math.prod(made) * given[0 if is_transposed else -1] if given and made else None
    kernel = shapes.get(node.input[_CONVOLUTIONS.get(node.op_type, 1)])
    swept = given if node.op_type == "ConvTranspose" else made
    return math.prod(swept) * math.prod(kernel[1:]) if swept and kernel else None


def _with_inferred_shapes(model: onnx.ModelProto, inputs: Shapes) -> onnx.GraphProto:
    graph = model.graph
    for port in graph.input:
        for dimension, length in zip(port.type.tensor_type.shape.dim, inputs.get(port.name, ()), strict=False):
            dimension.dim_value = length
    # Shapes that the export wrote down may be for another size.
    del graph.value_info[:]
    for port in graph.output:
        port.type.tensor_type.ClearField("shape")
    # Inference copies the model twice, and needs the values only of what may be a shape.
    for tensor in graph.initializer:
        if math.prod(tensor.dims) > _LARGEST_SHAPE_CONSTANT:
            tensor.ClearField("raw_data")
    try:
        return onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return graph


def _known_shapes(graph: onnx.GraphProto) -> dict[str, tuple[int, ...]]:
    ports = (*graph.input, *graph.value_info, *graph.output)
    shapes = {port.name: tuple(each.dim_value for each in port.type.tensor_type.shape.dim) for port in ports}
    return {name: shape for name, shape in shapes.items() if shape and min(shape) > 0}
