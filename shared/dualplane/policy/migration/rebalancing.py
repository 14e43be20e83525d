"""Which streams should leave a busy worker, and the delays and limits that keep such moves from becoming churn.

A stream moves to where its frames would wait less, or is swapped for another. A worker is two queues, its slots and
its link. At the utilisation u, a queue with steady service holds u^2 / 2(1 - u) waiting frames, which by Little's law
is the delay that it causes each second.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.loads import DRAINING, Demand, WorkerLoad
from dualplane.policy.placement.pool import PlacementPolicy, Pool
from dualplane.policy.placement.rules import ADMISSION_LIMIT
from dualplane.policy.tenancy.commitments import Commitments
from dualplane.policy.tenancy.entitlements import Tenancy, is_shared
from dualplane.schemas.records.cluster import StreamRecord

MARGIN = 0.15
"""In what the source is shortest of, the target with the stream must be this much less busy than the source is now."""
MAX_MOVES = 4
MAX_DRAINING_MOVES = 16
COOL_DOWN_S = 30.0
PATIENCE_S = 5.0
"""For how long a worker must be the worse place before anything leaves it."""

_NEAR_OVERLOAD = 0.8
_URGENT_MARGIN = 0.05
_HORIZON_S = 60.0
_PAUSE_S = 0.05
_COLD_MODEL_COST_S = 2.0
_SATURATED = 0.95
_EVEN = 0.05
_NEARLY = 0.9
_TARGETS_CONSIDERED = 3
_SWAPS_CONSIDERED = 6
_URGENT_COOL_DOWN_S = 8.0
_URGENT_PATIENCE_S = 1.0
_RETRY_DRAIN_S = 2.0
_LOST_BROKER_PATIENCE_S = 10.0
"""Workers notice a broker's going and its return seconds apart."""


Movable = dict[str, dict[str, Demand]]
"""The streams that may move, by worker and then by name."""


@dataclass(frozen=True)
class MoveCandidate:
    """A move that is worth making, and why."""

    stream: str
    source: str
    target: str
    reason: str


Option = tuple[float, list[MoveCandidate]]
"""The seconds of delay that some moves would save, and those moves."""


def _is_near_overload(worker: WorkerLoad) -> bool:
    """Near shedding frames, so that a smaller gain is worth a move, and sooner."""
    return worker.busiest >= _NEAR_OVERLOAD


def _best_moves(pool: Pool, source: WorkerLoad, movable: Movable) -> list[MoveCandidate]:
    """One move, the two of a swap, or none."""
    streams = movable[source.name]
    if source.drain_reason:
        for stream, demand in streams.items():
            if isinstance(target := pool.place(demand, admitted=True), str):
                return [MoveCandidate(stream, source.name, target, f"{source.name} {source.drain_reason}")]
        return []
    others = (worker for worker in pool.workers.values() if worker is not source and not worker.unschedulable)
    if not _is_near_overload(source):  # A smaller gain is not worth preempting a job.
        others = (worker for worker in others if worker.lent + source.measured < _NEAR_OVERLOAD or not worker.lent)
    by_load = sorted(others, key=lambda each: (round(_use(each, source), 1), each.streams, pool.thermal[each.name]))
    targets = by_load[:_TARGETS_CONSIDERED]
    options = [option for target in targets for option in _moves(pool, source, target, streams)]
    if not options and _is_near_overload(source):
        options = [option for target in targets for option in _swaps(pool, source, target, movable)]
    options.sort(key=lambda option: -option[0])
    nearly_best = (planned for saved_s, planned in options if saved_s >= _NEARLY * options[0][0])
    return min(nearly_best, key=lambda planned: pool.thermal[planned[0].target], default=[])


def is_worth_moving(pool: Pool, demand: Demand, source: WorkerLoad, target: WorkerLoad) -> bool:
    return any(_moves(pool, source, target, {"": demand}))


