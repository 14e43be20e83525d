"""Shares a pool of work between unequal devices, chunk by chunk. A unit of work may be anything.

Each device has a `DeviceSpeed` for each kind of work, which starts from its profile. A free slot takes a chunk
at that speed, but never more than it can finish by the time that all slots together would have emptied the pool.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dualplane.schemas.records.profiles import Cost

QUANTUM_S, LONGEST_QUANTUM_S = 0.05, 0.25
"""How long a chunk should last. A longer one spreads its fixed cost further, but urgent work cannot interrupt it."""

_SHARE_OF_DEADLINE, _MOST_OF_DEADLINE = 0.1, 0.25
_SHORTEST_QUANTUM_S = 0.01
_SHORTEST_PART_S = 0.015
_STEP = 0.2
_MOST_OVERHEAD = 0.2
_MEMORY = 0.8
_MOST_SURPRISE = 3.0
_FORGIVE_S = 30.0
_WORTH_SHARING_S = 0.008  # Waking another device, and waiting for it if it is late, can cost this much.
_EPSILON = 1e-9


class SlotEstimate(NamedTuple):
    """When one slot could start on a chunk, and how long each unit would take."""

    ready_s: float
    """When it will be free, plus a chunk's fixed cost."""
    each_s: float

    def finish_s(self, count: float) -> float:
        return self.ready_s + count * self.each_s


Slots = dict[str, list[SlotEstimate]]
"""By device."""


class DeviceSpeed:
    """How fast one device is at one kind of work, and how much of it a slot takes at a time."""

    def __init__(self, cost: Cost, most: int) -> None:
        self._most = most
        self._chunks = self._units = self._taken_s = 0.0  # Sums in which older chunks count for less.
        self._noted_s = -math.inf
        self._cost, self._is_profiled = cost, False
        self._deadline_s = QUANTUM_S / _SHARE_OF_DEADLINE
        self._start_over()

    def expect(self, cost: Cost) -> None:
        """Starts from a profile. What has been measured so far still counts."""
        self._cost, self._is_profiled = cost, True
        self._start_over()

    def allow_for(self, deadline_s: float) -> None:
        """The tightest deadline of any work that may have to wait behind a chunk."""
        before_s, self._deadline_s = self._quantum_s(), deadline_s
        if self._quantum_s() != before_s:
            self._start_over()

    def limit_to(self, most: int) -> None:
        """The most units in a chunk."""
        if most != self._most:
            self._most = most
            self._start_over()

    @property
    def chunk(self) -> int:
        return int(self._chunk)

    def first_part(self, share: int) -> int:
        """Half, so that the rest can be shared anew if this speed proves wrong. Little work is not worth dividing."""
        shortest_s = max(_SHORTEST_PART_S, self._cost.fixed_s / _MOST_OVERHEAD)
        return share if self._cost.of(share) < 2 * shortest_s else math.ceil(share / 2)

    def estimate(self, free_s: float, now_s: float) -> SlotEstimate:
        slowdown = self._measured_slowdown()
        if slowdown > 1:  # A device that was slow gets no work, and so no chance to show that it has recovered.
            slowdown = 1 + (slowdown - 1) * math.exp((self._noted_s - now_s) / _FORGIVE_S)
        return SlotEstimate(free_s + slowdown * self._cost.fixed_s, max(slowdown * self._cost.each_s, _EPSILON))

    def note(self, count: int, taken_s: float, now_s: float) -> None:
        """The next chunk is a fifth larger if this one ran ahead, and a fifth smaller if it ran behind."""
        if taken_s > self._target_s * (1 + _STEP / 2):
            self._resize(self._chunk * (1 - _STEP))
        elif count >= self.chunk and taken_s * max(1 + _STEP / 2, 1 + 1 / count) < self._target_s:
            self._resize(self._chunk * (1 + _STEP))
        expected_s = self._measured_slowdown() * self._cost.of(count)
        # One stall must not put a device out of work.
        believed_s = min(max(taken_s, expected_s / _MOST_SURPRISE), expected_s * _MOST_SURPRISE)
        self._chunks = _MEMORY * self._chunks + 1
        self._units = _MEMORY * self._units + count
        self._taken_s = _MEMORY * self._taken_s + believed_s
        self._noted_s = now_s

    def _quantum_s(self) -> float:
        quantum_s = min(max(_SHARE_OF_DEADLINE * self._deadline_s, QUANTUM_S), LONGEST_QUANTUM_S)
        if not self._is_profiled:  # A GPU's short chunks could be mostly its fixed cost, which only a profile tells.
            return quantum_s
        return min(quantum_s, max(_MOST_OF_DEADLINE * self._deadline_s, _SHORTEST_QUANTUM_S))

    def _start_over(self) -> None:
        cost = self._cost
        self._target_s = max(self._quantum_s(), cost.fixed_s / _MOST_OVERHEAD)
        self._resize((self._target_s / self._measured_slowdown() - cost.fixed_s) / max(cost.each_s, _EPSILON))

    def _measured_slowdown(self) -> float:
        profiled_s = self._chunks * self._cost.fixed_s + self._units * self._cost.each_s
        return self._taken_s / profiled_s if profiled_s and self._taken_s else 1.0

    def _resize(self, chunk: float) -> None:
        self._chunk = min(max(chunk, 1.0), self._most)


