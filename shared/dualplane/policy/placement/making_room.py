"""Gathers scattered room: a stream that fits on no worker may fit once a few smaller ones have moved."""

import heapq
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dualplane.policy.placement.loads import Demand, WorkerLoad
from dualplane.policy.placement.pool import Pool
from dualplane.policy.placement.rules import ADMISSION_LIMIT

_MOST_MOVES = 4
_WORKERS_TRIED = 4


class Room(NamedTuple):
    """Where the stream would fit."""

    worker: str
    moves: dict[str, str]
    """The streams that would have to leave it, each with its target."""


def find_room(pool: Pool, demand: Demand, may_move: Callable[[str], bool]) -> Room | None:
    """By the fewest moves, of its own tenant's streams. None takes a worker past the admission limit, or fills a link.

    Room that other tenants owe it is for `tenancy` to gather, which keeps their guarantees.
    """

    def reserved_with_it(name: str) -> float:
        return pool.with_stream(pool.workers[name], demand).reserved

    hosts = heapq.nsmallest(_WORKERS_TRIED, pool.eligible(demand, pool.workers), key=reserved_with_it)
    roomiest = heapq.nsmallest(_WORKERS_TRIED + 1, pool.workers.values(), key=lambda each: each.reserved)
    own = {name: each for name, each in pool.placed.items() if each[1].tenant == demand.tenant}
    rooms = []
    for host in hosts:
        streams = {name: its for name, (worker, its) in own.items() if worker == host and may_move(name)}
        targets = {each.name: each for each in roomiest if each.name != host}
        if moves := _clear(pool, pool.with_stream(pool.workers[host], demand), streams, targets):
            rooms.append(Room(host, moves))
    return min(rooms, key=lambda room: len(room.moves), default=None)


def _clear(pool: Pool, host: WorkerLoad, streams: dict[str, Demand], targets: dict[str, WorkerLoad]) -> dict[str, str]:
    """The moves that would bring the host within the limit, or none."""

    def options() -> Iterator[tuple[float, float, str, str]]:
        for stream, demand in streams.items():
            excess = max(pool.with_stream(host, demand, times=-1).reserved - ADMISSION_LIMIT, 0.0)
            for target in targets.values() if demand.reserved_fps else ():
                after = pool.with_stream(target, demand)
                # The host is overloaded until it has left, so that must not wait for a model to load.
                is_quick = not host.member.runs(stream) or all(map(target.member.times_s, demand.identities))
                objection = pool.why_not(demand, target, any_in_time=pool.is_in_time(demand, host))
                if is_quick and after.link <= 1 and not objection:
                    yield excess, max(after.expected, after.expected_link), stream, target.name

    moves: dict[str, str] = {}
    while host.reserved > ADMISSION_LIMIT:
        if len(moves) == _MOST_MOVES or not (best := min(options(), default=None)):
            return {}
        *_, stream, target = best
        moves[stream], demand = target, streams.pop(stream)
        host, targets[target] = pool.with_stream(host, demand, times=-1), pool.with_stream(targets[target], demand)
    return moves
