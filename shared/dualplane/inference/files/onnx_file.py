"""Reads an ONNX file, and joins it with its external data, since workers fetch a model as one file."""

import functools
import math
import posixpath
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from dualplane.schemas.limits import MAX_MODEL_BYTES, MIB
from dualplane.vision.errors import ModelError

_GIT_LFS_POINTER = b"version https://git-lfs"
_MAX_POINTER_BYTES = 1024


class _Extent(NamedTuple):
    """Where a tensor's bytes are. Without a `length`, they run to the end of the file."""

    location: str
    offset: int
    length: int | None


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    bodies = [function.node for function in model.functions]
    tensors = [*_graph_tensors(model.graph), *(tensor for nodes in bodies for tensor in _node_tensors(nodes))]
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]


def joined_with_weights(path: Path, find: Callable[[str], Path]) -> bytes | None:
    """The model as one file, or None if it is that already. `find` gives the data file for a relative location."""
    model = read_onnx_file(path)
    if not (tensors := external_tensors(model)):
        return None
    extents = [_extent(path, tensor) for tensor in tensors]
    room = MAX_MODEL_BYTES - path.stat().st_size
    if sum(each.length or 0 for each in extents) >= room:  # Before anything is downloaded.
        raise _too_large(path)
    find = functools.cache(find)
    for tensor, extent in zip(tensors, extents, strict=True):
        tensor.raw_data = data = _read_extent(path, find(extent.location), extent, room)
        room -= len(data)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    joined: bytes = model.SerializeToString()
    return joined


def data_file_beside(path: Path, location: str) -> Path:
    """A link may lead only to the folder of the model's own link, as in the Hugging Face hub's cache."""
    folders = (path.parent.resolve(), path.resolve().parent)
    try:
        found = next((each.resolve() for folder in folders if (each := folder / location).is_file()), None)
    except OSError as error:
        raise ModelError(f"cannot read {path.parent / location} ({error.strerror}); check its permissions") from None
    if found is None:
        raise ModelError(
            f"{path.name} keeps weights in {location}, but there is no file {path.parent / location}; "
            "copy it there under that name, from where the model was exported"
        )
    if not any(found.is_relative_to(folder) for folder in folders):
        raise ModelError(
            f"{path.name} keeps weights in {location}, which is a link that leads outside the model's folder; "
            "copy the file itself there"
        )
    return found


def _extent(path: Path, tensor: onnx.TensorProto) -> _Extent:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    written, offset, length = entries.get("location"), entries.get("offset") or "0", entries.get("length")
    is_named = isinstance(written, str) and written and written.isprintable()
    if not written or not is_named or not f"{offset}{length or ''}".isdecimal():
        raise ModelError(f"{path.name} does not say where its weights {tensor.name!r} are; export it again")
    location = posixpath.normpath(written.replace("\\", "/"))
    if PureWindowsPath(location).anchor or location.split("/")[0] == "..":
        raise ModelError(
            f"{path.name} keeps weights in {written}, which is outside the model's folder; "
            "export it again with its data beside it"
        )
    # ONNX Runtime takes a length of 0 for none.
    return _Extent(location, int(offset), int(length or 0) or _length_by_shape(tensor))


def _length_by_shape(tensor: onnx.TensorProto) -> int | None:
    """None for the types that NumPy lacks, of which some take less than a byte."""
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        return None
    kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return abs(math.prod(tensor.dims)) * int(kind.itemsize) if kind.isbuiltin == 1 else None


def _read_extent(path: Path, data_file: Path, extent: _Extent, room: int) -> bytes:
    try:
        with data_file.open("rb") as file:
            size = data_file.stat().st_size
            length = max(size - extent.offset, 0) if extent.length is None else extent.length
            if size <= _MAX_POINTER_BYTES and file.read().startswith(_GIT_LFS_POINTER):
                raise ModelError(f"{extent.location} is only a Git LFS pointer; fetch the weights with `git lfs pull`")
            if extent.offset + length > size:
                raise ModelError(
                    f"{extent.location} is cut off, or holds another model's weights than those of {path.name}; "
                    "copy or export both again"
                )
            if length >= room:
                raise _too_large(path)
            file.seek(extent.offset)
            return file.read(length)
    except OSError as error:
        raise ModelError(f"cannot read {data_file} ({error.strerror}); check its permissions") from None


def _too_large(path: Path) -> ModelError:
    return ModelError(f"{path.name} is over {MAX_MODEL_BYTES // MIB} MiB with its weights; use a smaller ONNX model")


def default_opset(model: onnx.ModelProto) -> int:
    """The version of the standard operators, or 0 if the model uses none."""
    return next((int(each.version) for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)


def read_onnx_file(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size > MAX_MODEL_BYTES:
            raise _too_large(path)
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
        yield from (attribute.t, *attribute.tensors)
        for sparse in (attribute.sparse_tensor, *attribute.sparse_tensors):
            yield from (sparse.values, sparse.indices)
        for graph in (attribute.g, *attribute.graphs):
            yield from _graph_tensors(graph)
