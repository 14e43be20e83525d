"""A loaded model: encoded images in, predictions out."""

import copy
import functools
import logging
import math
import statistics
import time
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from dualplane.inference.devices import Device
from dualplane.inference.loading import check_finite, load
from dualplane.inference.sessions.batch_buffer import BatchBuffers
from dualplane.inference.sessions.memory import release_unused_memory
from dualplane.media.errors import BadFrame, DecodingDeferred
from dualplane.media.images.codec import ANY_SIZE, DecodedImage, PixelBudget, decode_scaled, encode_jpeg, resize
from dualplane.media.images.headers import FULL_HD_PIXELS
from dualplane.schemas.limits import MIB
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.decoders.base import Prediction
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Floats, ResizedImage

__all__ = ["Batch", "DecodedBatch", "Model", "Prediction"]

log = logging.getLogger(__name__)

ORDINARY_DECODE_S = 0.003
"""What a full HD JPEG takes. Up to this, decoding counts as the model's cost, and beyond it as the stream's."""
MAX_KEPT_BYTES = 64 * MIB
"""Ten full HD frames. The last image that a batch takes may overshoot it."""

_HURRIED = PixelBudget(other=FULL_HD_PIXELS)
_WARM_UP_RUNS = 7
_WARM_UP_BUDGET_S = 0.5


@dataclass(frozen=True)
class DecodedBatch:
    """Images that have been decoded and resized for a model. Its dicts go by an image's position."""

    buffers: BatchBuffers
    each_s: list[float]
    """What each image took."""
    errors: dict[int, BadFrame] = field(default_factory=dict)
    kept: dict[int, DecodedImage] = field(default_factory=dict)
    """The pixels that were asked for, at full size."""


@dataclass(frozen=True)
class Batch:
    """A model's answers to a list of images, and the time that they took together."""

    items: list[Prediction | BadFrame]
    """One for each image, in order."""
    decode_s: float
    """Decoding and resizing."""
    infer_s: float
    """Normalising, running the model and reading its output."""


class Model:
    """An ONNX model on one device. Loading blocks; afterwards any number of threads may use it at a time."""

    def __init__(self, path: Path, options: ModelOptions, device: Device, *, threads: int = 1, slots: int = 1) -> None:
        """`slots` says how many threads will use it at a time, each with `threads` for its batch."""
        self._session, found = load(path, options, device, threads, slots)
        release_unused_memory()  # Loading makes two passing copies of the weights.
        if found.batch_fault:
            log.warning("%s runs on one image at a time: %s", path.name, found.batch_fault)
        self.preprocessor, self._reading, self._reporting = found.preprocessor, found.reading, found.reporting

        self.decoder_name: str = found.decoder_name
        self.labels: tuple[str, ...] = tuple(found.reporting.labels)
        self.max_batch: int = found.max_batch
        """The most images in one run of the model. `predict` splits a longer list."""

    def predict(self, images: Sequence[bytes], *, min_score: float | None = None) -> Batch:
        """`decode` and `infer` in one call."""
        started_s = time.perf_counter()
        batch = self.decode(images)
        decoded_s = time.perf_counter()
        items = batch.errors | self.infer(batch, min_score)
        return Batch([items[n] for n in range(len(images))], decoded_s - started_s, time.perf_counter() - decoded_s)

    def predict_decoded(self, images: Sequence[DecodedImage | ResizedImage]) -> Iterator[Prediction]:
        """For crops, which may be many: only one run's inputs are in memory at a time."""
        for start in range(0, len(images), self.max_batch):
            found = self.infer(self.decode(images[start : start + self.max_batch]))
            yield from (found[position] for position in range(len(found)))

    def decode(
        self,
        images: Sequence[bytes | DecodedImage | ResizedImage],
        keep: Container[int] = (),
        extra_s: float = math.inf,
    ) -> DecodedBatch:
        """The images at the positions in `keep` are decoded at full size, and their pixels are kept.

        Once those fill `MAX_KEPT_BYTES`, or decoding has taken `extra_s` more than ordinary images do, the rest are
        `DecodingDeferred`. With a limit on time, a large image that is no common JPEG is a `SlowImage`.
        """
        batch = DecodedBatch(BatchBuffers(self.preprocessor, len(images), self.max_batch), [0.0] * len(images))
        budget, kept_bytes = ANY_SIZE if extra_s == math.inf else _HURRIED, 0
        for position, image in enumerate(images):
            if extra_s < 0 or kept_bytes >= MAX_KEPT_BYTES:
                batch.errors[position] = DecodingDeferred("the images before it took too much time or memory")
                continue
            since_s = time.perf_counter()
            try:
                if not isinstance(image, bytes):
                    batch.buffers.add(position, image)
                elif position in keep:
                    batch.kept[position] = whole = decode_scaled(image, lambda size: 1, budget)
                    batch.buffers.add(position, whole)
                    kept_bytes += whole.pixels.nbytes
                else:
                    batch.buffers.add(position, decode_scaled(image, self.preprocessor.max_shrink, budget))
            except BadFrame as error:
                batch.errors[position] = copy.copy(error)  # Without the tracebacks, which would keep the batch alive.
            batch.each_s[position] = time.perf_counter() - since_s
            extra_s -= max(batch.each_s[position] - ORDINARY_DECODE_S, 0.0)
        return batch

    def infer(
        self, batch: DecodedBatch, min_score: float | None = None, least_shown: float = 0.0
    ) -> dict[int, Prediction]:
        """A `min_score` below the model's threshold adds weaker detections after the usual ones, which stay as is.

        Those of them below `least_shown` get no outline or key points.
        """
        reporting = self._reporting
        if min_score is not None and min_score < reporting.threshold:
            reporting = replace(reporting, threshold=min_score, least_shown=least_shown)
        predictions: dict[int, Prediction] = {}
        for buffer in batch.buffers:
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

    def raw_outputs(self, images: Sequence[bytes]) -> list[Floats]:
        """The tensors of each run, before they are decoded."""
        runs = (
            self._session.run_whole(self.preprocessor.normalise(each.pixels)) for each in self.decode(images).buffers
        )
        return [tensor for tensors in runs for tensor in tensors]

    def warm_up(self) -> float:
        """Runs each batch size that needs it. Returns the median seconds for one frame, decoding included."""
        for size in self._session.batch_sizes:
            self.predict([sample_jpeg()] * min(size, self.max_batch))
        times_s: list[float] = []
        # The first run allocates memory and chooses kernels, so it is not counted.
        while len(times_s) < 2 or (len(times_s) <= _WARM_UP_RUNS and sum(times_s[1:]) < _WARM_UP_BUDGET_S):
            batch = self.predict([sample_jpeg()])
            times_s.append(batch.decode_s + batch.infer_s)
        return statistics.median(times_s[1:])


@functools.cache
def sample_jpeg() -> bytes:
    """Soft blotches that take about as long to decode as a camera's sub-stream."""
    return encode_jpeg(resize(np.random.default_rng(0).integers(0, 256, (18, 32, 3), np.uint8), 640, 360), 80)