def _moves(pool: Pool, source: WorkerLoad, target: WorkerLoad, streams: Mapping[str, Demand]) -> Iterator[Option]:
    least_margin = _URGENT_MARGIN if _is_near_overload(source) else MARGIN
    is_crowded = source.streams >= target.streams + 2 and not _is_near_overload(target)
    if source.busiest < _use(target, source) + least_margin and not is_crowded:
        return
    for stream, demand in streams.items():
        lighter, heavier = pool.with_stream(source, demand, times=-1), pool.with_stream(target, demand)
        if not _may_move(pool, demand, source, target) or heavier.reserved > max(ADMISSION_LIMIT, lighter.reserved):
            continue
        saved_s = _saved_s((source, target), (lighter, heavier))
        # A large stream keeps the whole margin, or noise in its own cost would send it back and forth.
        margin = max(least_margin, min(MARGIN, (source.busiest - _use(lighter, source)) / 2))
        helps = _use(heavier, source) + margin <= source.busiest
        does_no_harm = heavier.busiest <= max(source.busiest, target.busiest + _EVEN)
        if helps and does_no_harm and saved_s > _cost_s(demand, target):
            yield saved_s, [MoveCandidate(stream, source.name, target.name, _reason(source, target, saved_s))]
        # Too small a step to set off a move back. It limits how many cameras one crash can touch.
        elif is_crowded and heavier.busiest <= lighter.busiest + _EVEN and saved_s > -_PAUSE_S * _HORIZON_S:
            reason = f"{source.name} had {source.streams} streams and {target.name} had {target.streams}"
            yield 0.0, [MoveCandidate(stream, source.name, target.name, reason)]


def _swaps(pool: Pool, source: WorkerLoad, target: WorkerLoad, movable: Movable) -> Iterator[Option]:
    """For when neither has room for one more: streams heavy in what the source lacks, against light ones."""

    def weight(entry: tuple[str, Demand]) -> float:
        return _use(pool.with_stream(source, entry[1]), source)

    outward = heapq.nlargest(_SWAPS_CONSIDERED, movable[source.name].items(), key=weight)
    inward = heapq.nsmallest(_SWAPS_CONSIDERED, movable.get(target.name, {}).items(), key=weight)
    for (given, giving), (taken, taking) in itertools.product(outward, inward):
        after = (
            pool.with_stream(pool.with_stream(source, giving, times=-1), taking),
            pool.with_stream(pool.with_stream(target, taking, times=-1), giving),
        )
        saved_s = _saved_s((source, target), after)
        if (
            max(each.busiest for each in after) + _URGENT_MARGIN <= max(source.busiest, target.busiest)
            and max(each.reserved for each in after) <= max(ADMISSION_LIMIT, source.reserved, target.reserved)
            and saved_s > _cost_s(giving, target) + _cost_s(taking, source)
            and _may_move(pool, giving, source, target)
            and _may_move(pool, taking, target, source)
        ):
            there = MoveCandidate(given, source.name, target.name, _reason(source, target, saved_s))
            back = MoveCandidate(taken, target.name, source.name, f"it made room for one of {source.name}'s")
            yield saved_s, [there, back]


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


@dataclass
class Rebalancer:
    """Proposes moves. It remembers only what hysteresis needs, so a restart merely makes it wait a little."""

    policy: PlacementPolicy = Pool
    _tried_s: dict[str, float] = field(default_factory=dict)
    _uneven_since_s: dict[tuple[str, str], float] = field(default_factory=dict)
    """By group and worker."""

    def note_move(self, stream: str, now_s: float) -> None:
        self._tried_s[stream] = now_s

    def plan(
        self, records: Records, membership: Membership, under_way: Collection[str], now_s: float
    ) -> list[MoveCandidate]:
        self._tried_s = {name: at_s for name, at_s in self._tried_s.items() if now_s - at_s < COOL_DOWN_S}
        whole, uneven_since_s = self.policy(records, membership), dict[tuple[str, str], float]()
        choices = []
        for group, (pool, movable) in _by_view(whole, _movable(records, whole)).items():
            eligible = {
                worker: {
                    stream: demand
                    for stream, demand in streams.items()
                    if stream not in under_way and self._has_cooled_down(stream, pool.workers[worker], now_s)
                }
                for worker, streams in movable.items()
            }
            sources = []
            for worker in (pool.workers[name] for name in eligible):
                if _best_moves(pool, worker, eligible):
                    since_s = uneven_since_s[group, worker.name] = self._uneven_since_s.get((group, worker.name), now_s)
                    if now_s - since_s >= _patience_s(worker):
                        sources.append(worker.name)
            choices.append((pool, eligible, sources))
        self._uneven_since_s = uneven_since_s
        if any(not records.assignment(stream).move for stream in under_way):
            return []  # The pool cannot count a move until it is reserved.
        for pool, eligible, sources in choices:  # One group at a time, since no view has the moves of another.
            commitments = Commitments(Tenancy(pool, records, membership)) if sources and is_shared(records) else None
            if planned := _plan_moves(pool, eligible, sources, commitments, len(under_way)):
                return planned
        return []

    def _has_cooled_down(self, stream: str, source: WorkerLoad, now_s: float) -> bool:
        usual_s = _URGENT_COOL_DOWN_S if _is_near_overload(source) else COOL_DOWN_S
        pause_s = _RETRY_DRAIN_S if source.drain_reason else usual_s
        return now_s - self._tried_s.get(stream, -math.inf) >= pause_s


