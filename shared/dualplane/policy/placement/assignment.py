"""The scheduler's first decision: which assignments should change."""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.loads import Demand
from dualplane.policy.placement.pool import Pool, Unplaced, without_figures
from dualplane.policy.placement.sources import assign_sources
from dualplane.policy.tenancy.admission import Admission
from dualplane.policy.tenancy.entitlements import Tenancy
from dualplane.policy.tenancy.reclaiming import Reassignment
from dualplane.schemas.control.messages import AbortMove, ProposeMove
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records.cluster import Assignment, Move, StreamRecord

_MOVES_KEPT = 5
_GONE = "was gone"

Request = ProposeMove | AbortMove | Reassignment


@dataclass
class AssignmentPlan:
    write: list[Assignment] = field(default_factory=list)
    delete: list[str] = field(default_factory=list)


def plan_assignments(
    records: Records, membership: Membership, requests: Iterable[Request], now: float
) -> AssignmentPlan:
    """`now` is Unix time, and is only recorded."""
    planner = _Planner(records, membership, now)
    planner.follow_holders()
    planner.place_homeless()
    planner.admit_new_rates()
    planner.consider(requests)
    planner.call_off_hopeless_moves()
    assignments = planner.assignments | assign_sources(planner.assignments, records, membership)
    return AssignmentPlan(
        write=[new for new in assignments.values() if _is_news(new, records)],
        delete=[name for name in records.of(Assignment) if records.was_deleted(StreamRecord, name)],
    )


def _is_news(new: Assignment, records: Records) -> bool:
    old = records.assignment(new.name)
    if new.refused and records.revision(Assignment, new.name) != records.epoch(new.name):
        return True  # The stream has changed, and its producer waits for a verdict that is newer.
    if new is old:
        return False
    # The figure in a refusal follows every measurement, which is not worth a write each time.
    before, after = (each.model_copy(update={"reason": without_figures(each.reason or "")}) for each in (old, new))
    return before != after


