"""The best way to relieve one worker: moving a stream to where its frames would wait less, or trading it for another.

A worker is two queues, its slots and its link. At the utilisation u, a queue with steady service
holds u^2 / 2(1 - u) waiting frames, which by Little's law is the delay that it causes each second.
"""

import heapq
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from dualplane.policy.placement.loads import Demand, WorkerLoad
from dualplane.policy.placement.pool import ADMISSION_LIMIT, Pool

MARGIN = 0.15
"""In what the source is shortest of, the target with the stream must be this much less busy than the source is now."""

_PRESSING = 0.8
_PRESSING_MARGIN = 0.05
_HORIZON_S = 60.0
_PAUSE_S = 0.05
_COLD_MODEL_COST_S = 2.0
_SATURATED = 0.95
_EVEN = 0.05
_NEARLY = 0.9
_TARGETS_CONSIDERED = 3
_TRADES_CONSIDERED = 6

Movable = Mapping[str, Mapping[str, Demand]]
"""By worker, and then by stream."""


@dataclass(frozen=True)
class MoveCandidate:
    stream: str
    source: str
    target: str
    reason: str


Option = tuple[float, list[MoveCandidate]]
"""With the seconds of delay that it would save."""


def is_near_overload(worker: WorkerLoad) -> bool:
    """Near shedding frames, so that a smaller gain is worth a move, and sooner."""
    return worker.busiest >= _PRESSING


def best_moves(pool: Pool, source: WorkerLoad, movable: Movable) -> list[MoveCandidate]:
    """One move, the two of a trade, or none."""
    streams = movable[source.name]
    if source.shunned:
        for stream, demand in streams.items():
            if isinstance(target := pool.place(demand, admitted=True), str):
                return [MoveCandidate(stream, source.name, target, f"{source.name} {source.shunned}")]
        return []
    others = (worker for worker in pool.workers.values() if worker is not source and not worker.unschedulable)
    if not is_near_overload(source):  # A smaller gain is not worth preempting a job.
        others = (worker for worker in others if worker.lent + source.measured < _PRESSING or not worker.lent)
    targets = heapq.nsmallest(
        _TARGETS_CONSIDERED, others, key=lambda each: (round(_use(each, source), 1), each.streams, pool.heat[each.name])
    )
    options = [option for target in targets for option in _moves(pool, source, target, streams)]
    if not options and is_near_overload(source):
        options = [option for target in targets for option in _trades(pool, source, target, movable)]
    options.sort(key=lambda option: -option[0])
    nearly_best = (advice for saved_s, advice in options if saved_s >= _NEARLY * options[0][0])
    return min(nearly_best, key=lambda advice: pool.heat[advice[0].target], default=[])


def is_worth_moving(pool: Pool, demand: Demand, source: WorkerLoad, target: WorkerLoad) -> bool:
    return any(_moves(pool, source, target, {"": demand}))


def _moves(pool: Pool, source: WorkerLoad, target: WorkerLoad, streams: Mapping[str, Demand]) -> Iterator[Option]:
    least_margin = _PRESSING_MARGIN if is_near_overload(source) else MARGIN
    is_crowded = source.streams >= target.streams + 2 and not is_near_overload(target)
    if source.busiest < _use(target, source) + least_margin and not is_crowded:
        return
    for stream, demand in streams.items():
        lighter, heavier = pool.with_stream(source, demand, times=-1), pool.with_stream(target, demand)
        if not _may_move(pool, demand, source, target) or heavier.reserved > max(ADMISSION_LIMIT, lighter.reserved):
            continue
        saved_s = _saved_s((source, target), (lighter, heavier))
        # A large stream keeps the whole margin, or noise in its own cost would send it back and forth.
        margin = max(least_margin, min(MARGIN, (source.busiest - _use(lighter, source)) / 2))
        is_relief = _use(heavier, source) + margin <= source.busiest
        does_no_harm = heavier.busiest <= max(source.busiest, target.busiest + _EVEN)
        if is_relief and does_no_harm and saved_s > _cost_s(demand, target):
            yield saved_s, [MoveCandidate(stream, source.name, target.name, _reason(source, target, saved_s))]
        # Too small a step to set off a move back. It limits how many cameras one crash can touch.
        elif is_crowded and heavier.busiest <= lighter.busiest + _EVEN and saved_s > -_PAUSE_S * _HORIZON_S:
            reason = f"{source.name} had {source.streams} streams and {target.name} had {target.streams}"
            yield 0.0, [MoveCandidate(stream, source.name, target.name, reason)]


