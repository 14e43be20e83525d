"""A loaded model: encoded images in, predictions out."""

import functools
import logging
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dualplane.inference.devices import Device
from dualplane.inference.loading import check_finite, load
from dualplane.inference.sessions.batch_buffer import BatchBuffers
from dualplane.inference.sessions.memory import release_unused_memory
from dualplane.media.errors import BadFrame, DecodingDeferred
from dualplane.media.images.codec import ANY_SIZE, Box, PixelBudget, decode_scaled, encode_jpeg, resize
from dualplane.media.images.headers import FULL_HD_PIXELS
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.wire.results import Classification
from dualplane.vision.decoders.base import Prediction, Reporting
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import ResizedImage

__all__ = ["Batch", "Box", "Model", "Prediction"]

log = logging.getLogger(__name__)

ORDINARY_DECODE_S = 0.003
"""What a full HD JPEG takes. Up to this, decoding counts as the model's cost, and beyond it as the stream's."""

_HURRIED = PixelBudget(other=FULL_HD_PIXELS)
_WARM_UP_RUNS = 7
_WARM_UP_BUDGET_S = 0.5


@dataclass(frozen=True)
class Batch:
    items: list[Prediction | BadFrame]
    """One for each image, in order."""
    decode_s: float
    """Decoding and resizing, for all the images together."""
    infer_s: float
    """Normalising, running the model and reading its output, for all the images together."""
    each_decode_s: Sequence[float]
    """Each image's part of `decode_s`."""

    @property
    def model_s(self) -> float:
        """What the images that reached the model would have taken, had they been ordinary ones."""
        timed = zip(self.each_decode_s, self.items, strict=True)
        return self.infer_s + sum(min(s, ORDINARY_DECODE_S) for s, item in timed if not isinstance(item, BadFrame))

    @property
    def inferred(self) -> int:
        return sum(not isinstance(item, BadFrame) for item in self.items)


class Model:
    """Loading blocks, and tries the model a few times. Afterwards any number of threads may use it at a time."""

    def __init__(self, path: Path, options: ModelOptions, device: Device, *, threads: int = 1) -> None:
        self._session, found = load(path, options, device, threads)
        release_unused_memory()  # Loading makes two passing copies of the weights.
        if found.batch_fault:
            log.warning("%s runs on one image at a time: %s", path.name, found.batch_fault)
        self.preprocessor, self._reading, self._reporting = found.preprocessor, found.reading, found.reporting

        self.decoder_name: str = found.decoder_name
        self.labels: tuple[str, ...] = tuple(found.reporting.labels)
        self.max_batch: int = found.max_batch
        """The most images in one run of the model. `predict` splits a longer list."""

    def predict(
        self,
        images: Sequence[bytes | ResizedImage],
        *,
        min_score: float | None = None,
        extra_decode_s: float = math.inf,
    ) -> Batch:
        """A `min_score` below the model's threshold adds weaker detections after the usual ones, which stay as is.

        Once decoding has taken `extra_decode_s` more than ordinary images do, the rest are `DecodingDeferred`. With
        such a limit, a large image that is no common JPEG is a `SlowImage`.
        """
        reporting = self._reporting
        if min_score is not None and min_score < reporting.threshold:
            reporting = replace(reporting, threshold=min_score)
        started_s = time.perf_counter()
        items: dict[int, Prediction | BadFrame] = {}
        buffers = BatchBuffers(self.preprocessor, len(images), self.max_batch)
        budget, each_s = ANY_SIZE if extra_decode_s == math.inf else _HURRIED, [0.0] * len(images)
        for position, image in enumerate(images):
            if extra_decode_s < 0:
                items[position] = DecodingDeferred("the images before it took too long")
                continue
            since_s = time.perf_counter()
            try:
                ready = (
                    image
                    if isinstance(image, ResizedImage)
                    else decode_scaled(image, self.preprocessor.max_shrink, budget)
                )
                buffers.add(position, ready)
            except BadFrame as error:
                items[position] = error.with_traceback(None)
            each_s[position] = time.perf_counter() - since_s
            extra_decode_s -= max(each_s[position] - ORDINARY_DECODE_S, 0.0)
        decoded_s = time.perf_counter()
        items.update(self._infer(buffers, reporting))
        in_order = [items[position] for position in range(len(images))]
        return Batch(in_order, decoded_s - started_s, time.perf_counter() - decoded_s, each_s)

    def classify_crops(self, image: bytes, boxes: Sequence[Box]) -> list[list[Classification]]:
        """The classes of each box, in order; none for a box that misses the frame. May raise `BadFrame`."""
        return self.classify_fitted(self.preprocessor.fit_crops(image, boxes) if boxes else [])

    def classify_fitted(self, crops: Sequence[ResizedImage | None]) -> list[list[Classification]]:
        if self.decoder_name != "classify":
            raise ModelError(
                f"a second stage needs a classifier, but this model's decoder is {self.decoder_name}; use another model"
            )
        buffers = BatchBuffers(self.preprocessor, len(crops), self.max_batch)
        for position, crop in enumerate(crops):
            if crop:
                buffers.add(position, crop)
        found = self._infer(buffers, self._reporting)
        return [found[position].classes if position in found else [] for position in range(len(crops))]

    def warm_up(self) -> float:
        """Runs each batch size that needs it. Returns the median seconds for one frame, decoding included."""
        for size in self._session.batch_sizes:
            self.predict([_synthetic_jpeg()] * min(size, self.max_batch))
        times_s: list[float] = []
        # The first run allocates memory and chooses kernels, so it is not counted.
        while len(times_s) < 2 or (len(times_s) <= _WARM_UP_RUNS and sum(times_s[1:]) < _WARM_UP_BUDGET_S):
            batch = self.predict([_synthetic_jpeg()])
            times_s.append(batch.decode_s + batch.infer_s)
        return statistics.median(times_s[1:])

    def _infer(self, buffers: BatchBuffers, reporting: Reporting) -> dict[int, Prediction]:
        predictions: dict[int, Prediction] = {}
        for buffer in buffers:
            tensors = self._session.run_whole(self.preprocessor.normalise(buffer.pixels))
            check_finite(tensors)
            try:
                found = self._reading.decode_all(tensors, buffer.placements, reporting)
            except (IndexError, ValueError):
                raise ModelError(
                    "the model's output changes shape with the image; export it without post-processing"
                ) from None
            predictions.update(zip(buffer.positions, found, strict=True))
        return predictions


@functools.cache
def _synthetic_jpeg() -> bytes:
    """Soft blotches that take about as long to decode as a camera's sub-stream."""
    return encode_jpeg(resize(np.random.default_rng(0).integers(0, 256, (18, 32, 3), np.uint8), 640, 360), 80)
