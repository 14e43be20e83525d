"""Feeds a batch of images to a model in the form that its graph asks for, and parts the answers."""

from pathlib import Path
from typing import Any

import numpy as np

from dualplane.inference.devices import Device
from dualplane.inference.files.signature import read_signature
from dualplane.inference.sessions.backend import Backend
from dualplane.media.images.codec import Pixels
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Floats


class Session:
    def __init__(
        self, path: Path, device: Device, threads: int, *, graph: bytes | None = None, fp16: bool = False
    ) -> None:
        self._backend = Backend(path, device, threads, graph=graph, fp16=fp16)
        self.properties = self._backend.properties
        self.signature = read_signature(self._backend.inputs, self._backend.outputs)
        self.limit_batches(1)

    def limit_batches(self, most: int) -> None:
        fixed = self.signature.fixed_batch
        self.batch_sizes = [fixed] if fixed else self._backend.batch_sizes(most)
        """A batch is filled up with copies to the next of these. Empty if any size will do."""

    def run(self, batch: Floats | Pixels) -> list[list[Floats]]:
        """From an NCHW batch to each image's row of the outputs."""
        tensors = self.run_whole(batch)
        return [[tensor[row, ...] for tensor in tensors] for row in range(len(batch))]

    def run_whole(self, batch: Floats | Pixels) -> list[Floats]:
        """From an NCHW batch to the outputs, each with a row for each image. Safe to call from several threads."""
        feeds = self.feeds(batch)
        rows = len(feeds[self.signature.image.name])
        return [_with_rows(output, rows)[: len(batch)] for output in self._backend.run(feeds)]

    def feeds(self, batch: Floats | Pixels) -> dict[str, Any]:
        count = next((size for size in self.batch_sizes if size >= len(batch)), len(batch))
        if count > len(batch):
            batch = _filled_up(batch, count)
        height, width = batch.shape[2:]
        image = self.signature.image
        laid_out = batch.transpose(0, 2, 3, 1) if self.signature.layout == "NHWC" else batch
        feeds: dict[str, Any] = {image.name: np.ascontiguousarray(laid_out, image.type)}
        if mask := self.signature.mask:
            feeds[mask.name] = np.ones((count, mask.shape[1] or height, mask.shape[2] or width), mask.type)
        if sizes := self.signature.sizes:
            # The input's own size, so that boxes come in its pixels like any other model's.
            feeds[sizes.name] = np.array([(width, height)] * count, sizes.type)
        return feeds


def _filled_up(batch: Any, size: int) -> Any:
    filled = np.empty_like(batch, shape=(size, *batch.shape[1:]))  # Keeps a view's order in memory.
    filled[: len(batch)], filled[len(batch) :] = batch, batch[-1]
    return filled


def _with_rows(output: object, rows: int) -> Floats:
    if not isinstance(output, np.ndarray) or output.dtype.kind not in "fiub":
        raise ModelError("the model's outputs are not all tensors of numbers; export it without post-processing")
    values = output.astype(np.float32, copy=False)
    if values.shape[:1] == (rows,):
        return values
    if rows == 1:
        return values[np.newaxis]  # The export has squeezed the batch dimension away.
    raise ModelError("the model's outputs do not have a row for each image; export it with a fixed batch of 1")
