"""Gathers frames into batches, resizing each straight into its place."""

from collections.abc import Iterator

import numpy as np

from dualplane.media.images.codec import Picture, Pixels, Size
from dualplane.vision.preprocessing import Fitted, Placement, Preprocessor


class BatchBuffer:
    """The frames for one run of the model."""

    def __init__(self, size: Size, capacity: int) -> None:
        self.places: Pixels = np.empty((capacity, size[1], size[0], 3), np.uint8)
        self.positions: list[int] = []
        self.placements: list[Placement] = []

    @property
    def pixels(self) -> Pixels:
        return self.places[: len(self.positions)]


class BatchBuffers:
    """One size to a tray, because padding frames to a common size would let them affect each other's results."""

    def __init__(self, preprocessor: Preprocessor, frames: int, max_batch: int) -> None:
        self._preprocessor, self._frames, self._max_batch = preprocessor, frames, max_batch
        self._all: list[BatchBuffer] = []
        self._newest: dict[Size, BatchBuffer] = {}

    def add(self, position: int, picture: Picture | Fitted) -> None:
        """Positions rise, and stay below the number of frames."""
        size = picture.placement.input if isinstance(picture, Fitted) else self._preprocessor.input_size(picture.frame)
        tray = self._newest.get(size)
        if tray is None or len(tray.positions) == self._max_batch:
            tray = self._newest[size] = BatchBuffer(size, min(self._max_batch, self._frames - position))
            self._all.append(tray)
        place = tray.places[len(tray.positions)]
        if isinstance(picture, Fitted):
            place[:] = picture.pixels
            tray.placements.append(picture.placement)
        else:
            tray.placements.append(self._preprocessor.fit_into(picture, place))
        tray.positions.append(position)

    def __iter__(self) -> Iterator[BatchBuffer]:
        return iter(self._all)
