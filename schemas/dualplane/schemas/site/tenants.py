"""A tenant: a team's virtual cluster."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from dualplane.schemas.codec import Value
from dualplane.schemas.limits import MIB
from dualplane.schemas.units import Bytes, BytesPerSecond, Fraction


def _device_type(text: str) -> str:
    if len(text) > 100 or not re.search(r"[A-Za-z0-9]", text):
        raise ValueError(f"{text[:100]!r} is not a type of device; write cpu, gpu, or words from a name, such as A100")
    return text


def _room_for_a_queue(size_bytes: int) -> int:
    if size_bytes < MIB:
        raise ValueError("too small; use 1MiB or more")
    return size_bytes


DeviceType = Annotated[str, AfterValidator(_device_type)]
"""`cpu`, `gpu`, or words from a device's name, such as `A100`."""

_Counts = Annotated[dict[DeviceType, Annotated[float, Field(ge=0, le=1e6)]], Field(max_length=32)]

Share = Annotated[
    Annotated[Fraction, Tag("share")] | Annotated[_Counts, Tag("devices")],
    Discriminator(lambda value: "devices" if isinstance(value, dict) else "share"),
]
"""Of the pool's measured capacity, or so many devices by type. A CPU counts in cores."""


class TenantSpec(Value):
    guaranteed: Share = 0.0
    """What the tenant gets whenever it needs it."""
    weight: Annotated[float, Field(ge=0.01, le=1000)] = 1.0
    """Its part of what others leave idle."""
    ceiling: Share = 1.0
    """The most that it gets, even of an idle pool."""
    max_streams: Annotated[int, Field(ge=0, le=1_000_000)] | None = None
    max_bandwidth: BytesPerSecond | None = None
    """For the frames of all its streams together."""
    max_queued: Annotated[Bytes, AfterValidator(_room_for_a_queue)] | None = None
    """For all its queues on one broker together."""

    def promises_more_than(self, other: "TenantSpec") -> bool:
        """Of anything."""
        ours, theirs = (each if isinstance(each, dict) else {"": each} for each in (self.guaranteed, other.guaranteed))
        return any(amount > theirs.get(kind, 0.0) for kind, amount in ours.items())

    @model_validator(mode="after")
    def _ceiling_is_above_guarantee(self) -> Self:
        low, high = self.guaranteed, self.ceiling
        if isinstance(low, float) and isinstance(high, float) and low > high:
            raise ValueError(f"the guarantee of {low:.0%} is above the ceiling of {high:.0%}; raise the ceiling")
        if isinstance(low, dict) and isinstance(high, dict):
            for kind in low.keys() & high.keys():
                if low[kind] > high[kind]:
                    raise ValueError(f"more {kind} is guaranteed than the ceiling allows; raise the ceiling")
        return self