class SlotOffer(NamedTuple):
    """A free slot on `device` will take up to `most` units."""

    device: str
    most: int
    estimate: SlotEstimate
    is_quickest: bool

    def accepts(self, deadline_s: float, units: float = 1) -> bool:
        """Not if it would make the units late, unless every other slot would make them later still."""
        return self.is_quickest or self.estimate.finish_s(units) <= deadline_s


@dataclass(frozen=True, eq=False)
class Chunk:
    """Work that a slot is busy with, and when it should be done."""

    device: str
    due_s: float

    def free_s(self, now_s: float) -> float:
        """One that is overdue is expected to take as long again."""
        return max(self.due_s, 2 * now_s - self.due_s)


class Splitter:
    """Offers the free slots of a worker's devices their share of the waiting work."""

    def __init__(self, slots: Mapping[str, int]) -> None:
        self._running: list[Chunk] = []
        self._free = dict(slots)

    @property
    def is_idle(self) -> bool:
        return not self._running

    @property
    def has_free_slot(self) -> bool:
        return any(self._free.values())

    def offers(
        self, speeds: Mapping[str, DeviceSpeed], units: int, now_s: float, busy_until_s: float = 0.0
    ) -> Iterator[SlotOffer]:
        """The quickest first, and none if the `units` are better left to slots that will soon be free.

        Busy slots have more urgent work waiting for them until `busy_until_s`.
        """
        free = {device: speeds[device].estimate(now_s, now_s) for device, count in self._free.items() if count}
        slots = self._busy(speeds, now_s, busy_until_s)
        for device, estimate in free.items():
            slots[device] += [estimate] * self._free[device]
        slots = _worth_using(slots, units)
        everyone = _flat(slots)
        for device in sorted((each for each in free if each in slots), key=lambda device: free[device].finish_s(1)):
            own, others = free[device], list(everyone)
            others.remove(own)
            share, speed = _share(own, others, units), speeds[device]
            if count := min(speed.first_part(share) if len(slots) > 1 else share, speed.chunk):
                yield SlotOffer(device, count, own, own.finish_s(1) <= _first_finish_s(others) + _EPSILON)

    def emptied_s(
        self, speeds: Mapping[str, DeviceSpeed], units: int, now_s: float, busy_until_s: float = 0.0
    ) -> float:
        """When the busy slots would have done `units` more."""
        return _emptied_s(_flat(self._busy(speeds, now_s, busy_until_s)), units)

    def start(self, offer: SlotOffer, count: int) -> Chunk:
        self._free[offer.device] -= 1
        self._running.append(Chunk(offer.device, offer.estimate.finish_s(count)))
        return self._running[-1]

    def finish(self, chunk: Chunk) -> None:
        self._running.remove(chunk)
        if chunk.device in self._free:
            self._free[chunk.device] += 1

    def retire(self, device: str) -> None:
        """It is offered nothing more."""
        self._free.pop(device, None)

    def _busy(self, speeds: Mapping[str, DeviceSpeed], now_s: float, busy_until_s: float) -> Slots:
        slots: Slots = {device: [] for device in self._free}
        for chunk in self._running:
            if chunk.device in slots:
                slots[chunk.device].append(speeds[chunk.device].estimate(max(chunk.free_s(now_s), busy_until_s), now_s))
        return slots


def _flat(slots: Slots) -> list[SlotEstimate]:
    return [estimate for estimates in slots.values() for estimate in estimates]


def _worth_using(slots: Slots, units: int) -> Slots:
    """One device keeps a small job whole, if the others could hardly shorten it."""
    if len(slots) < 2:
        return slots
    alone_s = {device: _last_finish_s(own, units) for device, own in slots.items()}
    best = min(alone_s, key=lambda device: alone_s[device])
    return {best: slots[best]} if alone_s[best] <= _emptied_s(_flat(slots), units) + _WORTH_SHARING_S else slots


def _share(own: SlotEstimate, others: Sequence[SlotEstimate], units: int) -> int:
    """How many of the units a slot should take so that the last of them is done soonest."""
    if not others:
        return units
    whole = min(max(math.floor((_emptied_s([own, *others], units) - own.ready_s) / own.each_s), 0), units)
    without_us_s = _last_finish_s(others, max(units - whole, 1))
    return whole + (whole < units and own.finish_s(whole + 1) <= without_us_s + _EPSILON)


def _first_finish_s(estimates: Sequence[SlotEstimate]) -> float:
    return min((estimate.finish_s(1) for estimate in estimates), default=math.inf)


def _last_finish_s(estimates: Sequence[SlotEstimate], units: int) -> float:
    """As `_emptied_s`, but no unit is divided between slots."""
    level_s = _emptied_s(estimates, units)
    done = [max(math.floor((level_s - each.ready_s) / each.each_s), 0) for each in estimates]
    for _ in range(units - sum(done)):
        level_s, n = min((each.finish_s(done[n] + 1), n) for n, each in enumerate(estimates))
        done[n] += 1
    return level_s


def _emptied_s(estimates: Sequence[SlotEstimate], units: int) -> float:
    """Each slot joins in when it is ready, and all finish together."""
    rate, left, level_s = 0.0, float(units), -math.inf
    for ready_s, each_s in sorted(estimates):
        if rate and (ready_s - level_s) * rate >= left:
            break
        left -= (ready_s - level_s) * rate if rate else 0.0
        rate, level_s = rate + 1 / each_s, ready_s
    return level_s + left / rate if rate else math.inf
