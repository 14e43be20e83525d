"""Whether another runtime takes a model over from ONNX Runtime."""

from collections.abc import Sequence

from dualplane.schemas.records.profiles import RuntimeTrial, Sample

MAX_DIFFERENCE = 0.01
"""Sums in another order differ by far less, and bfloat16 or a wrong operator by more."""
MIN_SPEED_UP = 1.1
"""Less could be chance, and is not worth a second runtime's memory."""
MIN_COMPUTE_S = 0.002


def why_not_tried(samples: Sequence[Sample]) -> str | None:
    """`samples` are ONNX Runtime's."""
    if samples[0].compute_s < MIN_COMPUTE_S:
        return f"the model takes under {MIN_COMPUTE_S * 1000:g} ms, so there is little to gain"
    return None


def why_left_out(trial: RuntimeTrial) -> str | None:
    if trial.left_out:
        return trial.left_out
    if trial.difference is None:
        return "the model gives one answer to every test image, so its answers cannot be checked"
    if trial.difference > MAX_DIFFERENCE:
        return "its answers differ from ONNX Runtime's"
    if (trial.speed_up or 0) < MIN_SPEED_UP:
        return "it is slower" if (trial.speed_up or 0) < 1 else "it is hardly faster"
    return None
