"""Three kinds of work that divide into units, each run by ONNX Runtime and checked against something else."""

import functools
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import scipy.sparse
from onnx import TensorProto, helper, numpy_helper

from dualplane.inference.devices import Device
from dualplane.inference.model import Model
from dualplane.inference.sessions.session import Backend
from dualplane.schemas.records.profiles import Workload
from dualplane.schemas.site.models import ModelOptions

_BLOCK_CELLS = 1 << 16


class Job(Protocol):
    units: int
    most: int
    """The largest chunk."""
    workload: Workload

    def run(self, device: Device, first: int, count: int) -> float:
        """Does these units, and returns the share of the time that went into moving data."""

    def forget(self) -> None:
        """Wipes the answer."""

    def is_right(self) -> bool: ...


class Inference:
    """A unit is a JPEG frame."""

    def __init__(self, path: Path, side: int, images: Sequence[bytes], frames: int, devices: Sequence[Device]) -> None:
        self._models = {device: _model(path, side, device) for device in devices}
        self._images = [images[n % len(images)] for n in range(frames)]
        self.units, self.most = frames, self._models[devices[0]].max_batch
        self.workload = Workload(operations=3.6e9 * (side / 224) ** 2, input_bytes=3 * side**2)
        self.forget()

    def run(self, device: Device, first: int, count: int) -> float:
        batch = self._models[device].predict(self._images[first : first + count])
        self._labels[first : first + count] = [item.classes[0].label for item in batch.items]
        return batch.decode_s / (batch.decode_s + batch.infer_s)

    def forget(self) -> None:
        self._labels = [None] * self.units

    def is_right(self) -> bool:
        model = list(self._models.values())[-1]
        return self._labels == [model.predict([image]).items[0].classes[0].label for image in self._images]


class _Rows:
    """A graph that gives some rows of the answer."""

    def __init__(self, folder: Path, graph, devices: Sequence[Device], shape: tuple[int, ...]) -> None:
        path = folder / f"{graph.name}.onnx"
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
        path.write_bytes(model.SerializeToString())
        self._backends = {device: Backend(path, device, threads=1) for device in devices}
        self.answer = np.zeros(shape, np.float32)
        self.units = self.most = shape[0]

    def _compute(self, device: Device, feeds: dict[str, np.ndarray], place: slice | np.ndarray) -> float:
        started_s = time.perf_counter()
        [rows] = self._backends[device].run(feeds)
        computed_s = time.perf_counter()
        self.answer[place] = rows
        ended_s = time.perf_counter()
        return (ended_s - computed_s) / (ended_s - started_s)

    def forget(self) -> None:
        self.answer.fill(np.nan)


class Stencil(_Rows):
    """One Jacobi sweep of a square grid. A unit is a row."""

    def __init__(self, folder: Path, side: int, devices: Sequence[Device]) -> None:
        # The loop over blocks is in the graph: in Python, a throttled thread would be stopped holding the GIL.
        neighbours = {"north": (0, 1), "south": (2, 1), "west": (1, 0), "east": (1, 2)}
        block = helper.make_graph(
            [
                *(
                    node
                    for name in neighbours
                    for node in (
                        helper.make_node("Add", ["corner", f"to_{name}"], [f"{name}_from"]),
                        helper.make_node("Add", [f"{name}_from", "extent"], [f"{name}_to"]),
                        helper.make_node("Slice", ["slab", f"{name}_from", f"{name}_to"], [name]),
                    )
                ),
                helper.make_node("Mean", list(neighbours), ["swept"]),
            ],
            "block",
            [_integers("corner", 1)],
            [_floats("swept", 2)],
            [numpy_helper.from_array(np.array(step), f"to_{name}") for name, step in neighbours.items()],
        )
        graph = helper.make_graph(
            [helper.make_node("Scan", ["corners"], ["blocks"], body=block, num_scan_inputs=1)],
            "stencil",
            [_floats("slab", 2), _integers("corners", 2), _integers("extent", 1)],
            [_floats("blocks", 3)],
        )
        super().__init__(folder, graph, devices, (side, side))
        self._grid = np.random.default_rng(0).random((side + 2, side + 2), np.float32)
        self.workload = Workload(operations=4 * side, input_bytes=4 * side)

    def run(self, device: Device, first: int, count: int) -> float:
        """A CPU sweeps in blocks that fit its cache. The last may overlap the one before it."""
        blocks = math.ceil(count * self.units / _BLOCK_CELLS) if device.kind == "cpu" else 1
        height = math.ceil(count / blocks)
        tops = np.minimum(np.arange(0, count, height), count - height)
        corners, slab = np.stack([tops, 0 * tops], axis=1), self._grid[first : first + count + 2]
        return self._compute(
            device,
            {"slab": slab, "corners": corners, "extent": np.array([height, self.units])},
            (first + tops[:, np.newaxis] + np.arange(height)),
        )

    def is_right(self) -> bool:
        grid = self._grid
        swept = (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]) / 4
        return np.allclose(self.answer, swept, atol=1e-3)


class SparseProduct(_Rows):
    """A sparse matrix, with as many entries in each row, times a vector. A unit is a row."""

    _COLUMNS = 100_000

    def __init__(self, folder: Path, rows: int, entries: int, devices: Sequence[Device]) -> None:
        graph = helper.make_graph(
            [
                helper.make_node("Gather", ["vector", "columns"], ["picked"]),
                helper.make_node("Mul", ["picked", "values"], ["products"]),
                helper.make_node("ReduceSum", ["products", "axes"], ["rows"], keepdims=0),
            ],
            "sparse",
            [
                _floats("values", 2),
                helper.make_tensor_value_info("columns", TensorProto.INT32, [None, None]),
                _floats("vector", 1),
            ],
            [_floats("rows", 1)],
            [numpy_helper.from_array(np.array([1]), "axes")],
        )
        super().__init__(folder, graph, devices, (rows,))
        rng = np.random.default_rng(0)
        self._values = rng.random((rows, entries), np.float32)
        self._columns = rng.integers(0, self._COLUMNS, (rows, entries), np.int32)
        self._vector = rng.random(self._COLUMNS, np.float32)
        self.workload = Workload(operations=2 * entries, input_bytes=8 * entries)

    def run(self, device: Device, first: int, count: int) -> float:
        part = slice(first, first + count)
        feeds = {"values": self._values[part], "columns": self._columns[part], "vector": self._vector}
        return self._compute(device, feeds, part)

    def is_right(self) -> bool:
        starts = np.arange(0, self._values.size + 1, self._values.shape[1])
        matrix = scipy.sparse.csr_array(
            (self._values.ravel(), self._columns.ravel(), starts), shape=(self.units, self._COLUMNS)
        )
        return np.allclose(self.answer, matrix @ self._vector, rtol=1e-4)


@functools.cache
def _model(path: Path, side: int, device: Device) -> Model:
    return Model(path, ModelOptions(size=side), device)


def _floats(name: str, rank: int):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * rank)


def _integers(name: str, rank: int):
    return helper.make_tensor_value_info(name, TensorProto.INT64, [None] * rank)
