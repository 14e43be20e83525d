"""Which stream should leave a worker, for where, and whether another should come back in its place.

A move is worth making if it saves its two workers together more waiting than it costs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dualplane.policy.migration.forecast import LEAST_BLAMED, SOON, Forecast
from dualplane.policy.migration.history import Floats
from dualplane.policy.migration.queueing import (
    ANY_SOON,
    HORIZON_S,
    ONLY_HIGH,
    RESOURCES,
    QueueModel,
    Streams,
    total,
    worst,
)
from dualplane.policy.placement.loads import Demand, WorkerLoad
from dualplane.policy.placement.pool import Pool
from dualplane.policy.placement.rules import ADMISSION_LIMIT

NEAR_OVERLOAD = 0.8

_PAUSE_S = 0.05
_COLD_MODEL_COST_S = 2.0
_LONGEST_LINK_WAIT = 0.2
"""Of the deadline."""
_LEAST_SWAP_GAIN = 0.03
_EVEN = 0.05
_NEARLY = 0.9
_TARGETS_CONSIDERED = 3
_SWAPS_CONSIDERED = 16

Movable = dict[str, dict[str, Demand]]
"""The streams that may move, by worker and then by name."""


@dataclass(frozen=True)
class MoveCandidate:
    """A move that is worth making, and why."""

    stream: str
    source: str
    target: str
    reason: str


class _Option(NamedTuple):
    saved_s: float
    moves: list[MoveCandidate]


class MoveSelector:
    """Chooses moves in one pool."""

    def __init__(self, pool: Pool, forecast: Forecast) -> None:
        self.pool = pool
        self.queues = QueueModel(pool, forecast)

    def best_moves(self, source: WorkerLoad, movable: Movable) -> list[MoveCandidate]:
        """One move, the two of a swap, or none."""
        streams = movable[source.name]
        if source.drain_reason:
            for stream, demand in streams.items():
                if isinstance(target := self.pool.place(demand, admitted=True), str):
                    return [MoveCandidate(stream, source.name, target, f"{source.name} {source.drain_reason}")]
            return []
        targets = self._targets(source) if streams else []
        options = [option for target in targets for option in self._moves(source, target, streams)]
        if not options and self._is_at_risk(source):
            options = [option for target in targets for option in self._swaps(source, target, movable)]
        options.sort(key=lambda option: -option.saved_s)
        nearly_best = (option.moves for option in options if option.saved_s >= _NEARLY * options[0].saved_s)
        return min(nearly_best, key=lambda moves: self.pool.thermal[moves[0].target], default=[])

    def is_worth_moving(self, demand: Demand, source: WorkerLoad, target: WorkerLoad) -> bool:
        return any(self._moves(source, target, {"": demand}))

    def apply(self, move: MoveCandidate, demand: Demand) -> None:
        for name, times in ((move.source, -1), (move.target, 1)):
            (load,) = self.queues.stream_loads({move.stream: demand}, self.pool.workers[name])
            self.queues.loads[name] += times * load
            self.pool.add(name, demand, times)

    def _is_at_risk(self, worker: WorkerLoad) -> bool:
        """Of shedding frames, soon or at a peak, so that a smaller gain is worth a move."""
        return bool(self.queues.loads[worker.name].max() >= NEAR_OVERLOAD)

    def _targets(self, source: WorkerLoad) -> list[WorkerLoad]:
        pool, shortest = self.pool, worst(self.queues.waiting_s(source.name))
        others = (worker for worker in pool.workers.values() if worker is not source and not worker.unschedulable)
        if self.queues.soon(source.name) < NEAR_OVERLOAD:  # A smaller gain is not worth preempting a job.
            others = (worker for worker in others if worker.lent + source.measured < NEAR_OVERLOAD or not worker.lent)

        def rank(worker: WorkerLoad) -> tuple[object, ...]:
            return round(self.queues.loads[worker.name].item(shortest), 1), worker.streams, pool.thermal[worker.name]

        return sorted(others, key=rank)[:_TARGETS_CONSIDERED]

    def _moves(self, source: WorkerLoad, target: WorkerLoad, streams: Streams) -> Iterator[_Option]:
        """The best that may be made, if any."""
        queues, names = self.queues, list(streams)
        leaving, arriving = queues.stream_loads(streams, source), queues.stream_loads(streams, target)
        relief = queues.saved_s(source.name, -leaving, ANY_SOON)
        burden = queues.surely_saved_s(target.name, arriving, ANY_SOON, source.name)
        saved_s = total(relief + burden) - _costs_s(streams, target)
        for index in _best_first(saved_s):
            if self._may_exchange(source, target, streams[names[index]]):
                reason = self._reason(source, target, relief[index])
                yield _Option(saved_s[index], [MoveCandidate(names[index], source.name, target.name, reason)])
                return
        # Too small a step to set off a move back. It limits how many cameras one crash can touch.
        if source.streams >= target.streams + 2 and not self._is_at_risk(source):
            lighter, heavier = queues.loads[source.name] - leaving, queues.loads[target.name] + arriving
            is_even = heavier[..., SOON].max(axis=1) <= lighter[..., SOON].max(axis=1) + _EVEN
            is_safe = heavier.max(axis=(1, 2)) < NEAR_OVERLOAD
            saved_s = total(relief + queues.saved_s(target.name, arriving, ANY_SOON))
            for index in _best_first(is_even * is_safe * (saved_s + _PAUSE_S * HORIZON_S)):
                if self._may_exchange(source, target, streams[names[index]]):
                    reason = f"{source.name} had {source.streams} streams and {target.name} had {target.streams}"
                    yield _Option(0.0, [MoveCandidate(names[index], source.name, target.name, reason)])
                    return

    def _swaps(self, source: WorkerLoad, target: WorkerLoad, movable: Movable) -> Iterator[_Option]:
        """For when neither has room for one more."""
        ours, theirs = (self._sample(movable.get(each.name, {}), source) for each in (source, target))
        if not theirs:
            return
        queues = self.queues
        at_source = queues.stream_loads(theirs, source) - queues.stream_loads(ours, source)[:, None]
        at_target = queues.stream_loads(ours, target)[:, None] - queues.stream_loads(theirs, target)
        relief = queues.surely_saved_s(source.name, at_source, ONLY_HIGH, target.name)
        burden = queues.surely_saved_s(target.name, at_target, ONLY_HIGH, source.name)
        saved_s = total(relief + burden) - _costs_s(ours, target)[:, None] - _costs_s(theirs, source)
        is_worth_it = (total(relief) > 0) & (saved_s > _LEAST_SWAP_GAIN * total(queues.waiting_s(source.name)))
        for index in _best_first((saved_s * is_worth_it).ravel()):
            out, back = divmod(index, len(theirs))
            given, taken = list(ours)[out], list(theirs)[back]
            if self._may_exchange(source, target, ours[given], theirs[taken]):
                there = MoveCandidate(given, source.name, target.name, self._reason(source, target, relief[out, back]))
                here = MoveCandidate(taken, target.name, source.name, f"it made room for one of {source.name}'s")
                yield _Option(saved_s[out, back], [there, here])
                return

    def _sample(self, streams: Streams, source: WorkerLoad) -> Streams:
        """A few, from the lightest to the heaviest in what the source lacks."""
        if len(streams) <= _SWAPS_CONSIDERED:
            return streams
        weights = self.queues.stream_loads(streams, source)[:, *worst(self.queues.waiting_s(source.name))]
        by_weight = weights.argsort(kind="stable")
        names, ranks = list(streams), np.linspace(0, len(streams) - 1, _SWAPS_CONSIDERED, dtype=int)
        return {names[index]: streams[names[index]] for index in by_weight[ranks]}

    def _may_exchange(self, source: WorkerLoad, target: WorkerLoad, given: Demand, taken: Demand | None = None) -> bool:
        pool = self.pool
        lighter, heavier = pool.with_stream(source, given, times=-1), pool.with_stream(target, given)
        if taken:
            lighter, heavier = pool.with_stream(lighter, taken), pool.with_stream(heavier, taken, times=-1)
        # Rather than let frames be shed now, it uses up the headroom that admission leaves.
        limit = max(ADMISSION_LIMIT, source.reserved, target.reserved, min(self.queues.soon(source.name), 1.0))
        return (
            max(lighter.reserved, heavier.reserved) <= limit
            and self._may_move(given, source, target)
            and (taken is None or self._may_move(taken, target, source))
        )

    def _may_move(self, demand: Demand, source: WorkerLoad, target: WorkerLoad) -> bool:
        if demand.has_backlog and self.queues.soon(target.name) >= NEAR_OVERLOAD:
            return False  # Its rate is only the room that it has now, and it would fill that worker too.
        is_no_later = self.pool.is_in_time(demand, target) or not self.pool.is_in_time(demand, source)
        # It would lose frames while the target asked for its lease over a full link.
        is_within_reach = _link_wait_s(target) < _LONGEST_LINK_WAIT * demand.deadline_s
        return is_no_later and is_within_reach and not self.pool.objection(demand, target, admitted=True)

    def _reason(self, source: WorkerLoad, target: WorkerLoad, relief: Floats) -> str:
        resource, scenario = worst(relief)
        ours, theirs = (self.queues.utilisation(each.name, resource, scenario) for each in (source, target))
        what = f"{source.name}'s {RESOURCES[resource]}"
        if scenario == SOON:
            return f"{what} was at {ours:.0%} and {target.name}'s at {theirs:.0%}"
        return f"{what} would be at {ours:.0%} when its streams wake together, and {target.name}'s at {theirs:.0%}"


def _link_wait_s(worker: WorkerLoad) -> float:
    """Frames that are slow to reach a link with much room come from afar, which would not delay another stream's."""
    heartbeat = worker.member.heartbeat
    has_much_room = worker.link < LEAST_BLAMED and worker.link_bytes_per_s < math.inf
    return max([0.0 if has_much_room else heartbeat.waits_s[1], *(lane.delay_s for lane in heartbeat.lanes)])


def _best_first(saved_s: Floats) -> NDArray[np.intp]:
    """The indices of those that save anything."""
    return np.argsort(-saved_s, kind="stable")[: np.count_nonzero(saved_s > 0)]


def _costs_s(streams: Streams, target: WorkerLoad) -> Floats:
    """For each: the wait of the frames that arrive during its handover, and the work of loading its model."""
    return np.array(
        [
            max(1.0, demand.measured_fps * _PAUSE_S) * _PAUSE_S
            + _COLD_MODEL_COST_S * (demand.model_identity not in target.member.models)
            for demand in streams.values()
        ]
    )
