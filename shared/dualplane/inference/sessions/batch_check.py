"""Finds exports that accept a batch but answer it wrongly, by comparing it with single runs."""

from collections.abc import Callable, Sequence

import numpy as np

from dualplane.inference.errors import DeviceFull
from dualplane.media.images.codec import Pixels, resize
from dualplane.vision.decoders.base import Outputs
from dualplane.vision.errors import ModelError
from dualplane.vision.preprocessing import Size

# Three, so that a graph traced with a batch of two is found out as well.
_TINTS = ((1.0, 0.5, 0.2), (0.2, 1.0, 0.5), (0.5, 0.2, 1.0))
# Kernels differ with the batch size, in float16 and on a GPU by this much.
_ROUNDING = 1e-2
_MAX_ERROR_TO_SPREAD = 0.05


def batch_fault(run: Callable[[Sequence[Pixels]], Sequence[Outputs]], size: Size, max_batch: int) -> str | None:
    """Why batches cannot be trusted, if they cannot."""
    pictures = [_picture(number, size) for number in range(min(max_batch, len(_TINTS)))]
    try:
        alone = [_finite(run([picture])[0]) for picture in pictures]
        together = [_finite(outputs) for outputs in run(pictures)]
    except DeviceFull:
        raise
    except ModelError:
        return "it fails on a batch, or does not give a row for each image"
    if all(_are_equal(outputs, alone[0]) for outputs in alone):
        return "it gives one answer to every test image, so its batches cannot be checked"
    if all(_agree([each[at] for each in alone], [each[at] for each in together]) for at in range(len(alone[0]))):
        return None
    if all(_are_equal(outputs, together[0]) for outputs in together):
        return "in a batch, it gives every image the same answer"
    return "in a batch, it answers differently than for each image alone"


def _agree(alone: Outputs, together: Outputs) -> bool:
    """For one output. Rounding is small beside what the pictures themselves change, and a mix-up is not."""
    if len({each.shape for each in (*alone, *together)}) > 1:
        return False
    wanted, got = np.array(alone, np.float64), np.array(together, np.float64)
    error, spread = np.abs(got - wanted).sum(), np.abs(wanted - wanted.mean(axis=0)).sum()
    is_small = error <= _MAX_ERROR_TO_SPREAD * spread + 1e-6 * np.abs(wanted).sum()
    return bool(is_small) and np.allclose(got, wanted, rtol=_ROUNDING, atol=_ROUNDING)


def _are_equal(ours: Outputs, theirs: Outputs) -> bool:
    return all(np.array_equal(one, other) for one, other in zip(ours, theirs, strict=True))


def _finite(outputs: Outputs) -> Outputs:
    return [np.nan_to_num(output) for output in outputs]


def _picture(number: int, size: Size) -> Pixels:
    """Blotches of its own tint, with a white patch of its own size and place."""
    blotches = np.random.default_rng(number).integers(0, 256, (9, 9, 3)) * _TINTS[number]
    blotches[1 + number : 3 + 2 * number, 1 + 2 * number : 3 + 3 * number] = 255
    return resize(blotches.astype(np.uint8), *size)
