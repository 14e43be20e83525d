"""Chooses the batches and the input sizes at which a model is timed, and times them."""

import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from dualplane.inference.devices import Device
from dualplane.inference.inspection import Inspection, inspect_model
from dualplane.inference.model import Batch, Model
from dualplane.inference.profiles.operations import count_operations
from dualplane.media.images.codec import encode_jpeg, resize
from dualplane.schemas.records.profiles import Sample, Workload
from dualplane.schemas.site.models import MIN_SIDE, ModelOptions
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Preprocessor, Size

_COUNTS = (1, 2, 4, 8, 16)
_OTHER_SCALES = (0.5, 0.75)
"""Smaller only: a larger input might not fit beside the models that are at work."""
_OWN_SHARE = 0.6
"""Of the budget, for the configured size, if there are others."""
_STRIDE = 32
_WANTED_ROUNDS, _MAX_ROUNDS = 3, 15
_FRAME = resize(np.random.default_rng(0).integers(0, 256, (18, 32, 3), np.uint8), 640, 360)
"""Soft blotches that take about as long to decode as a camera's sub-stream."""


def time_batches(path: Path, options: ModelOptions, device: Device, budget_s: float) -> list[Sample]:
    """As `profiling.measure`, but in this process."""
    found = inspect_model(path, options, device, 1)
    if found.size is None or found.decoder is None:
        raise ModelError(found.question or "the model's input has no size; set size")
    # TensorRT would spend minutes on an engine for each size.
    sizes = _other_sizes(found.size) if None in _image_shape(found)[1:] and device.kind != "tensorrt" else []
    model = Model(path, options, device)
    workload = _workload(path, found, found.size)
    ends_at_s = time.perf_counter() + budget_s
    samples = _time(model, workload, budget_s * (_OWN_SHARE if sizes else 1))
    del model
    for at, size in enumerate(sizes):
        if (left_s := ends_at_s - time.perf_counter()) <= 0:
            break
        # A graph with open sides may still work only at the size for which it was traced.
        with suppress(ModelError):
            resized = options.model_copy(update={"size": size, "decoder": found.decoder})
            samples += _time(Model(path, resized, device), _workload(path, found, size), left_s / (len(sizes) - at))
    return samples


def _time(model: Model, workload: Workload, budget_s: float) -> list[Sample]:
    ends_at_s = time.perf_counter() + budget_s
    image = encode_jpeg(_FRAME, 80)
    # The first run at each count allocates memory and chooses kernels, so it only tells whether there is time for more.
    runs: dict[int, list[Batch]] = {}
    round_s = 0.0
    for count in (count for count in _COUNTS if count <= model.max_batch):
        # The counts double, so one more doubles the time for a round.
        if len(runs) > 1 and 2 * round_s * (_WANTED_ROUNDS + 1) > budget_s:
            break
        first = model.predict([image] * count)
        round_s += first.decode_s + first.infer_s
        runs[count] = []
    # Round by round, so that a passing disturbance is spread over the counts.
    for _ in range(_MAX_ROUNDS):
        for count, batches in runs.items():
            batches.append(model.predict([image] * count))
        if time.perf_counter() + round_s > ends_at_s:
            break
    return [_median(workload, count, batches) for count, batches in runs.items()]


def _median(workload: Workload, count: int, batches: Sequence[Batch]) -> Sample:
    return Sample(
        workload=workload,
        count=count,
        transfer_s=statistics.median_low(batch.decode_s for batch in batches),
        compute_s=statistics.median_low(batch.infer_s for batch in batches),
    )


def _other_sizes(size: Size) -> list[Size]:
    def scaled(side: int, scale: float) -> int:
        return max(MIN_SIDE, round(side * scale / _STRIDE) * _STRIDE)

    return sorted({(scaled(size[0], scale), scaled(size[1], scale)) for scale in _OTHER_SCALES} - {size})


def _image_shape(found: Inspection) -> tuple[int | None, ...]:
    return next(port.shape for port in found.inputs if len(port.shape) == 4)


def _workload(path: Path, found: Inspection, size: Size) -> Workload:
    shape = dict(zip(found.layout, _image_shape(found), strict=True))
    if found.preprocessing and shape["W"] is None:
        # One way of fitting keeps the frame's shape.
        size = Preprocessor(found.preprocessing.model_copy(update={"size": size}), None).fit(_FRAME)[1].input
    lengths = {"N": shape["N"] or 1, "C": found.channels, "W": size[0], "H": size[1]}
    axes_by_rank = {4: found.layout, 3: "NHW", 2: "NN"}
    inputs = {
        port.name: tuple(known or lengths[axis] for known, axis in zip(port.shape, axes, strict=True))
        for port in found.inputs
        for axes in [axes_by_rank[len(port.shape)]]
    }
    return Workload(operations=count_operations(path, inputs), input_bytes=size[0] * size[1] * found.channels)