class _Planner:
    def __init__(self, records: Records, membership: Membership, now: float) -> None:
        self._now = now
        self._records = records
        self._membership = membership
        self._streams = records.of(StreamRecord)
        self._pool = Pool(records, membership)
        for name, worker in self._pool.workers.items():
            # One that is back before it was missed has no model loaded, so its streams fail over all the same.
            if worker.member.has_just_restarted and worker.streams and not worker.member.streams:
                self._pool.workers[name] = replace(worker, shunned=_GONE)
        self.assignments = {name: records.assignment(name) for name in self._streams}

    def follow_holders(self) -> None:
        """The broker's lease decides who runs a stream. That commits a move, and spares a worker that was cut off."""
        for worker in self._membership.alive("worker"):
            for name in worker.streams:
                assignment = self.assignments.get(name)
                if assignment is None or assignment.paused or assignment.worker == worker.name or not worker.runs(name):
                    continue
                assigned = self._pool.workers.get(assignment.worker or "")
                if assigned is None or not assigned.member.runs(name):
                    self._give(name, worker.name, f"{worker.name} turned out to hold it")

    def place_homeless(self) -> None:
        homeless = [stream for stream in self._streams.values() if self._needs_worker(stream)]
        for stream in self._in_turn(homeless):
            demand, assignment = self._pool.demand(stream), self.assignments[stream.name]
            owner = self._pool.workers.get(assignment.worker or "")
            fault = (owner.unschedulable or "could not load the model") if owner else _GONE
            if assignment.move and self._can_take(assignment.move.target):
                choice: str | Unplaced = assignment.move.target
            elif demand is None:
                choice = Unplaced(f"model {stream.spec.model} is gone; apply it again", True)
            else:
                choice = (
                    self._pool.place(demand, admitted=True) if assignment.admitted else self._admission.place(demand)
                )
            if isinstance(choice, str):
                self._give(stream.name, choice, f"{assignment.worker} {fault}")
            elif (
                owner is None or not owner.unschedulable
            ):  # Else it stays, and resumes by itself when RabbitMQ is back.
                self._update(stream.name, worker=None, move=None, reason=choice.reason, refused=choice.refused)

    def admit_new_rates(self) -> None:
        """A stream that asks for more than fits keeps running, with what it had reserved."""
        for name, stream in self._streams.items():
            assignment, fps = self.assignments[name], stream.spec.declared_fps or 0.0
            worker = self._pool.workers.get(assignment.worker or "")
            if worker is None or (fps == assignment.admitted_fps and not assignment.refused):
                continue
            if (before := self._pool.demand(stream)) is None or worker.unschedulable or assignment.move:
                continue
            admission, after = self._admission, replace(before, reserved_fps=fps)
            self._count(name, worker.name, before, times=-1)
            if objection := admission.objection(after, worker.name) if fps > before.reserved_fps else None:
                self._count(name, worker.name, before)
                self._update(name, refused=True, reason=objection)
            else:
                self._count(name, worker.name, after)
                self._update(name, admitted_fps=fps, refused=False, reason=None)

    def consider(self, requests: Iterable[Request]) -> None:
        for request in requests:
            assignment = self.assignments.get(request.stream)
            if assignment is None or request.epoch != self._records.epoch(request.stream):
                continue
            if isinstance(request, AbortMove):
                self._update(request.stream, move=None)
            elif isinstance(request, Reassignment):
                self._shift(assignment, request)
            elif assignment.move is None and assignment.worker == request.move.source != request.move.target:
                self._update(request.stream, move=request.move)

    def call_off_hopeless_moves(self) -> None:
        undriven = self._membership.none_left("migrator")
        for name, assignment in self.assignments.items():
            if assignment.move and (undriven or not self._can_take(assignment.move.target)):
                self._update(name, move=None)

    def _shift(self, assignment: Assignment, shift: Reassignment) -> None:
        if shift.target is None:
            self._update(shift.stream, worker=None, move=None, paused=True, refused=True, reason=shift.reason)
        elif assignment.paused and self._can_take(shift.target):
            self._give(shift.stream, shift.target, shift.reason)
        elif assignment.worker and assignment.worker != shift.target and not assignment.move:
            move = Move(source=assignment.worker, target=shift.target, reason=shift.reason, at=self._now)
            self._update(shift.stream, move=move)

    def _needs_worker(self, stream: StreamRecord) -> bool:
        name = self.assignments[stream.name].worker
        if self.assignments[stream.name].paused:
            return False
        if name is None or self._membership.is_dead("worker", name):
            return True
        worker = self._pool.workers.get(name)
        if worker is None or worker.member.runs(stream.name):
            return False
        report = worker.member.streams.get(stream.name)
        stranded = worker.unschedulable is not None and self.assignments[stream.name].move is None
        return stranded or (report is not None and report.state == "failed")

    def _in_turn(self, homeless: list[StreamRecord]) -> Iterator[StreamRecord]:
        """Admitted streams first. Then always a stream of the tenant with the best claim."""
        waiting: defaultdict[str, deque[StreamRecord]] = defaultdict(deque)
        for stream in homeless:
            if self.assignments[stream.name].admitted:
                yield stream
            else:
                waiting[tenant_of(stream.name)].append(stream)
        turns = sorted((self._admission.standing(tenant), tenant) for tenant in waiting)
        while turns:
            _, tenant = heapq.heappop(turns)
            yield waiting[tenant].popleft()
            if waiting[tenant]:
                heapq.heappush(turns, (self._admission.standing(tenant), tenant))

    @cached_property
    def _admission(self) -> Admission:
        """Made when a stream first needs it, as most rounds admit none."""
        return Admission(Tenancy(self._pool, self._records, self._membership))

    def _count(self, stream: str, worker: str, demand: Demand, times: int = 1) -> None:
        self._pool.add(worker, demand, times)
        self._pool.placed[stream] = (worker, demand)
        if "_admission" in vars(self):
            self._admission.add(worker, demand, times)

    def _can_take(self, name: str) -> bool:
        return name in self._pool.workers and not self._pool.workers[name].unschedulable

    def _give(self, stream: str, worker: str, why: str) -> None:
        old = self.assignments[stream]
        planned = old.move if old.move and old.move.target == worker else None
        moves = old.moves
        if old.worker is not None:
            move = planned or Move(source=old.worker, target=worker, reason=why, at=self._now)
            moves = (*moves, move)[-_MOVES_KEPT:]
        demand = self._pool.demand(self._streams[stream])
        fps = demand.reserved_fps if demand else 0.0
        self.assignments[stream] = Assignment(
            name=stream,
            worker=worker,
            moves=moves,
            admitted_fps=fps,
            ingest=old.ingest,
            finished_source=old.finished_source,
        )
        if demand and not planned:
            self._count(stream, worker, demand)

    def _update(self, stream: str, **fields: object) -> None:
        self.assignments[stream] = self.assignments[stream].model_copy(update=fields)
