"""Builds a catalog model's ONNX file from its published weights.

ResNet (He et al., 2015) has the names of torchvision and timm, and DETR (Carion et al., 2020) those of its repository.
"""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper
from safetensors import SafetensorError
from safetensors.numpy import load_file

from dualplane.inference.files.description import Metadata
from dualplane.schemas.errors import one_line
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Floats

Weights = Mapping[str, Floats]

IMAGES = "images"
"""The name of the input, which has an open batch, height and width."""

# Fixed, so that a newer onnx package writes the same file.
_OPSET = 17
_IR_VERSION = 8
_BATCH_NORM_EPSILON = 1e-5
_CROP_SHARE = 0.95  # What the published weights were evaluated with.
_WIDTH = 256
_HEADS = 8
_LAYERS = 6
_TEMPERATURE = 10_000


class GraphBuilder:
    """Writes an ONNX graph one operation at a time. The same calls always give the same bytes."""

    def __init__(self, name: str) -> None:
        self._model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="dualplane")
        self._model.opset_import.append(helper.make_opsetid("", _OPSET))
        self._graph = self._model.graph
        self._graph.name = name
        self._graph.input.append(_declare(IMAGES, ["batch", 3, "height", "width"]))

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        """Values are passed around by name."""
        name = f"{kind}_{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def floats(self, values: ArrayLike) -> str:
        return self._constant(np.asarray(values, np.float32))

    def ints(self, values: ArrayLike) -> str:
        return self._constant(np.asarray(values, np.int64))

    def finish(self, outputs: Mapping[str, tuple[str, Sequence[int]]], metadata: Metadata) -> onnx.ModelProto:
        """`outputs` maps each public name to its value and its shape for one image."""
        for name, (value, shape) in outputs.items():
            self._graph.node.append(helper.make_node("Identity", [value], [name]))
            self._graph.output.append(_declare(name, ["batch", *shape]))
        helper.set_model_props(self._model, metadata.as_properties())
        return self._model

    def _constant(self, array: np.ndarray) -> str:
        name = f"constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name


def _declare(name: str, shape: Sequence[str | int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def build_classifier(weights: Weights, labels: tuple[str, ...] | None) -> onnx.ModelProto:
    graph = GraphBuilder("resnet")
    pooled = graph.op("GlobalAveragePool", backbone(graph, weights, prefix=""))
    # A convolution sums in the same order at every batch size; a matrix product of one row does not.
    kernel, bias = weights["fc.weight"][:, :, None, None], weights["fc.bias"]
    logits = graph.op("Flatten", graph.op("Conv", pooled, graph.floats(kernel), graph.floats(bias)))
    preprocessing = {"fit": "crop", "crop_share": _CROP_SHARE}
    metadata = Metadata(decoder="classify", labels=labels, preprocessing=preprocessing)
    return graph.finish({"logits": (logits, [len(bias)])}, metadata)


def backbone(graph: GraphBuilder, weights: Weights, prefix: str) -> str:
    """The last feature map, 32 times smaller than the image. The weights' names give the depth."""
    x = graph.op("Relu", _convolve(graph, weights, IMAGES, f"{prefix}conv1", f"{prefix}bn1", stride=2))
    x = graph.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])
    for stage in (1, 2, 3, 4):
        index = 0
        while f"{prefix}layer{stage}.{index}.conv1.weight" in weights:
            stride = 2 if stage > 1 and index == 0 else 1
            x = _block(graph, weights, x, f"{prefix}layer{stage}.{index}", stride)
            index += 1
    return x


