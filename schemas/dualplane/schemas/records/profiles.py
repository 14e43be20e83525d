"""How long work takes on a device: what was measured, and what is expected."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt

from dualplane.schemas.codec import Value
from dualplane.schemas.site.models import Runtime

MEASURE_DEADLINE_S = 600.0
"""For loading a model that is to be timed. A GPU may have to build an engine first."""


class Workload(Value):
    """One unit of work, such as a frame, as a device sees it."""

    operations: float
    input_bytes: float


class Sample(Value):
    """One batch of `count` units, timed."""

    workload: Workload
    count: PositiveInt
    transfer_s: NonNegativeFloat
    """Getting the input ready and onto the device."""
    compute_s: NonNegativeFloat


class RuntimeTrial(Value):
    """How a model ran with another runtime, beside ONNX Runtime in float32 on the CPU."""

    runtime: Runtime
    precision: Literal["float32", "float16", "bfloat16"] = "float32"
    frame_s: NonNegativeFloat | None = None
    """One frame alone, with decoding."""
    reference_s: NonNegativeFloat | None = None
    """ONNX Runtime's time for the same, taken in turns."""
    difference: NonNegativeFloat | None = None
    """The largest relative one in the raw outputs for some test images."""
    left_out: str | None = None
    """Why it is not used."""

    @property
    def speed_up(self) -> float | None:
        return self.reference_s / self.frame_s if self.reference_s and self.frame_s else None


class Measurement(Value):
    """What timing a model on a device has shown."""

    samples: list[Sample]
    """With the runtime that is to be used. The first is of the model as it is configured."""
    trials: list[RuntimeTrial] = []


class Cost(Value):
    """For how long a batch occupies one slot."""

    fixed_s: float = 0.0
    each_s: float

    def of(self, count: float) -> float:
        return self.fixed_s + count * self.each_s

    def times(self, factor: float) -> "Cost":
        return Cost(fixed_s=factor * self.fixed_s, each_s=factor * self.each_s)
