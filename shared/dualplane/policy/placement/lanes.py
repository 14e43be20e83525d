"""How much a lane can carry, and which lane and which of its connections a stream should take."""

import math
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from dualplane.schemas.control.heartbeat import Bond, LaneReport, Nic

Key = TypeVar("Key")

BYTES_PER_MEGABIT = 1e6 / 8

_PAYLOAD_SHARE = 0.94  # Of Ethernet at the usual MTU, under TCP.
_NOTABLE_DELAY_S = 0.05
_LEAST_SAMPLES = 2
_FULL_FOR_S = 5.0
_FORGET_S = 600.0
_UNEVEN = 0.8
_WORTH_SPREADING_BYTES_PER_S = BYTES_PER_MEGABIT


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


class CapacityLearner:
    """Learns a link's capacity. While a ping waits behind frames it is full, so what passes is all that it carries."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=5)
        self._sampled_s = -math.inf

    def note(self, *, delay_s: float, meanwhile_bytes_per_s: float, carried_bytes_per_s: float, now_s: float) -> None:
        if delay_s > _NOTABLE_DELAY_S and meanwhile_bytes_per_s > _WORTH_SPREADING_BYTES_PER_S:
            self._samples.append(meanwhile_bytes_per_s)
            self._sampled_s = now_s
        elif now_s - self._sampled_s > _FORGET_S:
            self._samples.clear()
        elif carried_bytes_per_s > (self.bytes_per_s or math.inf):
            self._samples.append(carried_bytes_per_s)

    def is_full(self, now_s: float) -> bool:
        return now_s - self._sampled_s < _FULL_FOR_S

    @property
    def bytes_per_s(self) -> float | None:
        return statistics.median(self._samples) if len(self._samples) >= _LEAST_SAMPLES else None


def total_capacity(lanes: Iterable[LaneReport]) -> float:
    """In bytes of frames a second. Lanes through one interface share it. Infinite while any is unknown."""
    by_interface = defaultdict[str, list[LaneReport]](list)
    for lane in lanes:
        if lane.up:
            by_interface[lane.interface or lane.address].append(lane)
    total = 0.0
    for sharing in by_interface.values():
        stated = [lane.capacity_bytes_per_s or math.inf for lane in sharing if lane.capacity_from != "learned"]
        # What a lane learns is only its own part.
        total += _PAYLOAD_SHARE * max(stated) if stated else sum(lane.capacity_bytes_per_s or 0 for lane in sharing)
    return total or math.inf


class LaneConnection(NamedTuple):
    """One of a lane's connections, by their numbers."""

    lane: int
    connection: int


class LaneCapacity(NamedTuple):
    """What a lane can carry, if that is known, and over how many connections."""

    bytes_per_s: float | None
    connections: int
    is_full: bool = False
    """Its rates then show what TCP lets through, not what is asked, and a switch would only send frames twice."""


class LaneBalancer(Generic[Key]):
    """Spreads what goes one way to one broker over the usable lanes and their connections."""

    def __init__(self, lanes: Mapping[int, LaneCapacity], carried: Mapping[Key, tuple[LaneConnection, float]]) -> None:
        usual = max((each.bytes_per_s or 0.0 for each in lanes.values()), default=0.0) or 1.0
        self._lanes = lanes
        self._capacities = {lane: each.bytes_per_s or usual for lane, each in lanes.items()}
        self._carried = {key: entry for key, entry in carried.items() if entry[0].lane in lanes}
        self._by_place = defaultdict[LaneConnection, float](float)
        self._by_lane = defaultdict[int, float](float)
        self._counts = Counter[LaneConnection]()
        for place, bytes_per_s in self._carried.values():
            self._add(place, bytes_per_s)

    def best(self, bytes_per_s: float) -> LaneConnection:
        places = (LaneConnection(lane, n) for lane, each in self._lanes.items() for n in range(each.connections))
        return min(places, key=lambda each: (self._use(each, bytes_per_s), self._by_place[each], self._counts[each]))

    def misplaced(self, movable: Sequence[Key]) -> Iterator[Key]:
        """Heaviest first, each that would leave things clearly more even by taking the best place anew."""
        for key in sorted((key for key in movable if key in self._carried), key=lambda key: -self._carried[key][1]):
            place, bytes_per_s = self._carried[key]
            self._add(place, bytes_per_s, times=-1)
            if bytes_per_s and self._is_better(better := self.best(bytes_per_s), place, bytes_per_s):
                place = better
                yield key
            self._add(place, bytes_per_s)

    def _is_better(self, new: LaneConnection, old: LaneConnection, bytes_per_s: float) -> bool:
        if self._lanes[new.lane].is_full or self._by_lane[old.lane] + bytes_per_s < _WORTH_SPREADING_BYTES_PER_S:
            return False
        if new.lane == old.lane:
            return self._by_place[new] < _UNEVEN * self._by_place[old]
        staying = self._use(old, bytes_per_s)
        gain = staying - self._use(new, bytes_per_s)
        # Half of its own weight, so that noise in the rates cannot send it back.
        return self._use(new, 0.0) < _UNEVEN * staying and gain > bytes_per_s / self._capacities[old.lane] / 2

    def _use(self, place: LaneConnection, more_bytes_per_s: float) -> float:
        return (self._by_lane[place.lane] + more_bytes_per_s) / self._capacities[place.lane]

    def _add(self, place: LaneConnection, bytes_per_s: float, times: int = 1) -> None:
        self._by_place[place] += times * bytes_per_s
        self._by_lane[place.lane] += times * bytes_per_s
        self._counts[place] += times
