"""How long work takes on a device: what was measured, and what is expected."""

from dualplane.schemas.codec import Value


class Workload(Value):
    """One unit of work, such as a frame, as a device sees it."""

    operations: float
    input_bytes: float


class Sample(Value):
    """One batch of `count` units, timed."""

    workload: Workload
    count: int
    transfer_s: float
    """Getting the input ready and onto the device."""
    compute_s: float


class Cost(Value):
    """For how long a batch occupies one slot."""

    fixed_s: float = 0.0
    each_s: float

    def of(self, count: float) -> float:
        return self.fixed_s + count * self.each_s
