"""A network interface, as the system describes it."""

from dualplane.schemas.codec import Value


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
