"""What live streams may send while a worker cannot keep up: a minimum for each, and the rest by priority."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")

UNLIMITED_FPS = 1e6
"""An allowance of this ends the last one."""
ALLOWANCE_LASTS_S = 3.0
"""Unless it is renewed, so that a producer whose worker is gone returns to its full rate."""

_LONG_WAIT = 0.35
_SHORT_WAIT = 0.2
_MOST_AHEAD = 1.12
_LEAST_GROWTH = 1.01
_SPARE_TAKEN = 0.7
_LATE_PERIODS = 2
_MOST_CREDIT = 1.5
_NOTABLE_WAIT_S = 0.15
_SHARP_RISE_S = 0.05


def has_risen_sharply(before_s: Sequence[float], waits_s: Sequence[float]) -> bool:
    """Whether a worker's queues may shed frames before the next heartbeat and the migrator's next round."""
    return any(
        new_s >= max(old_s + _SHARP_RISE_S, _NOTABLE_WAIT_S) for old_s, new_s in zip(before_s, waits_s, strict=True)
    )


class RateRequest(NamedTuple):
    """The rate that a stream asks for, and the least that it can do with."""

    priority: int
    min_fps: float
    fps: float
    costs: tuple[float, ...]
    """What one frame takes of each resource."""

    @property
    def floor_fps(self) -> float:
        return min(self.min_fps, self.fps)


@dataclass
class AdaptiveLimit:
    """Finds how much of one resource there is: it drops below what got through, and rises while waits stay short."""

    limit: float = math.inf
    _late_periods: int = 0
    _calm_periods: int = 0
    _least: float = 0.0
    """Long waits alone take it no lower than this, since they may be normal here."""

    def update(
        self, *, served: float, floor: float, wanted: float, wait: float, any_late: bool, idle: float = 0.0
    ) -> None:
        """`wait` is the share of its deadline that the middle stream's frames spent waiting for this resource."""
        is_to_blame = any_late and wait > _SHORT_WAIT
        self._late_periods = self._late_periods + 1 if is_to_blame else 0
        if self.limit == math.inf and self._late_periods < _LATE_PERIODS:
            return  # A backlog after a move or a pause goes by itself.
        self._calm_periods = self._calm_periods + 1 if wait < _SHORT_WAIT else 0
        lowered = max(served * (0.95 - wait / 5), floor)  # The longer the queue, the more room it gets to drain.
        if is_to_blame:
            self.limit = self._least = lowered
        elif wait > _LONG_WAIT:
            self._least *= _LEAST_GROWTH
            self.limit = max(lowered, self._least)
        else:
            # Only slowly beyond what gets through, or the queue would outgrow the deadline before it showed.
            raised = min(self.limit * (1 + self._calm_periods / 100), _MOST_AHEAD * served)
            spare = served + _SPARE_TAKEN * idle if self._calm_periods and idle else 0.0
            self.limit = max(self.limit * _LEAST_GROWTH, raised, floor, spare)
        if not is_to_blame and self.limit > 1.05 * wanted:
            self.limit = math.inf


def allowances(asks: Mapping[Key, RateRequest], limits: tuple[float, ...]) -> dict[Key, float]:
    """The rates of those that must slow down. Streams of one priority keep the same part of what they ask beyond it."""
    free = [
        limit - sum(ask.floor_fps * ask.costs[resource] for ask in asks.values())
        for resource, limit in enumerate(limits)
    ]
    allowed: dict[Key, float] = {}
    by_priority = sorted(asks.items(), key=lambda item: -item[1].priority)
    for _, group in itertools.groupby(by_priority, key=lambda item: item[1].priority):
        peers = dict(group)
        needs = [sum((ask.fps - ask.floor_fps) * ask.costs[n] for ask in peers.values()) for n in range(len(limits))]
        part = min([1.0, *(max(room, 0.0) / need for room, need in zip(free, needs, strict=True) if need)])
        free = [room - part * need for room, need in zip(free, needs, strict=True)]
        if part < 1:
            for key, ask in peers.items():
                allowed[key] = max(ask.min_fps, ask.floor_fps + part * (ask.fps - ask.floor_fps))
    return allowed


def within_limits(asks: Mapping[Key, RateRequest], limits: tuple[float, ...]) -> dict[Key, float]:
    """Like `allowances`, for limits that even the minimums must keep to."""
    floors = [sum(ask.floor_fps * ask.costs[resource] for ask in asks.values()) for resource in range(len(limits))]
    part = min([1.0, *(limit / floor for limit, floor in zip(limits, floors, strict=True) if floor)])
    return {key: part * ask.floor_fps for key, ask in asks.items() if ask.fps} if part < 1 else allowances(asks, limits)


class Throttle:
    """The producer's side: lets frames through evenly, at the rate that it was last allowed."""

    def __init__(self) -> None:
        self._fps = math.inf
        self._until_s = -math.inf
        self._credit = 1.0
        self._asked_s = 0.0

    def allow(self, fps: float, now_s: float) -> None:
        self._fps, self._until_s = fps, now_s + ALLOWANCE_LASTS_S if fps < UNLIMITED_FPS else -math.inf

    def admits(self, now_s: float) -> bool:
        elapsed_s, self._asked_s = now_s - self._asked_s, now_s
        if now_s >= self._until_s:
            return True
        credit = self._credit + elapsed_s * self._fps
        is_admitted = credit >= 1
        self._credit = min(credit - is_admitted, _MOST_CREDIT)
        return is_admitted
