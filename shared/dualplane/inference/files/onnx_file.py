"""Checks that a file is one whole ONNX model, before it is handed to the workers."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from dualplane.schemas.limits import MAX_MODEL_BYTES, MIB
from dualplane.vision.errors import ModelError

_GIT_LFS_POINTER = b"version https://git-lfs"


def check_onnx_file(path: Path) -> None:
    model = read_onnx_file(path)
    bodies = [function.node for function in model.functions]
    tensors = [*_graph_tensors(model.graph), *(tensor for nodes in bodies for tensor in _node_tensors(nodes))]
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in tensors):
        raise ModelError(
            f"{path.name} keeps its weights in other files, and a model must be one file; "
            f"join them with onnx.save(onnx.load({path.name!r}), 'whole.onnx')"
        )


def default_opset(model: onnx.ModelProto) -> int:
    """The version of the standard operators, or 0 if the model uses none."""
    return next((int(each.version) for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)


def read_onnx_file(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size > MAX_MODEL_BYTES:
            raise ModelError(f"{path.name} is over {MAX_MODEL_BYTES // MIB} MiB; use a smaller ONNX model")
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path} ({error.strerror}); check its permissions") from None
    if data.startswith(_GIT_LFS_POINTER):
        raise ModelError(f"{path.name} is only a Git LFS pointer; fetch the model with `git lfs pull`")
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model = None
    if model is None or not model.graph.output or not model.opset_import:
        raise ModelError(f"{path.name} is not an ONNX model, or is cut off; download or export it again")
    return model


def _graph_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _node_tensors(graph.node)


def _node_tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors, attribute.sparse_tensor.values)
        for graph in (attribute.g, *attribute.graphs):
            yield from _graph_tensors(graph)
