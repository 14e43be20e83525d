"""The scheduler's first decision: which assignments should change."""

import heapq
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from dualplane.policy.placement import Pool, Unplaced
from dualplane.policy.records import Records
from dualplane.policy.roster import Member, Roster
from dualplane.schemas.control import AbortMove, ProposeMove
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records import Assignment, Move, StreamRecord, TenantRecord

_MOVES_KEPT = 5
_USUAL_CORES = 0.03  # For decoding a source that has not been measured.


@dataclass
class Plan:
    write: list[Assignment] = field(default_factory=list)
    delete: list[str] = field(default_factory=list)


def plan_assignments(records: Records, roster: Roster, requests: Iterable[ProposeMove | AbortMove], now: float) -> Plan:
    """`now` is Unix time, and is only recorded."""
    planner = _Planner(records, roster, now)
    planner.follow_holders()
    planner.place_homeless()
    planner.admit_new_rates()
    planner.consider(requests)
    planner.call_off_hopeless_moves()
    planner.feed_sources()
    return Plan(
        write=[new for new in planner.assignments.values() if _is_news(new, records)],
        delete=[name for name in records.of(Assignment) if records.was_deleted(StreamRecord, name)],
    )


def _is_news(new: Assignment, records: Records) -> bool:
    old = records.assignment(new.name)
    if new is old:
        return False
    if new.refused and records.revision(Assignment, new.name) != records.epoch(new.name):
        return True  # The stream has changed, and its producer waits for a verdict that is newer.
    # The figure in a refusal follows every measurement, which is not worth a write each time.
    before, after = (
        each.model_copy(update={"reason": re.sub(r"room for \S+", "", each.reason or "")}) for each in (old, new)
    )
    return before != after


