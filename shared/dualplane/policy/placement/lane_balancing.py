"""Which lane, and which of its connections, a stream should take."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from dualplane.policy.placement.lanes import NOTABLE_BYTES_PER_S, LaneCapacity

Key = TypeVar("Key")

_UNEVEN = 0.8


class LaneConnection(NamedTuple):
    """One of a lane's connections, by their numbers."""

    lane: int
    connection: int


class LaneBalancer(Generic[Key]):
    """Spreads what goes one way to one broker over the usable lanes and their connections."""

    def __init__(self, lanes: Mapping[int, LaneCapacity], carried: Mapping[Key, tuple[LaneConnection, float]]) -> None:
        usual = max((each.bytes_per_s or 0.0 for each in lanes.values()), default=0.0) or 1.0
        # Where one lane's word was wrong, another's counts only as far as it has been borne out.
        proven = max((each.bytes_per_s or 0.0 for each in lanes.values() if each.is_learned), default=math.inf)
        self._lanes = lanes
        self._capacities = {
            lane: min(each.bytes_per_s or usual, max(proven, each.shown_bytes_per_s)) for lane, each in lanes.items()
        }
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
        if self._lanes[new.lane].is_full or self._by_lane[old.lane] + bytes_per_s < NOTABLE_BYTES_PER_S:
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
