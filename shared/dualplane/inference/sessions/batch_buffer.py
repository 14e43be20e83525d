"""Gathers frames into batches, resizing each straight into its place."""

from collections.abc import Iterator

import numpy as np

from dualplane.media.images.codec import DecodedImage, Pixels, Size
from dualplane.vision.preprocessing import Placement, Preprocessor, ResizedImage


class BatchBuffer:
    """The frames for one run of the model."""

    def __init__(self, size: Size, capacity: int) -> None:
        self.rows: Pixels = np.empty((capacity, size[1], size[0], 3), np.uint8)
        self.positions: list[int] = []
        self.placements: list[Placement] = []

    @property
    def pixels(self) -> Pixels:
        return self.rows[: len(self.positions)]


class BatchBuffers:
    """Sorts frames into buffers by size, because padding them to a common one would let them affect each other."""

    def __init__(self, preprocessor: Preprocessor, frames: int, max_batch: int) -> None:
        self._preprocessor, self._frames, self._max_batch = preprocessor, frames, max_batch
        self._all: list[BatchBuffer] = []
        self._newest: dict[Size, BatchBuffer] = {}

    def add(self, position: int, image: DecodedImage | ResizedImage) -> None:
        """Positions rise, and stay below the number of frames."""
        size = image.placement.input if isinstance(image, ResizedImage) else self._preprocessor.input_size(image.frame)
        buffer = self._newest.get(size)
        if buffer is None or len(buffer.positions) == self._max_batch:
            buffer = self._newest[size] = BatchBuffer(size, min(self._max_batch, self._frames - position))
            self._all.append(buffer)
        row = buffer.rows[len(buffer.positions)]
        if isinstance(image, ResizedImage):
            row[:] = image.pixels
            buffer.placements.append(image.placement)
        else:
            buffer.placements.append(self._preprocessor.fit_into(image, row))
        buffer.positions.append(position)

    def __iter__(self) -> Iterator[BatchBuffer]:
        return iter(self._all)
