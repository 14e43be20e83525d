"""Which streams should move: off a draining worker, or to where their frames would wait less.

A worker is two queues, its slots and its link. At the utilisation u, a queue with steady service
holds u^2 / 2(1 - u) waiting frames, which by Little's law is the delay that it causes each second.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from dualplane.policy.loads import Demand, WorkerLoad
from dualplane.policy.placement import ADMISSION_LIMIT, Pool
from dualplane.policy.records import Records
from dualplane.policy.roster import Roster
from dualplane.schemas.records import StreamRecord

MAX_MOVES = 4
MAX_DRAINING_MOVES = 16
COOL_DOWN_S = 30.0
PATIENCE_S = 5.0
"""For how long a worker must be the worse place before anything leaves it."""
MARGIN = 0.15
"""In what the source is shortest of, the target with the stream must be this much less busy than the source is now."""
PRESSING = 0.8
"""A worker this busy is near shedding frames, so the three limits above give way to the next three."""
_PRESSING_COOL_DOWN_S = 8.0
_PRESSING_PATIENCE_S = 1.0
_PRESSING_MARGIN = 0.05

_RETRY_DRAIN_S = 2.0
_HORIZON_S = 60.0
_PAUSE_S = 0.05
_COLD_MODEL_COST_S = 2.0
_SATURATED = 0.95
_EVEN = 0.05
_NEARLY = 0.9
_TARGETS_CONSIDERED = 3


@dataclass(frozen=True)
class Advice:
    stream: str
    source: str
    target: str
    reason: str


@dataclass
class Rebalancer:
    """Remembers only what hysteresis needs, so a restart merely makes it wait a little."""

    _tried_s: dict[str, float] = field(default_factory=dict)
    _uneven_since_s: dict[str, float] = field(default_factory=dict)

    def note_move(self, stream: str, now_s: float) -> None:
        self._tried_s[stream] = now_s

    def advise(self, records: Records, roster: Roster, under_way: Collection[str], now_s: float) -> list[Advice]:
        self._tried_s = {name: at_s for name, at_s in self._tried_s.items() if now_s - at_s < COOL_DOWN_S}
        pool, advice = Pool(records, roster), list[Advice]()
        rested = {
            worker: {
                stream: demand
                for stream, demand in streams.items()
                if stream not in under_way and self._has_rested(stream, pool.workers[worker], now_s)
            }
            for worker, streams in _movable(records, pool).items()
        }
        uneven = [worker for worker, streams in rested.items() if _best_move(pool, pool.workers[worker], streams)]
        self._uneven_since_s = {worker: self._uneven_since_s.get(worker, now_s) for worker in uneven}
        if any(not records.assignment(stream).move for stream in under_way):
            return []  # The pool cannot count a move until it is reserved.
        sources = [name for name in uneven if now_s - self._uneven_since_s[name] >= _patience_s(pool.workers[name])]
        while sources:
            source = max(
                (pool.workers[name] for name in sources), key=lambda worker: (bool(worker.shunned), worker.busiest)
            )
            has_room = len(under_way) + len(advice) < (MAX_DRAINING_MOVES if source.shunned else MAX_MOVES)
            if has_room and (move := _best_move(pool, source, rested[source.name])):
                demand = rested[source.name].pop(move.stream)
                pool.add(move.source, demand, times=-1)
                pool.add(move.target, demand)
                advice.append(move)
            else:
                sources.remove(source.name)
        return advice

    def _has_rested(self, stream: str, source: WorkerLoad, now_s: float) -> bool:
        rest_s = _RETRY_DRAIN_S if source.shunned else _PRESSING_COOL_DOWN_S if _is_pressed(source) else COOL_DOWN_S
        return now_s - self._tried_s.get(stream, -math.inf) >= rest_s


def _is_pressed(worker: WorkerLoad) -> bool:
    return worker.busiest >= PRESSING


def _patience_s(source: WorkerLoad) -> float:
    return 0.0 if source.shunned else _PRESSING_PATIENCE_S if _is_pressed(source) else PATIENCE_S


def _movable(records: Records, pool: Pool) -> dict[str, dict[str, Demand]]:
    by_worker: dict[str, dict[str, Demand]] = {}
    for stream in records.of(StreamRecord).values():
        assignment = records.assignment(stream.name)
        worker = pool.workers.get(assignment.worker or "")
        if worker and not assignment.move and worker.member.runs(stream.name) and (demand := pool.demand(stream)):
            by_worker.setdefault(worker.name, {})[stream.name] = demand
    return by_worker


def _best_move(pool: Pool, source: WorkerLoad, streams: dict[str, Demand]) -> Advice | None:
    if source.shunned:
        for stream, demand in streams.items():
            if isinstance(target := pool.place(demand, admitted=True), str):
                return Advice(stream, source.name, target, f"{source.name} {source.shunned}")
        return None
    others = [worker for worker in pool.workers.values() if worker is not source and not worker.unfit]
    others.sort(key=lambda worker: (round(_use(worker, source), 1), worker.streams, pool.heat[worker.name]))
    moves = sorted(_worthwhile(pool, source, others[:_TARGETS_CONSIDERED], streams), key=lambda move: -move[0])
    nearly_best = (advice for saved_s, advice in moves if saved_s >= _NEARLY * moves[0][0])
    return min(nearly_best, key=lambda advice: pool.heat[advice.target], default=None)


def _worthwhile(
    pool: Pool, source: WorkerLoad, targets: list[WorkerLoad], streams: dict[str, Demand]
) -> Iterator[tuple[float, Advice]]:
    """Each move that is worth making, with the seconds of delay that it would save."""
    for target in targets:
        least_margin = _PRESSING_MARGIN if _is_pressed(source) else MARGIN
        if source.busiest < _use(target, source) + least_margin and source.streams < target.streams + 2:
            continue
        for stream, demand in streams.items():
            lighter, heavier = pool.with_stream(source, demand, times=-1), pool.with_stream(target, demand)
            if (
                pool.objection(demand, target, admitted=True)
                or heavier.reserved > max(ADMISSION_LIMIT, lighter.reserved)
                or (pool.is_in_time(demand, source) and not pool.is_in_time(demand, target))
            ):
                continue
            saved_s = _HORIZON_S * (_waiting(source) + _waiting(target) - _waiting(lighter) - _waiting(heavier))
            # A large stream keeps the whole margin, or noise in its own cost would send it back and forth.
            margin = max(least_margin, min(MARGIN, (source.busiest - _use(lighter, source)) / 2))
            is_relief = _use(heavier, source) + margin <= source.busiest
            if (
                is_relief
                and heavier.busiest <= max(source.busiest, target.busiest + _EVEN)
                and saved_s > _cost_s(demand, target)
            ):
                yield saved_s, Advice(stream, source.name, target.name, _reason(source, target, saved_s))
            # Too small a step to set off a move back. It limits how many cameras one crash can touch.
            elif (
                source.streams >= target.streams + 2
                and heavier.busiest <= lighter.busiest + _EVEN
                and saved_s > -_PAUSE_S * _HORIZON_S
            ):
                reason = f"{source.name} had {source.streams} streams and {target.name} had {target.streams}"
                yield 0.0, Advice(stream, source.name, target.name, reason)


def _use(worker: WorkerLoad, source: WorkerLoad) -> float:
    """Of what the source is shortest of, so that a full link and full devices can trade streams."""
    return worker.link if source.link > source.measured else worker.measured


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