class _Planner:
    def __init__(self, records: Records, roster: Roster, now: float) -> None:
        self._now = now
        self._records = records
        self._roster = roster
        self._streams = records.of(StreamRecord)
        self._pool = Pool(records, roster)
        self.assignments = {name: records.assignment(name) for name in self._streams}

    def follow_holders(self) -> None:
        """The broker's lease decides who runs a stream. That commits a move, and spares a worker that was cut off."""
        for worker in self._roster.alive("worker"):
            for name in worker.streams:
                assignment = self.assignments.get(name)
                if assignment is None or assignment.worker == worker.name or not worker.runs(name):
                    continue
                assigned = self._pool.workers.get(assignment.worker or "")
                if assigned is None or not assigned.member.runs(name):
                    self._give(name, worker.name, f"{worker.name} turned out to hold it")

    def place_homeless(self) -> None:
        homeless = [stream for stream in self._streams.values() if self._needs_worker(stream)]
        for stream in self._in_turn(homeless):
            demand, assignment = self._pool.demand(stream), self.assignments[stream.name]
            owner = self._pool.workers.get(assignment.worker or "")
            fault = (owner.unfit or "could not load the model") if owner else "was gone"
            if assignment.move and self._can_take(assignment.move.target):
                choice: str | Unplaced = assignment.move.target
            elif demand is None:
                choice = Unplaced(f"model {stream.spec.model} is gone; apply it again", True)
            else:
                choice = self._pool.place(demand, admitted=assignment.admitted)
            if isinstance(choice, str):
                self._give(stream.name, choice, f"{assignment.worker} {fault}")
            elif owner is None or not owner.unfit:  # Else it stays, and resumes by itself when RabbitMQ is back.
                self._update(stream.name, worker=None, move=None, reason=choice.reason, refused=choice.refused)

    def admit_new_rates(self) -> None:
        """A stream that asks for more than fits keeps running, with what it had reserved."""
        for name, stream in self._streams.items():
            assignment, fps = self.assignments[name], stream.spec.declared_fps or 0.0
            worker = self._pool.workers.get(assignment.worker or "")
            if worker is None or (fps == assignment.admitted_fps and not assignment.refused):
                continue
            if (before := self._pool.demand(stream)) is None or worker.unfit:
                continue
            after, without = replace(before, reserved_fps=fps), self._pool.with_stream(worker, before, times=-1)
            if objection := self._pool.objection(after, without, admitted=fps <= before.reserved_fps):
                self._update(name, refused=True, reason=f"{worker.name} {objection}")
            else:
                self._pool.workers[worker.name] = self._pool.with_stream(without, after)
                self._update(name, admitted_fps=fps, refused=False, reason=None)

    def consider(self, requests: Iterable[ProposeMove | AbortMove]) -> None:
        for request in requests:
            assignment = self.assignments.get(request.stream)
            if assignment is None or request.epoch != self._records.epoch(request.stream):
                continue
            if isinstance(request, AbortMove):
                self._update(request.stream, move=None)
            elif assignment.move is None and assignment.worker == request.move.source != request.move.target:
                self._update(request.stream, move=request.move)

    def call_off_hopeless_moves(self) -> None:
        undriven = self._roster.none_left("migrator")
        for name, assignment in self.assignments.items():
            if assignment.move and (undriven or not self._can_take(assignment.move.target)):
                self._update(name, move=None)

    def feed_sources(self) -> None:
        ingests = {member.name: member for member in self._roster.alive("ingest")}
        players = {name: ingest.name for ingest in ingests.values() for name in ingest.streams if ingest.runs(name)}
        cores = self._decoding_by_ingest(ingests)
        for name, stream in self._streams.items():
            assignment, source = self.assignments[name], stream.spec.source
            holder = ingests.get(assignment.ingest or "")
            report = holder and holder.streams.get(name)
            if source is None or (assignment.finished_source == source and not stream.spec.loops):
                if assignment.ingest:
                    self._update(name, ingest=None)
            elif report and report.state == "finished" and report.epoch == self._records.epoch(name):
                self._update(name, ingest=None, finished_source=source)
            elif (playing := players.get(name)) and not (holder and holder.runs(name)):
                self._update(name, ingest=playing)  # It was only cut off, and the source goes on in the same run.
            elif ingests and self._needs_ingest(assignment):
                chosen = min(ingests, key=lambda each: (cores[each] + _USUAL_CORES) / ingests[each].heartbeat.cores)
                cores[chosen] += _USUAL_CORES
                self._update(name, ingest=chosen, finished_source=None)

    def _decoding_by_ingest(self, ingests: dict[str, Member]) -> dict[str, float]:
        cores = dict.fromkeys(ingests, 0.0)
        for name, assignment in self.assignments.items():
            if assignment.ingest in ingests:
                report = ingests[assignment.ingest].streams.get(name)
                cores[assignment.ingest] += (report.decode_cores if report else None) or _USUAL_CORES
        return cores

    def _needs_worker(self, stream: StreamRecord) -> bool:
        name = self.assignments[stream.name].worker
        if name is None or self._roster.is_dead("worker", name):
            return True
        worker = self._pool.workers.get(name)
        if worker is None or worker.member.runs(stream.name):
            return False
        report = worker.member.streams.get(stream.name)
        stranded = worker.unfit is not None and self.assignments[stream.name].move is None
        return stranded or (report is not None and report.state == "failed")

    def _needs_ingest(self, assignment: Assignment) -> bool:
        if assignment.ingest is not None:
            return self._roster.is_dead("ingest", assignment.ingest)
        # Not before a worker is ready, or a live source's first frames would all be late.
        worker = self._roster.find("worker", assignment.worker)
        return worker is not None and worker.runs(assignment.name)

    def _in_turn(self, homeless: list[StreamRecord]) -> Iterator[StreamRecord]:
        """Admitted streams first. Then always a stream of the tenant that is furthest below its guarantee."""
        waiting: defaultdict[str, deque[StreamRecord]] = defaultdict(deque)
        for stream in homeless:
            if self.assignments[stream.name].admitted:
                yield stream
            else:
                waiting[tenant_of(stream.name)].append(stream)
        if not waiting:
            return
        surplus = {tenant: -self._guaranteed(tenant) for tenant in waiting}
        for stream in self._streams.values():
            if tenant_of(stream.name) in surplus:
                surplus[tenant_of(stream.name)] += self._share(stream)
        turns = sorted((share, tenant) for tenant, share in surplus.items())
        while turns:
            share, tenant = heapq.heappop(turns)
            stream = waiting[tenant].popleft()
            yield stream
            if waiting[tenant]:
                heapq.heappush(turns, (share + self._share(stream), tenant))

    def _guaranteed(self, tenant: str) -> float:
        record = self._records.of(TenantRecord).get(tenant)
        return record.spec.guaranteed if record and isinstance(record.spec.guaranteed, float) else 0.0

    def _share(self, stream: StreamRecord) -> float:
        """What the stream has reserved, as a share of the pool."""
        worker = self._pool.workers.get(self.assignments[stream.name].worker or "")
        demand = self._pool.demand(stream)
        if worker is None or demand is None:
            return 0.0
        return demand.reserved_fps * self._pool.frame_cost(demand, worker) / len(self._pool.workers)

    def _can_take(self, name: str) -> bool:
        return name in self._pool.workers and not self._pool.workers[name].unfit

    def _give(self, stream: str, worker: str, why: str) -> None:
        old = self.assignments[stream]
        planned = old.move if old.move and old.move.target == worker else None
        moves = old.moves
        if old.worker is not None:
            move = planned or Move(source=old.worker, target=worker, reason=why, at=self._now)
            moves = (*moves, move)[-_MOVES_KEPT:]
        demand = self._pool.demand(self._streams[stream])
        fps = demand.reserved_fps if demand else 0.0
        self._update(stream, worker=worker, move=None, moves=moves, admitted_fps=fps, refused=False, reason=None)
        if demand and not planned:
            self._pool.add(worker, demand)

    def _update(self, stream: str, **fields: object) -> None:
        self.assignments[stream] = self.assignments[stream].model_copy(update=fields)