def _trades(pool: Pool, source: WorkerLoad, target: WorkerLoad, movable: Movable) -> Iterator[Option]:
    """For when neither has room for one more: streams heavy in what the source lacks, against light ones."""

    def weight(entry: tuple[str, Demand]) -> float:
        return _use(pool.with_stream(source, entry[1]), source)

    outward = heapq.nlargest(_TRADES_CONSIDERED, movable[source.name].items(), key=weight)
    inward = heapq.nsmallest(_TRADES_CONSIDERED, movable.get(target.name, {}).items(), key=weight)
    for (given, giving), (taken, taking) in itertools.product(outward, inward):
        after = (
            pool.with_stream(pool.with_stream(source, giving, times=-1), taking),
            pool.with_stream(pool.with_stream(target, taking, times=-1), giving),
        )
        saved_s = _saved_s((source, target), after)
        if (
            max(each.busiest for each in after) + _PRESSING_MARGIN <= max(source.busiest, target.busiest)
            and max(each.reserved for each in after) <= max(ADMISSION_LIMIT, source.reserved, target.reserved)
            and saved_s > _cost_s(giving, target) + _cost_s(taking, source)
            and _may_move(pool, giving, source, target)
            and _may_move(pool, taking, target, source)
        ):
            there = MoveCandidate(given, source.name, target.name, _reason(source, target, saved_s))
            yield (
                saved_s,
                [there, MoveCandidate(taken, target.name, source.name, f"it made room for one of {source.name}'s")],
            )


def _may_move(pool: Pool, demand: Demand, source: WorkerLoad, target: WorkerLoad) -> bool:
    is_no_later = pool.is_in_time(demand, target) or not pool.is_in_time(demand, source)
    return is_no_later and not pool.objection(demand, target, admitted=True)


def _use(worker: WorkerLoad, source: WorkerLoad) -> float:
    """Of what the source is shortest of."""
    return worker.link if source.link > source.measured else worker.measured


def _saved_s(before: tuple[WorkerLoad, WorkerLoad], after: tuple[WorkerLoad, WorkerLoad]) -> float:
    return _HORIZON_S * (sum(map(_waiting, before)) - sum(map(_waiting, after)))


def _waiting(worker: WorkerLoad) -> float:
    return _queue_length(worker.measured) + _queue_length(worker.link)


def _queue_length(utilisation: float) -> float:
    """Past saturation it goes on as a straight line, so that relieving an overload always counts."""
    steady = min(max(utilisation, 0.0), _SATURATED)
    slope = steady * (2 - steady) / (2 * (1 - steady) ** 2)
    return steady**2 / (2 * (1 - steady)) + slope * max(utilisation - steady, 0.0)


def _cost_s(demand: Demand, target: WorkerLoad) -> float:
    """The wait of the frames that arrive during the handover, and the work of loading the model."""
    cold = demand.model_identity not in target.member.models
    return max(1.0, demand.measured_fps * _PAUSE_S) * _PAUSE_S + cold * _COLD_MODEL_COST_S


def _reason(source: WorkerLoad, target: WorkerLoad, saved_s: float) -> str:
    what, theirs = "link" if source.link > source.measured else "compute", _use(target, source)
    return (
        f"{source.name}'s {what} was at {source.busiest:.0%} and {target.name}'s at {theirs:.0%}; "
        f"moving saves about {saved_s:.1f} s of waiting a minute"
    )
