"""DETR (Carion et al., 2020), from weights under the names that its hub repository uses.

Frames in a batch have one size and no padding, so the graph needs no attention mask.
"""

import math

import numpy as np
import onnx
from onnx import TensorProto

from dualplane.inference.catalog.graph import GraphBuilder, Weights
from dualplane.inference.catalog.resnet import backbone
from dualplane.inference.files.metadata import Metadata

_WIDTH = 256
_HEADS = 8
_LAYERS = 6
_TEMPERATURE = 10_000


def build_detector(weights: Weights, labels: tuple[str, ...] | None) -> onnx.ModelProto:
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
