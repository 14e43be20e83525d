"""When streams move: the delays and limits that keep the moves that `move_selection` finds from becoming churn."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.migration.forecast import Forecaster
from dualplane.policy.migration.move_selection import NEAR_OVERLOAD, Movable, MoveCandidate, MoveSelector
from dualplane.policy.placement.loads import DRAINING, Demand
from dualplane.policy.placement.pool import PlacementPolicy, Pool
from dualplane.policy.tenancy.commitments import Commitments
from dualplane.policy.tenancy.entitlements import Tenancy, is_shared
from dualplane.schemas.records.cluster import StreamRecord

MAX_MOVES = 4
MAX_DRAINING_MOVES = 16
COOL_DOWN_S = 30.0
PATIENCE_S = 5.0
"""For how long a worker must be the worse place before anything leaves it."""

_FULL = 0.95


class _Urgency(NamedTuple):
    patience_s: float
    cool_down_s: float
    max_moves: int


_USUAL = _Urgency(PATIENCE_S, COOL_DOWN_S, MAX_MOVES)
_NEAR_OVERLOAD = _Urgency(1.0, 8.0, MAX_MOVES)
_OVERLOAD = _Urgency(0.0, 4.0, 8)
_DRAINING = _Urgency(0.0, 2.0, MAX_DRAINING_MOVES)
_LOST_BROKER = _DRAINING._replace(patience_s=10.0)
"""Workers notice a broker's going and its return seconds apart."""


def _urgency(selector: MoveSelector, worker: str) -> _Urgency:
    if reason := selector.pool.workers[worker].drain_reason:
        return _DRAINING if reason == DRAINING else _LOST_BROKER
    # With no room anywhere a move only shares the loss out, and its frames cross a full link twice.
    load = selector.queues.soon(worker) if selector.queues.has_room else 0.0
    return _OVERLOAD if load >= _FULL else _NEAR_OVERLOAD if load >= NEAR_OVERLOAD else _USUAL


@dataclass
class Rebalancer:
    """Proposes moves. After a restart it waits a little, and has to learn the peaks again."""

    policy: PlacementPolicy = Pool
    _forecaster: Forecaster = field(default_factory=Forecaster)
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
        forecast, choices = self._forecaster.forecast(whole, now_s), []
        for group, (pool, movable) in _by_view(whole, _movable(records, whole)).items():
            selector = MoveSelector(pool, forecast)
            urgencies = {worker: _urgency(selector, worker) for worker in movable}
            eligible = {
                worker: {
                    stream: demand
                    for stream, demand in streams.items()
                    if stream not in under_way and self._has_settled(stream, pool, urgencies[worker], now_s)
                }
                for worker, streams in movable.items()
            }
            sources = {}
            for worker, urgency in urgencies.items():
                if selector.best_moves(pool.workers[worker], eligible):
                    since_s = uneven_since_s[group, worker] = self._uneven_since_s.get((group, worker), now_s)
                    if now_s - since_s >= urgency.patience_s:
                        sources[worker] = urgency.max_moves - len(under_way)
            choices.append((selector, eligible, sources))
        self._uneven_since_s = uneven_since_s
        if any(not records.assignment(stream).move for stream in under_way):
            return []  # The pool cannot count a move until it is reserved.
        for selector, eligible, sources in choices:  # One group at a time, since no view has the moves of another.
            is_checked = sources and is_shared(records)
            commitments = Commitments(Tenancy(selector.pool, records, membership)) if is_checked else None
            if planned := _plan_moves(selector, eligible, sources, commitments):
                return planned
        return []

    def _has_settled(self, stream: str, pool: Pool, urgency: _Urgency, now_s: float) -> bool:
        """One that has moved and is still behind would only take its backlog to another link."""
        if stream not in self._tried_s:
            return True
        worker, demand = pool.placed[stream]
        latency_ms = pool.workers[worker].member.streams[stream].latency_ms
        is_behind = latency_ms and latency_ms[0] > 1000 * demand.deadline_s and not pool.workers[worker].drain_reason
        return not is_behind and now_s - self._tried_s[stream] >= urgency.cool_down_s


def _plan_moves(
    selector: MoveSelector, eligible: Movable, sources: dict[str, int], commitments: Commitments | None
) -> list[MoveCandidate]:
    """Each source comes with the most moves that may be planned in all, as long as one of them is for its sake."""
    planned: list[MoveCandidate] = []
    while sources:
        workers = (selector.pool.workers[name] for name in sources)
        source = max(workers, key=lambda each: (bool(each.drain_reason), selector.queues.soon(each.name)))
        room = sources[source.name] - len(planned)
        moves = selector.best_moves(source, eligible) if room > 0 else []
        if not 0 < len(moves) <= room:
            del sources[source.name]
            continue
        if commitments and not source.drain_reason and not _commit_if_fair(commitments, moves, eligible):
            continue
        for move in moves:
            selector.apply(move, eligible[move.source].pop(move.stream))
        planned += moves
    return planned


def _commit_if_fair(commitments: Commitments, moves: list[MoveCandidate], eligible: Movable) -> bool:
    """A move that would break a guarantee is ruled out, or it would be undone at once."""
    for move in moves:
        if not commitments.allows_move(eligible[move.source][move.stream], move.source, move.target):
            del eligible[move.source][move.stream]
            return False
    for move in moves:
        commitments.remove(move.stream, move.source)
        commitments.add(move.stream, eligible[move.source][move.stream], move.target)
    return True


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
        if worker and not assignment.move and worker.member.runs(stream.name) and stream.name in pool.placed:
            by_worker.setdefault(worker.name, {})[stream.name] = pool.placed[stream.name][1]
    return by_worker
