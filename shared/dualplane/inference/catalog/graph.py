"""Writes an ONNX graph one operation at a time. The same calls always give the same bytes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from dualplane.inference.files.metadata import Metadata
from dualplane.vision.preprocessing import Floats

Weights = Mapping[str, Floats]

IMAGES = "images"
"""The name of the input, which has an open batch, height and width."""

# Fixed, so that a newer onnx package writes the same file.
_OPSET = 17
_IR_VERSION = 8


class GraphBuilder:
    """Values are passed around by name."""

    def __init__(self, name: str) -> None:
        self._model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="dualplane")
        self._model.opset_import.append(helper.make_opsetid("", _OPSET))
        self._graph = self._model.graph
        self._graph.name = name
        self._graph.input.append(_declare(IMAGES, ["batch", 3, "height", "width"]))

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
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
