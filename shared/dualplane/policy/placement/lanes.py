"""How much a lane can carry, and all of a worker's lanes together."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dualplane.schemas.control.heartbeat import Bond, LaneReport, Nic

BYTES_PER_MEGABIT = 1e6 / 8

PAYLOAD_SHARE = 0.94  # Of Ethernet at the usual MTU, under TCP.
_FAR_BELOW = 0.5
NOTABLE_BYTES_PER_S = BYTES_PER_MEGABIT


def hashes_connections(bond: Bond) -> bool:
    return bond.mode in ("802.3ad", "balance-xor") and bond.hash_policy.endswith("3+4")


def nic_capacity(nic: Nic, connections: int) -> float | None:
    """In bytes a second, between two boxes."""
    share = 1.0
    # A bond reports its members' speeds added up, or in active-backup one member's.
    if nic.bond and nic.bond.mode not in ("balance-rr", "active-backup"):
        members = max(len(nic.bond.members), 1)
        # Each connection lands on a member at random.
        share = 1 - (1 - 1 / members) ** connections if hashes_connections(nic.bond) else 1 / members
    return nic.mbps and nic.mbps * BYTES_PER_MEGABIT * share


class LaneCapacity(NamedTuple):
    """What a lane can carry, if that is known, and over how many connections."""

    bytes_per_s: float | None
    connections: int
    is_full: bool = False
    """Its rates then show what TCP lets through, not what is asked, and a switch would only send frames twice."""
    shown_bytes_per_s: float = 0.0
    """What it has been seen to carry."""
    is_learned: bool = False


def total_capacity(lanes: Iterable[LaneReport]) -> float:
    """In bytes of frames a second. Lanes through one interface share it. Infinite while any is unknown."""
    return sum(map(_shared_capacity, _by_interface(lanes))) or math.inf


def slow_lanes(lanes: Iterable[LaneReport]) -> Iterator[str]:
    """A problem, with its fix, for each interface that carries far less than it states."""
    for sharing in _by_interface(lanes):
        stated = min(lane.stated_bytes_per_s or 0.0 for lane in sharing)
        if (found := _shared_capacity(sharing)) < _FAR_BELOW * stated:
            found_mbps, stated_mbps = (float(f"{each / BYTES_PER_MEGABIT:.2g}") for each in (found, stated))
            yield (
                f"the lane to {sharing[0].address} carries about {found_mbps:g} Mbit/s of the {stated_mbps:g} that it "
                "states; check the link and what else uses it, or set the lane's mbps in DUALPLANE_LANES"
            )


def _by_interface(lanes: Iterable[LaneReport]) -> Iterable[list[LaneReport]]:
    by_interface = defaultdict[str, list[LaneReport]](list)
    for lane in lanes:
        if lane.up:
            by_interface[lane.interface or lane.address].append(lane)
    return by_interface.values()


def _shared_capacity(sharing: Sequence[LaneReport]) -> float:
    stated = [lane.capacity_bytes_per_s or math.inf for lane in sharing if lane.capacity_from != "learned"]
    if stated:
        return PAYLOAD_SHARE * max(stated)
    # A lane learns the whole interface while the others are quiet, and only its own part while they are not.
    parts = [
        (lane.capacity_bytes_per_s or 0.0, max(lane.received_bytes_per_s, lane.sent_bytes_per_s)) for lane in sharing
    ]
    return max(*(learned for learned, _ in parts), sum(map(min, parts)))
