"""When streams move: the patience, the rest and the limits that keep relief from becoming churn."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.migration.move_selection import MoveCandidate, best_moves, is_near_overload
from dualplane.policy.placement.loads import DRAINING, Demand, WorkerLoad
from dualplane.policy.placement.pool import Pool
from dualplane.policy.tenancy.commitments import Commitments
from dualplane.policy.tenancy.entitlements import Tenancy, is_shared
from dualplane.schemas.records.cluster import StreamRecord

MAX_MOVES = 4
MAX_DRAINING_MOVES = 16
COOL_DOWN_S = 30.0
PATIENCE_S = 5.0
"""For how long a worker must be the worse place before anything leaves it."""

_PRESSING_COOL_DOWN_S = 8.0
_PRESSING_PATIENCE_S = 1.0
_RETRY_DRAIN_S = 2.0
_LOST_BROKER_PATIENCE_S = 10.0
"""Workers notice a broker's going and its return seconds apart."""

_Streams = dict[str, dict[str, Demand]]
"""By worker, and then by stream."""


@dataclass
class Rebalancer:
    """Remembers only what hysteresis needs, so a restart merely makes it wait a little."""

    _tried_s: dict[str, float] = field(default_factory=dict)
    _uneven_since_s: dict[tuple[str, str], float] = field(default_factory=dict)
    """By group and worker."""

    def note_move(self, stream: str, now_s: float) -> None:
        self._tried_s[stream] = now_s

    def plan(
        self, records: Records, membership: Membership, under_way: Collection[str], now_s: float
    ) -> list[MoveCandidate]:
        self._tried_s = {name: at_s for name, at_s in self._tried_s.items() if now_s - at_s < COOL_DOWN_S}
        whole, uneven_since_s = Pool(records, membership), dict[tuple[str, str], float]()
        choices = []
        for group, (pool, movable) in _by_view(whole, _movable(records, whole)).items():
            rested = {
                worker: {
                    stream: demand
                    for stream, demand in streams.items()
                    if stream not in under_way and self._has_rested(stream, pool.workers[worker], now_s)
                }
                for worker, streams in movable.items()
            }
            sources = []
            for worker in (pool.workers[name] for name in rested):
                if best_moves(pool, worker, rested):
                    since_s = uneven_since_s[group, worker.name] = self._uneven_since_s.get((group, worker.name), now_s)
                    if now_s - since_s >= _patience_s(worker):
                        sources.append(worker.name)
            choices.append((pool, rested, sources))
        self._uneven_since_s = uneven_since_s
        if any(not records.assignment(stream).move for stream in under_way):
            return []  # The pool cannot count a move until it is reserved.
        # One group at a time, since no view has the moves of another.
        plans = (self._plan(records, membership, *choice, len(under_way)) for choice in choices)
        return next(filter(None, plans), [])

    def _plan(
        self, records: Records, membership: Membership, pool: Pool, rested: _Streams, sources: list[str], under_way: int
    ) -> list[MoveCandidate]:
        advice: list[MoveCandidate] = []
        crowding = Commitments(Tenancy(pool, records, membership)) if sources and is_shared(records) else None
        while sources:
            source = max(
                (pool.workers[name] for name in sources), key=lambda worker: (bool(worker.shunned), worker.busiest)
            )
            room = (MAX_DRAINING_MOVES if source.shunned else MAX_MOVES) - under_way - len(advice)
            moves = best_moves(pool, source, rested) if room > 0 else []
            if not 0 < len(moves) <= room:
                sources.remove(source.name)
                continue
            if crowding and not source.shunned and not _make_way(crowding, moves, rested):
                continue
            for move in moves:
                demand = rested[move.source].pop(move.stream)
                pool.add(move.source, demand, times=-1)
                pool.add(move.target, demand)
            advice += moves
        return advice

    def _has_rested(self, stream: str, source: WorkerLoad, now_s: float) -> bool:
        rest_s = (
            _RETRY_DRAIN_S if source.shunned else _PRESSING_COOL_DOWN_S if is_near_overload(source) else COOL_DOWN_S
        )
        return now_s - self._tried_s.get(stream, -math.inf) >= rest_s


def _make_way(crowding: Commitments, moves: list[MoveCandidate], rested: _Streams) -> bool:
    """A move that would crowd an owner is ruled out, or it would be undone at once."""
    for move in moves:
        if crowding.wrongs_an_owner(move.target, rested[move.source][move.stream]):
            del rested[move.source][move.stream]
            return False
    for move in moves:
        crowding.remove(move.stream, move.source)
        crowding.add(move.stream, rested[move.source][move.stream], move.target)
    return True


def _patience_s(source: WorkerLoad) -> float:
    if source.shunned:
        return 0.0 if source.shunned == DRAINING else _LOST_BROKER_PATIENCE_S
    return _PRESSING_PATIENCE_S if is_near_overload(source) else PATIENCE_S


def _by_view(pool: Pool, movable: _Streams) -> dict[str, tuple[Pool, _Streams]]:
    """Groups streams by the video jobs that would yield to them, each with the pool without those. Jobs come last."""
    jobs = [demand for _, demand in pool.placed.values() if demand.is_job]
    owners = {job.tenant for job in jobs if job.has_guarantee}
    groups, samples = defaultdict[str, _Streams](dict), dict[str, Demand]()
    for worker, streams in movable.items():
        for stream, demand in streams.items():
            group = "jobs" if demand.is_job else f"streams of {demand.tenant}" if demand.tenant in owners else "streams"
            groups[group].setdefault(worker, {})[stream] = samples[group] = demand
    order = sorted(groups, key=lambda group: samples[group].is_job)
    return {group: (pool.without(pool.jobs_yielding_to(samples[group])), groups[group]) for group in order}


def _movable(records: Records, pool: Pool) -> _Streams:
    by_worker: _Streams = {}
    for stream in records.of(StreamRecord).values():
        assignment = records.assignment(stream.name)
        worker = pool.workers.get(assignment.worker or "")
        if worker and not assignment.move and worker.member.runs(stream.name) and (demand := pool.demand(stream)):
            by_worker.setdefault(worker.name, {})[stream.name] = demand
    return by_worker