def _plan_moves(
    pool: Pool, eligible: Movable, sources: list[str], commitments: Commitments | None, under_way: int
) -> list[MoveCandidate]:
    planned: list[MoveCandidate] = []
    while sources:
        source = max((pool.workers[name] for name in sources), key=lambda each: (bool(each.drain_reason), each.busiest))
        room = (MAX_DRAINING_MOVES if source.drain_reason else MAX_MOVES) - under_way - len(planned)
        moves = _best_moves(pool, source, eligible) if room > 0 else []
        if not 0 < len(moves) <= room:
            sources.remove(source.name)
            continue
        if commitments and not source.drain_reason and not _commit_if_fair(commitments, moves, eligible):
            continue
        for move in moves:
            demand = eligible[move.source].pop(move.stream)
            pool.add(move.source, demand, times=-1)
            pool.add(move.target, demand)
        planned += moves
    return planned


def _commit_if_fair(commitments: Commitments, moves: list[MoveCandidate], eligible: Movable) -> bool:
    """A move that would break a guarantee is ruled out, or it would be undone at once."""
    for move in moves:
        if commitments.violates_guarantee(move.target, eligible[move.source][move.stream]):
            del eligible[move.source][move.stream]
            return False
    for move in moves:
        commitments.remove(move.stream, move.source)
        commitments.add(move.stream, eligible[move.source][move.stream], move.target)
    return True


def _patience_s(source: WorkerLoad) -> float:
    if source.drain_reason:
        return 0.0 if source.drain_reason == DRAINING else _LOST_BROKER_PATIENCE_S
    return _URGENT_PATIENCE_S if _is_near_overload(source) else PATIENCE_S


def _by_view(pool: Pool, movable: Movable) -> dict[str, tuple[Pool, Movable]]:
    """Groups streams by the video jobs that would yield to them, each with the pool without those. Jobs come last."""
    jobs = [demand for _, demand in pool.placed.values() if demand.is_job]
    owners = {job.tenant for job in jobs if job.has_guarantee}
    groups, samples = defaultdict[str, Movable](dict), dict[str, Demand]()
    for worker, streams in movable.items():
        for stream, demand in streams.items():
            group = "jobs" if demand.is_job else f"streams of {demand.tenant}" if demand.tenant in owners else "streams"
            groups[group].setdefault(worker, {})[stream] = samples[group] = demand
    order = sorted(groups, key=lambda group: samples[group].is_job)
    return {group: (pool.without(pool.jobs_yielding_to(samples[group])), groups[group]) for group in order}


def _movable(records: Records, pool: Pool) -> Movable:
    by_worker: Movable = {}
    for stream in records.of(StreamRecord).values():
        assignment = records.assignment(stream.name)
        worker = pool.workers.get(assignment.worker or "")
        if worker and not assignment.move and worker.member.runs(stream.name) and (demand := pool.demand(stream)):
            by_worker.setdefault(worker.name, {})[stream.name] = demand
    return by_worker
