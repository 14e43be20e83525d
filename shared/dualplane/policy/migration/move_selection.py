"""Which stream should leave a worker, for where, and whether another should come back in its place.

A worker is two queues, its slots and its link. At the utilisation u, a queue with steady service holds u^2 / 2(1 - u)
waiting frames, which by Little's law is the delay that it causes each second. A move is worth making if it lowers that
for its two workers together: at the load that is coming, and at the peaks that they may meet again.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dualplane.policy.migration.forecast import SCENARIOS, SOON, Forecast
from dualplane.policy.migration.history import MOMENTS, Floats
from dualplane.policy.placement.loads import Demand, WorkerLoad
from dualplane.policy.placement.pool import Pool
from dualplane.policy.placement.rules import ADMISSION_LIMIT

MARGIN = 0.15
"""A move must still pay if whatever takes on load is this much busier than it seems. It is less near overload."""
NEAR_OVERLOAD = 0.8

_LEAST_MARGIN = 0.04
_SIZE_MARGIN = 0.25
_HORIZON_S = 60.0
_PAUSE_S = 0.05
_COLD_MODEL_COST_S = 2.0
_SATURATED = 0.9
_STEEPNESS = (2 - _SATURATED) / (1 - _SATURATED)
_HIGHEST_PEAK = 1.1
_WEIGHTS = np.array([1.0, 0.05, *[0.5 / MOMENTS] * MOMENTS])
_WORTH_A_SWAP = np.full(SCENARIOS, 0.7)
_WORTH_A_MOVE = np.array([0.0, *_WORTH_A_SWAP[1:]])
"""By scenario: the load above which waiting counts."""
_LONGEST_LINK_WAIT = 0.2
_EVEN = 0.05
_NEARLY = 0.9
_TARGETS_CONSIDERED = 3
_SWAPS_CONSIDERED = 16
_RESOURCES = ("compute", "link")

Streams = Mapping[str, Demand]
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
    """Chooses moves in one pool. A load here is an array of utilisations, by resource and then by scenario."""

    def __init__(self, pool: Pool, forecast: Forecast) -> None:
        self.pool = pool
        self._forecast = forecast
        self._loads = {
            name: np.outer((each.measured, each.link), np.ones(SCENARIOS)) for name, each in pool.workers.items()
        }
        live: Movable = {}
        for stream in forecast.fps:
            worker, demand = pool.placed[stream]
            live.setdefault(worker, {})[stream] = demand
        for name, streams in live.items():
            more_fps = np.array([forecast.fps[stream] - demand.measured_fps for stream, demand in streams.items()])
            self._loads[name] += self._frame_costs(streams, pool.workers[name]).T @ more_fps
        for name, correction in forecast.corrections.items():
            self._loads[name] *= correction[:, None]
        # A peak that was far too high for any placement must not outweigh the present.
        highest = np.max([np.full(SCENARIOS, _HIGHEST_PEAK), *(each.max(axis=0) for each in self._loads.values())], 0)
        self._scales = _HIGHEST_PEAK / highest
        self._scales[SOON] = 1.0
        for load in self._loads.values():
            load *= self._scales
        self.has_room = any(self.soon(name) < 1 for name, each in pool.workers.items() if not each.unschedulable)

    def soon(self, worker: str) -> float:
        """How full its busier resource is about to be."""
        return float(self._loads[worker][:, SOON].max())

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
            self._loads[name] += times * self._stream_loads({move.stream: demand}, self.pool.workers[name])[0]
            self.pool.add(name, demand, times)

    def _is_at_risk(self, worker: WorkerLoad) -> bool:
        """Of shedding frames, soon or at a peak, so that a smaller gain is worth a move."""
        return bool(self._loads[worker.name].max() >= NEAR_OVERLOAD)

    def _shortest(self, worker: WorkerLoad) -> tuple[int, int]:
        """The resource and the scenario in which it most needs relief."""
        load = self._loads[worker.name]
        waiting = _waiting(load, _WORTH_A_MOVE) - _waiting(np.zeros_like(load), _WORTH_A_MOVE)
        resource, scenario = divmod(int(waiting.argmax()), SCENARIOS)
        return resource, scenario

    def _targets(self, source: WorkerLoad) -> list[WorkerLoad]:
        pool, shortest = self.pool, self._shortest(source)
        others = (worker for worker in pool.workers.values() if worker is not source and not worker.unschedulable)
        if self.soon(source.name) < NEAR_OVERLOAD:  # A smaller gain is not worth preempting a job.
            others = (worker for worker in others if worker.lent + source.measured < NEAR_OVERLOAD or not worker.lent)

        def rank(worker: WorkerLoad) -> tuple[object, ...]:
            return round(self._loads[worker.name].item(shortest), 1), worker.streams, pool.thermal[worker.name]

        return sorted(others, key=rank)[:_TARGETS_CONSIDERED]

    def _moves(self, source: WorkerLoad, target: WorkerLoad, streams: Streams) -> Iterator[_Option]:
        """The best that may be made, if any."""
        names, changes = list(streams), (-self._stream_loads(streams, source), self._stream_loads(streams, target))
        relief, effect = self._saved_s(source, target, changes, _WORTH_A_MOVE)
        saved_s = _total(relief + effect) - _costs_s(streams, target)
        for index in _best_first(saved_s):
            if self._may_exchange(source, target, streams[names[index]]):
                reason = self._reason(source, target, relief[index])
                yield _Option(saved_s[index], [MoveCandidate(names[index], source.name, target.name, reason)])
                return
        # Too small a step to set off a move back. It limits how many cameras one crash can touch.
        if source.streams >= target.streams + 2 and not (self._is_at_risk(source) or self._is_at_risk(target)):
            lighter, heavier = self._loads[source.name] + changes[0], self._loads[target.name] + changes[1]
            is_even = heavier[..., SOON].max(axis=1) <= lighter[..., SOON].max(axis=1) + _EVEN
            saved_s = _total(sum(self._saved_s(source, target, changes, _WORTH_A_MOVE, with_margin=False)))
            is_safe = heavier.max(axis=(1, 2)) < NEAR_OVERLOAD
            for index in _best_first(is_even * is_safe * (saved_s + _PAUSE_S * _HORIZON_S)):
                if self._may_exchange(source, target, streams[names[index]]):
                    reason = f"{source.name} had {source.streams} streams and {target.name} had {target.streams}"
                    yield _Option(0.0, [MoveCandidate(names[index], source.name, target.name, reason)])
                    return

    def _swaps(self, source: WorkerLoad, target: WorkerLoad, movable: Movable) -> Iterator[_Option]:
        """For when neither has room for one more."""
        ours, theirs = (self._sample(movable.get(each.name, {}), source) for each in (source, target))
        if not theirs:
            return
        changes = (
            self._stream_loads(theirs, source) - self._stream_loads(ours, source)[:, None],
            self._stream_loads(ours, target)[:, None] - self._stream_loads(theirs, target),
        )
        relief, effect = self._saved_s(source, target, changes, _WORTH_A_SWAP)
        saved_s = _total(relief + effect) - _costs_s(ours, target)[:, None] - _costs_s(theirs, source)
        for index in _best_first((saved_s * (_total(relief) > 0)).ravel()):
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
        by_weight = self._stream_loads(streams, source)[:, *self._shortest(source)].argsort(kind="stable")
        names, ranks = list(streams), np.linspace(0, len(streams) - 1, _SWAPS_CONSIDERED, dtype=int)
        return {names[index]: streams[names[index]] for index in by_weight[ranks]}

    def _saved_s(
        self,
        source: WorkerLoad,
        target: WorkerLoad,
        changes: Sequence[Floats],
        harmless: Floats,
        *,
        with_margin: bool = True,
    ) -> Iterator[Floats]:
        """For each of the two: the seconds of waiting that its changes of load would save in a minute."""
        loads = self._loads[source.name], self._loads[target.name]
        margin = np.maximum(_SATURATED - np.maximum(*loads), _LEAST_MARGIN) if self.has_room else MARGIN
        for load, change in zip(loads, changes, strict=True):
            # A large stream needs more, or noise in its own cost would send it back and forth.
            before = load + with_margin * (change > 0) * np.minimum(np.maximum(_SIZE_MARGIN * change, margin), MARGIN)
            yield _HORIZON_S * (_waiting(before, harmless) - _waiting(before + change, harmless))

    def _may_exchange(self, source: WorkerLoad, target: WorkerLoad, given: Demand, taken: Demand | None = None) -> bool:
        pool = self.pool
        lighter, heavier = pool.with_stream(source, given, times=-1), pool.with_stream(target, given)
        if taken:
            lighter, heavier = pool.with_stream(lighter, taken), pool.with_stream(heavier, taken, times=-1)
        # Rather than let frames be shed now, it uses up the headroom that admission leaves.
        limit = max(ADMISSION_LIMIT, source.reserved, target.reserved, min(self.soon(source.name), 1.0))
        return (
            max(lighter.reserved, heavier.reserved) <= limit
            and self._may_move(given, source, target)
            and (taken is None or self._may_move(taken, target, source))
        )

    def _may_move(self, demand: Demand, source: WorkerLoad, target: WorkerLoad) -> bool:
        is_no_later = self.pool.is_in_time(demand, target) or not self.pool.is_in_time(demand, source)
        # It would lose frames while the target asked for its lease over a full link.
        heartbeat = target.member.heartbeat
        wait_s = max([heartbeat.waits_s[1], *(lane.delay_s for lane in heartbeat.lanes)])
        is_within_reach = wait_s < _LONGEST_LINK_WAIT * demand.deadline_s
        return is_no_later and is_within_reach and not self.pool.objection(demand, target, admitted=True)

    def _stream_loads(self, streams: Streams, worker: WorkerLoad) -> Floats:
        """What each would add to that worker's load."""
        fps = np.array([self._forecast.fps_of(*each) for each in streams.items()]) * self._scales
        costs = self._frame_costs(streams, worker) * self._forecast.corrections.get(worker.name, 1.0)
        return costs[:, :, None] * fps[:, None, :]

    def _frame_costs(self, streams: Streams, worker: WorkerLoad) -> Floats:
        """By stream and resource: the share that one frame a second takes."""
        link = worker.link_bytes_per_s
        return np.array([(self.pool.frame_cost(each, worker), each.frame_bytes / link) for each in streams.values()])

    def _reason(self, source: WorkerLoad, target: WorkerLoad, relief: Floats) -> str:
        resource, scenario = divmod(int(relief.argmax()), SCENARIOS)
        ours, theirs = (
            self._loads[each.name][resource, scenario] / self._scales[scenario] for each in (source, target)
        )
        what = f"{source.name}'s {_RESOURCES[resource]}"
        if scenario == SOON:
            return f"{what} was at {ours:.0%} and {target.name}'s at {theirs:.0%}"
        return f"{what} would be at {ours:.0%} when its streams wake together, and {target.name}'s at {theirs:.0%}"


def _best_first(saved_s: Floats) -> list[int]:
    """The indices of those that save anything."""
    return np.argsort(-saved_s, kind="stable")[: np.count_nonzero(saved_s > 0)].tolist()


def _total(saved_s: Floats) -> Floats:
    return np.sum(saved_s, axis=(-2, -1))


def _waiting(load: Floats, harmless: Floats) -> Floats:
    """Past saturation it goes on as steeply, so that relieving the worst overload always counts for most."""
    steady = np.minimum(np.maximum(load, harmless), _SATURATED)
    return _WEIGHTS * steady**2 / (2 * (1 - steady)) * np.maximum(load / _SATURATED, 1.0) ** _STEEPNESS


def _costs_s(streams: Streams, target: WorkerLoad) -> Floats:
    """For each: the wait of the frames that arrive during its handover, and the work of loading its model."""
    return np.array(
        [
            max(1.0, demand.measured_fps * _PAUSE_S) * _PAUSE_S
            + _COLD_MODEL_COST_S * (demand.model_identity not in target.member.models)
            for demand in streams.values()
        ]
    )
