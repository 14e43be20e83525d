"""How long work takes on a device: what was measured, and what is expected."""

from pydantic import NonNegativeFloat, PositiveInt

from dualplane.schemas.codec import Value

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


class Cost(Value):
    """For how long a batch occupies one slot."""

    fixed_s: float = 0.0
    each_s: float

    def of(self, count: float) -> float:
        return self.fixed_s + count * self.each_s

    def times(self, factor: float) -> "Cost":
        return Cost(fixed_s=factor * self.fixed_s, each_s=factor * self.each_s)
