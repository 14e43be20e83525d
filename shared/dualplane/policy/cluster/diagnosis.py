"""Turns what `dualplane doctor` measures into problems and warnings, each with its fix."""

from collections.abc import Iterable, Iterator

from dualplane.policy.placement.lanes import BYTES_PER_MEGABIT, hashes_connections
from dualplane.schemas.api.status import Problem
from dualplane.schemas.control.checkup import LaneCheck, ServiceCheck
from dualplane.schemas.control.heartbeat import Bond, Nic

_MOST_SKEW_S = 0.1
_SLOW_ROUND_TRIP_S = 0.05
_SHORTFALL = 0.5
_MOST_TESTED_BYTES_PER_S = 500 * BYTES_PER_MEGABIT  # Beyond this, the test may be slower than the link.


def problems_of(checks: Iterable[ServiceCheck]) -> list[Problem]:
    """What is broken now."""
    return [Problem.of(f"{each.role} {each.name}", text) for each in checks for text in _problems(each)]


def warnings_of(checks: Iterable[ServiceCheck]) -> list[Problem]:
    """What works, but worse than it could. Services on one host share theirs."""
    found = (Problem.of(f"host {each.host}", text) for each in checks for text in _warnings(each))
    return list({str(each): each for each in found}.values())


def _problems(check: ServiceCheck) -> Iterator[str]:
    if not check.answered:
        yield "it did not answer; check the process and its link to NATS"
    for lane in check.lanes:
        if not lane.up:
            yield f"the lane to {lane.address} is down: {lane.reason}"
        elif lane.test_failure:
            yield f"the lane to {lane.address} takes no frames: {lane.test_failure}"
    yield from (f"{device.id} cannot run a model: {device.failure}" for device in check.devices if device.failure)


def _warnings(check: ServiceCheck) -> Iterator[str]:
    if check.skew_s is not None and abs(check.skew_s) - (check.round_trip_s or 0.0) / 2 > _MOST_SKEW_S:
        how = "ahead of" if check.skew_s > 0 else "behind"
        yield f"its clock is {abs(check.skew_s):.1f} s {how} the gateway's, which skews capture times; run NTP"
    for lane in check.lanes:
        if lane.nic and check.management:
            yield from _sharing(check.management, lane.nic)
        if lane.nic and lane.nic.bond:
            yield from _bond_warnings(lane.nic.name, lane.nic.bond, lane.connections)
        yield from _speed_warnings(lane)


def _sharing(management: Nic, data: Nic) -> Iterator[str]:
    if management.is_loopback and data.is_loopback:
        yield f"both planes use {data.name}, which is fine on one box; give each its own network when you add more"
    elif shared := sorted(set(management.rides_on or [management.name]) & set(data.rides_on or [data.name])):
        yield f"both planes use {shared[0]}, so frames can delay commands; give NATS an address on another link"


def _bond_warnings(name: str, bond: Bond, connections: int) -> Iterator[str]:
    members = len(bond.members)
    if bond.mode in ("802.3ad", "balance-xor") and not hashes_connections(bond):
        yield f"{name} hashes by {bond.hash_policy}, which puts all frames on one member; set xmit_hash_policy layer3+4"
    elif hashes_connections(bond) and members > 1 and connections < 2 * members:
        yield f"{name} has {members} members, and a connection uses one; give its lane connections={4 * members}"
    elif bond.mode in ("active-backup", "balance-tlb", "balance-alb", "broadcast"):
        yield f"{name} is in mode {bond.mode}, which adds no bandwidth to one broker; 802.3ad does"
    elif bond.mode == "balance-rr":
        yield f"{name} is in mode balance-rr, which reorders packets; 802.3ad with several connections does not"


def _speed_warnings(lane: LaneCheck) -> Iterator[str]:
    if (lane.round_trip_s or 0.0) > _SLOW_ROUND_TRIP_S:
        yield f"the lane to {lane.address} is slow to answer; look for a full link, or a busy broker"
    if lane.tested_receive_bytes_per_s is not None and lane.capacity_bytes_per_s:
        found = lane.tested_receive_bytes_per_s + lane.received_bytes_per_s
        if found < _SHORTFALL * min(lane.capacity_bytes_per_s, _MOST_TESTED_BYTES_PER_S):
            assumed = f"is taken to carry {lane.capacity_bytes_per_s / BYTES_PER_MEGABIT:.0f} Mbit/s"
            yield f"the lane to {lane.address} {assumed}, but got far less; check the link, or set its mbps"
