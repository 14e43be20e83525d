"""Runs a model with another runtime beside ONNX Runtime on the CPU, and compares their times and their raw outputs."""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dualplane.inference.devices import Device, choose_device
from dualplane.inference.model import Model, sample_jpeg
from dualplane.media.images.codec import encode_jpeg, resize
from dualplane.schemas.records.profiles import RuntimeTrial
from dualplane.schemas.site.models import ModelOptions
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Floats

_MIN_ROUNDS, _MAX_ROUNDS = 3, 25
_WHOLLY_DIFFERENT = 1e6


def try_runtime(path: Path, options: ModelOptions, device: Device, budget_s: float) -> RuntimeTrial:
    """`options` and `device` name what is tried. Raises `ModelError` if it cannot run the model."""
    reference, tried = Model(path, options.on("onnxruntime"), choose_device("cpu")), Model(path, options, device)
    if options.runtime == "openvino" and tried.max_batch < reference.max_batch:
        raise ModelError("it does not answer batches rightly")
    # A batch, and then another shape, since some models' inputs follow it.
    cases = [[_picture(0, 640, 360), _picture(1, 640, 360)], [_picture(2, 480, 360)]]
    wanted, got = ([tensor for images in cases for tensor in model.raw_outputs(images)] for model in (reference, tried))
    first, second = (reference.raw_outputs([image]) for image in cases[0])
    is_blind = difference(first, second) == 0
    # A box at work takes turns away from the trial, and the processor's time leaves those out.
    clock = time.process_time if device.kind == "cpu" else time.perf_counter

    def time_s(model: Model) -> float:
        started_s = clock()
        model.predict([sample_jpeg()])
        return clock() - started_s

    ends_at_s, rounds = time.monotonic() + budget_s, [(time_s(reference), time_s(tried))]
    while len(rounds) <= _MIN_ROUNDS or (len(rounds) <= _MAX_ROUNDS and time.monotonic() < ends_at_s):
        rounds.append((time_s(reference), time_s(tried)))
    reference_s, frame_s = (statistics.median(column) for column in zip(*rounds[1:], strict=True))
    found = None if is_blind else difference(wanted, got)
    return RuntimeTrial(runtime="openvino", frame_s=frame_s, reference_s=reference_s, difference=found)


def difference(wanted: Sequence[Floats], got: Sequence[Floats]) -> float:
    """The largest error, as a share of its own value plus its tensor's usual one.

    That counts as 1 at most, or boxes in pixels would hide an error in the scores beside them.
    """
    if [each.shape for each in wanted] != [each.shape for each in got]:
        return _WHOLLY_DIFFERENT
    largest = 0.0
    for ours, theirs in zip(wanted, got, strict=True):
        if not np.array_equal(ours, theirs):
            errors = np.abs(theirs - ours) / (np.abs(ours) + np.clip(np.abs(ours).mean(), 1e-6, 1))
            largest = max(largest, float(np.nan_to_num(errors, nan=_WHOLLY_DIFFERENT).max()))
    return min(largest, _WHOLLY_DIFFERENT)


def _picture(seed: int, width: int, height: int) -> bytes:
    """Blotches of a tint of their own."""
    random = np.random.default_rng(seed)
    blotches = random.integers(0, 256, (9, 16, 3)) * random.uniform(0.3, 1, 3)
    return encode_jpeg(resize(blotches.astype(np.uint8), width, height))
