"""What a service reports of its machine's file systems and network interfaces."""

from dualplane.schemas.codec import Value
from dualplane.schemas.limits import MIB

NATS = "NATS"
RABBITMQ = "RabbitMQ"


class DiskReport(Value):
    """One reading of the file system that a folder is on."""

    id: str
    """The same for all folders on one file system, also from different containers."""
    user: str
    """The broker or the kind of service that keeps files there."""
    path: str
    """The folder, or the name of RabbitMQ's node."""
    free_bytes: int
    total_bytes: int | None = None
    """RabbitMQ tells only what is free."""
    reserve_bytes: int = 0
    """With less free, RabbitMQ takes no frames."""


def min_free_bytes(total_bytes: int) -> int:
    """A disk with less free counts as full. It is also the reserve of the RabbitMQ that `dualplane up` runs."""
    return min(total_bytes * 8 // 100, 256 * MIB)


class Bond(Value):
    mode: str
    hash_policy: str
    members: tuple[str, ...]


class Nic(Value):
    name: str
    mbps: float | None = None
    bond: Bond | None = None
    rides_on: tuple[str, ...] = ()
    """The interfaces at the bottom of a VLAN, a bridge or a bond."""
    is_loopback: bool = False
    is_virtual: bool = False
    """It leads to no hardware that can be seen from here, as in a container."""