def _block(graph: GraphBuilder, weights: Weights, x: str, name: str, stride: int) -> str:
    # Of a bottleneck's three convolutions the middle one shrinks the map; of a basic block's two, the first.
    strides = (1, stride, 1) if f"{name}.conv3.weight" in weights else (stride, 1)
    branch = x
    for number, step in enumerate(strides, start=1):
        branch = _convolve(graph, weights, branch, f"{name}.conv{number}", f"{name}.bn{number}", step)
        if number < len(strides):
            branch = graph.op("Relu", branch)
    if f"{name}.downsample.0.weight" in weights:
        x = _convolve(graph, weights, x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
    return graph.op("Relu", graph.op("Add", branch, x))


def _convolve(graph: GraphBuilder, weights: Weights, x: str, conv: str, norm: str, stride: int) -> str:
    """A convolution with the batch norm that follows it folded in."""
    variance = weights[f"{norm}.running_var"].astype(np.float64)
    gain = weights[f"{norm}.weight"] / np.sqrt(variance + _BATCH_NORM_EPSILON)
    kernel = weights[f"{conv}.weight"] * gain[:, None, None, None]
    bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
    side = kernel.shape[-1]
    geometry = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "pads": [side // 2] * 4}
    return graph.op("Conv", x, graph.floats(kernel), graph.floats(bias), **geometry)


def build_detector(weights: Weights, labels: tuple[str, ...] | None) -> onnx.ModelProto:
    """Frames in a batch have one size and no padding, so the graph needs no attention mask."""
    graph = GraphBuilder("detr")
    layers = _Layers(graph, weights)
    features = graph.op(
        "Conv",
        backbone(graph, weights, prefix="model.backbone.conv_encoder.model."),
        graph.floats(weights["model.input_projection.weight"]),
        graph.floats(weights["model.input_projection.bias"]),
    )
    positions = _positions(graph, features)
    memory = graph.op("Transpose", graph.op("Reshape", features, graph.ints([0, _WIDTH, -1])), perm=[0, 2, 1])
    for index in range(_LAYERS):
        memory = layers.encode(f"model.encoder.layers.{index}", memory, positions)

    embeddings = weights["model.query_position_embeddings.weight"]
    queries, placed_memory = graph.floats(embeddings), graph.op("Add", memory, positions)
    shape = graph.op("Concat", graph.op("Shape", features, end=1), graph.ints(embeddings.shape), axis=0)
    x = graph.op("ConstantOfShape", shape)
    for index in range(_LAYERS):
        x = layers.decode(f"model.decoder.layers.{index}", x, queries, placed_memory, memory)
    x = layers.normalise("model.decoder.layernorm", x)

    logits = layers.linear("class_labels_classifier", x)
    for index in (0, 1):
        x = graph.op("Relu", layers.linear(f"bbox_predictor.layers.{index}", x))
    boxes = graph.op("Sigmoid", layers.linear("bbox_predictor.layers.2", x))
    outputs = {
        "logits": (logits, [len(embeddings), len(weights["class_labels_classifier.bias"])]),
        "pred_boxes": (boxes, [len(embeddings), 4]),
    }
    preprocessing = {"fit": "short_side", "size": 320}
    return graph.finish(outputs, Metadata(decoder="detr", labels=labels or "coco", preprocessing=preprocessing))


def _positions(graph: GraphBuilder, features: str) -> str:
    """[cells, width]: waves over each cell's row in the first half, and over its column in the second."""
    half = _WIDTH // 2
    frequencies = [_TEMPERATURE ** (-2 * (index // 2) / half) for index in range(half)]
    silent = [0.0] * half
    by_row = graph.op("Mul", _angles(graph, features, 2, [-1, 1, 1]), graph.floats(frequencies + silent))
    by_column = graph.op("Mul", _angles(graph, features, 3, [1, -1, 1]), graph.floats(silent + frequencies))
    # Sines and cosines alternate, and a cosine is a sine a quarter turn ahead.
    phases = graph.floats(np.tile([0, math.pi / 2], half))
    waves = graph.op("Sin", graph.op("Add", graph.op("Add", by_row, by_column), phases))
    return graph.op("Reshape", waves, graph.ints([-1, _WIDTH]))


def _angles(graph: GraphBuilder, features: str, axis: int, shape: list[int]) -> str:
    """1/n to n/n of a turn, for the n cells along an axis."""
    count = graph.op("Cast", graph.op("Gather", graph.op("Shape", features), graph.ints(axis)), to=TensorProto.FLOAT)
    one = graph.floats(1)
    steps = graph.op("Range", one, graph.op("Add", count, one), one)
    angles = graph.op("Mul", graph.op("Div", steps, count), graph.floats(2 * math.pi))
    return graph.op("Reshape", angles, graph.ints(shape))


class _Layers:
    """The transformer's parts. Positions are added to queries and keys, never to values."""

    def __init__(self, graph: GraphBuilder, weights: Weights) -> None:
        self._graph = graph
        self._weights = weights

    def encode(self, name: str, x: str, positions: str) -> str:
        placed = self._graph.op("Add", x, positions)
        return self._feed_forward(name, self._attend(f"{name}.self_attn", x, placed, placed, x))

    def decode(self, name: str, x: str, queries: str, placed_memory: str, memory: str) -> str:
        placed = self._graph.op("Add", x, queries)
        x = self._attend(f"{name}.self_attn", x, placed, placed, x)
        x = self._attend(f"{name}.encoder_attn", x, self._graph.op("Add", x, queries), placed_memory, memory)
        return self._feed_forward(name, x)

    def linear(self, name: str, x: str) -> str:
        graph = self._graph
        product = graph.op("MatMul", x, graph.floats(self._weights[f"{name}.weight"].T))
        return graph.op("Add", product, graph.floats(self._weights[f"{name}.bias"]))

    def normalise(self, name: str, x: str) -> str:
        gain, bias = (self._graph.floats(self._weights[f"{name}.{part}"]) for part in ("weight", "bias"))
        return self._graph.op("LayerNormalization", x, gain, bias, epsilon=1e-5)

    def _attend(self, name: str, residual: str, query: str, key: str, value: str) -> str:
        graph = self._graph
        query = self._heads(f"{name}.q_proj", query, order=[0, 2, 1, 3])
        key = self._heads(f"{name}.k_proj", key, order=[0, 2, 3, 1])
        value = self._heads(f"{name}.v_proj", value, order=[0, 2, 1, 3])
        affinity = graph.op("Mul", graph.op("MatMul", query, key), graph.floats(math.sqrt(_HEADS / _WIDTH)))
        mixed = graph.op("MatMul", graph.op("Softmax", affinity, axis=-1), value)
        joined = graph.op("Reshape", graph.op("Transpose", mixed, perm=[0, 2, 1, 3]), graph.ints([0, 0, _WIDTH]))
        return self.normalise(f"{name}_layer_norm", graph.op("Add", residual, self.linear(f"{name}.out_proj", joined)))

    def _heads(self, name: str, x: str, order: list[int]) -> str:
        split = self._graph.op("Reshape", self.linear(name, x), self._graph.ints([0, 0, _HEADS, _WIDTH // _HEADS]))
        return self._graph.op("Transpose", split, perm=order)

    def _feed_forward(self, name: str, x: str) -> str:
        change = self.linear(f"{name}.fc2", self._graph.op("Relu", self.linear(f"{name}.fc1", x)))
        return self.normalise(f"{name}.final_layer_norm", self._graph.op("Add", x, change))


def convert(name: str, weights: Path, class_names: Path | None) -> bytes:
    labels = None if class_names is None else _read_class_names(class_names)
    build = {"detr-resnet-50": build_detector, "resnet-18": build_classifier}[name]
    try:
        model = build(load_file(weights), labels)
    except (SafetensorError, KeyError) as error:
        raise _damaged(weights, error) from None
    return bytes(model.SerializeToString(deterministic=True))


def _read_class_names(config: Path) -> tuple[str, ...]:
    """ImageNet lists synonyms, as in "tabby, tabby cat". The first one is the label."""
    try:
        names = json.loads(config.read_bytes())["id2label"]
        return tuple(names[str(index)].partition(",")[0] for index in range(len(names)))
    except (ValueError, KeyError) as error:
        raise _damaged(config, error) from None


def _damaged(download: Path, error: Exception) -> ModelError:
    return ModelError(f"the download {download.resolve()} is damaged ({one_line(error)}); delete it and try again")
