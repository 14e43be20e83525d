"""Times a model at several batch and input sizes, and counts the arithmetic that it does at each."""

import math
import statistics
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import onnx

from dualplane.inference.devices import Device
from dualplane.inference.loading import Inspection, inspect_model
from dualplane.inference.model import Batch, Model, sample_jpeg
from dualplane.media.images.codec import decode_image
from dualplane.schemas.records.profiles import Sample, Workload
from dualplane.schemas.site.models import MIN_SIDE, ModelOptions
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Preprocessor, Size

_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}
"""Each with the position of its weights among its inputs."""
_PRODUCTS = ("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul")
_LARGEST_SHAPE_CONSTANT = 1024
_COUNTS = (1, 2, 4, 8, 16)
_OTHER_SCALES = (0.5, 0.75)
"""Smaller only: a larger input might not fit beside the models that are at work."""
_OWN_SHARE = 0.6
"""Of the budget, for the configured size, if there are others."""
_STRIDE = 32
_WANTED_ROUNDS, _MAX_ROUNDS = 3, 15

Shapes = Mapping[str, tuple[int, ...]]


def time_batches(path: Path, options: ModelOptions, device: Device, budget_s: float) -> list[Sample]:
    """Takes about `budget_s` once it is loaded. The first sample is of the model as it is configured."""
    found = inspect_model(path, options, device, 1)
    if found.size is None or found.decoder is None:
        raise ModelError(found.question or "the model's input has no size; set size")
    # TensorRT would spend minutes on an engine for each size.
    sizes = _other_sizes(found.size) if None in _image_shape(found)[1:] and device.kind != "tensorrt" else []
    model = Model(path, options, device)
    workload = _workload(path, found, found.size)
    ends_at_s = time.perf_counter() + budget_s
    samples = _time(model, workload, budget_s * (_OWN_SHARE if sizes else 1))
    del model
    for at, size in enumerate(sizes):
        if (left_s := ends_at_s - time.perf_counter()) <= 0:
            break
        # A graph with open sides may still work only at the size for which it was traced.
        with suppress(ModelError):
            resized = options.model_copy(update={"size": size, "decoder": found.decoder})
            samples += _time(Model(path, resized, device), _workload(path, found, size), left_s / (len(sizes) - at))
    return samples


def _time(model: Model, workload: Workload, budget_s: float) -> list[Sample]:
    ends_at_s = time.perf_counter() + budget_s
    image = sample_jpeg()
    # The first run at each count allocates memory and chooses kernels, so it only tells whether there is time for more.
    runs: dict[int, list[Batch]] = {}
    round_s = 0.0
    for count in (count for count in _COUNTS if count <= model.max_batch):
        # The counts double, so one more doubles the time for a round.
        if len(runs) > 1 and 2 * round_s * (_WANTED_ROUNDS + 1) > budget_s:
            break
        first = model.predict([image] * count)
        round_s += first.decode_s + first.infer_s
        runs[count] = []
    # Round by round, so that a passing disturbance is spread over the counts.
    for _ in range(_MAX_ROUNDS):
        for count, batches in runs.items():
            batches.append(model.predict([image] * count))
        if time.perf_counter() + round_s > ends_at_s:
            break
    samples = []
    for count, batches in runs.items():
        transfer_s = statistics.median_low(batch.decode_s for batch in batches)
        compute_s = statistics.median_low(batch.infer_s for batch in batches)
        samples.append(Sample(workload=workload, count=count, transfer_s=transfer_s, compute_s=compute_s))
    return samples


def _other_sizes(size: Size) -> list[Size]:
    scaled = ([max(MIN_SIDE, round(side * scale / _STRIDE) * _STRIDE) for side in size] for scale in _OTHER_SCALES)
    return sorted({(width, height) for width, height in scaled} - {size})


def _image_shape(found: Inspection) -> tuple[int | None, ...]:
    return next(port.shape for port in found.inputs if len(port.shape) == 4)


def _workload(path: Path, found: Inspection, size: Size) -> Workload:
    shape = dict(zip(found.layout, _image_shape(found), strict=True))
    if found.preprocessing and shape["W"] is None:
        # One way of fitting keeps the frame's shape.
        preprocessor = Preprocessor(found.preprocessing.model_copy(update={"size": size}), None)
        size = preprocessor.fit(decode_image(sample_jpeg())).placement.input
    lengths = {"N": shape["N"] or 1, "C": found.channels, "W": size[0], "H": size[1]}
    axes_by_rank = {4: found.layout, 3: "NHW", 2: "NN"}
    inputs = {
        port.name: tuple(known or lengths[axis] for known, axis in zip(port.shape, axes, strict=True))
        for port in found.inputs
        for axes in [axes_by_rank[len(port.shape)]]
    }
    return Workload(operations=count_operations(path, inputs), input_bytes=size[0] * size[1] * found.channels)


def count_operations(path: Path, inputs: Shapes) -> float:
    """Multiplications and additions in convolutions and matrix products, for inputs of the given shapes.

    onnx has no such count. Where shapes cannot be inferred, each weight is taken to be used once at every position of
    the last known feature map. Reading the input counts too, so that the answer is never zero.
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
