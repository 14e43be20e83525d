"""Rewrites a graph to take RGB pixels as they are decoded, uint8 and NHWC, and to normalise them itself."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from dualplane.inference.files.description import Signature
from dualplane.inference.files.onnx_file import default_opset, read_onnx_file
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Preprocessing

_PIXELS = "dualplane.pixels"
_FIRST_OPSET_THAT_BROADCASTS = 7
_MOST_CHANNELS = 3


def fold_normalisation(path: Path, signature: Signature, preprocessing: Preprocessing) -> bytes:
    """Raises `ModelError` for a graph that cannot be rewritten. One channel is still given as the brightness."""
    model = read_onnx_file(path)
    is_thin = signature.fixed_size is not None and signature.fixed_size[1] <= _MOST_CHANNELS  # Would pass for NCHW.
    if signature.image.type == "uint8" or is_thin or default_opset(model) < _FIRST_OPSET_THAT_BROADCASTS:
        raise ModelError(f"{path.name} cannot normalise its own input; run it as it is")
    [image] = [each for each in model.graph.input if each.name == signature.image.name]
    nodes = _normalising_nodes(signature, preprocessing, image.type.tensor_type.elem_type)
    for at, node in enumerate(nodes):
        model.graph.node.insert(at, node)
    image.CopyFrom(_pixels_input(image, signature))
    return bytes(model.SerializeToString())


def _normalising_nodes(signature: Signature, preprocessing: Preprocessing, kind: int) -> list[onnx.NodeProto]:
    """They end in the name of the old input, so that the rest of the graph stays as it is."""
    nodes: list[onnx.NodeProto] = []

    def then(operator: str, operand: np.ndarray | None = None, **attributes: Any) -> None:
        name = f"{_PIXELS}.{len(nodes)}"
        inputs = [nodes[-1].output[0] if nodes else _PIXELS]
        if operand is not None:
            inputs.append(f"{name}.operand")
            nodes.append(helper.make_node("Constant", [], inputs[1:], value=numpy_helper.from_array(operand)))
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))

    then("Cast", to=TensorProto.FLOAT)  # First, because TensorRT can do nothing else with uint8.
    shape = [-1]
    if signature.layout == "NCHW":
        then("Transpose", perm=[0, 3, 1, 2])
        shape = [-1, 1, 1]
    if preprocessing.colour == "bgr" and signature.channels == 3:
        then("Gather", np.array([2, 1, 0], np.int64), axis=signature.layout.index("C"))
    mean, std = (np.array(each, np.float32).reshape(shape) for each in preprocessing.scaling(signature.channels))
    if mean.any():
        then("Sub", mean)
    if (std != 1).any():
        then("Div", std)
    if kind != TensorProto.FLOAT:
        then("Cast", to=kind)
    nodes[-1].output[0] = signature.image.name
    return nodes


def _pixels_input(image: onnx.ValueInfoProto, signature: Signature) -> onnx.ValueInfoProto:
    """Open dimensions keep their names, which tie them to the outputs' and the other inputs'."""
    old = dict(zip(signature.layout, image.type.tensor_type.shape.dim, strict=False))
    sides = [old[axis].dim_value if old[axis].dim_value > 0 else old[axis].dim_param or None for axis in "NHW"]
    return helper.make_tensor_value_info(_PIXELS, TensorProto.UINT8, [*sides, signature.channels])
