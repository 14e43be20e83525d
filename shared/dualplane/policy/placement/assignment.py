"""Which assignments should change: each stream's worker, and the ingest service that reads its source."""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.loads import Demand, cost_key
from dualplane.policy.placement.making_room import find_room
from dualplane.policy.placement.pool import PlacementPolicy, Pool, Unplaced, without_figures
from dualplane.policy.streams.tiles import least_fps
from dualplane.policy.tenancy.admission import Admission
from dualplane.policy.tenancy.entitlements import Tenancy
from dualplane.policy.tenancy.reclaiming import Reassignment
from dualplane.schemas.control.messages import AbortMove, ProposeMove
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records.bookmarks import BookmarkRecord
from dualplane.schemas.records.cluster import Assignment, Move, StreamRecord
from dualplane.schemas.site.spec import StreamSpec

USUAL_CORES = 0.03  # For decoding a source that has not been measured.

_MOVES_KEPT = 5
_GONE = "was gone"
_MADE_ROOM = "it made room for a new stream"


def _assign_sources(
    assignments: Mapping[str, Assignment], records: Records, membership: Membership
) -> dict[str, Assignment]:
    """Returns only the assignments that change."""
    ingests = {member.name: member for member in membership.alive("ingest")}
    players = {name: ingest.name for ingest in ingests.values() for name in ingest.streams if ingest.runs(name)}
    cores = _decoding_by_ingest(assignments, ingests)
    changes: dict[str, dict[str, str | None]] = {}
    for name, stream in records.of(StreamRecord).items():
        assignment = assignments[name]
        holder = ingests.get(assignment.ingest or "")
        report = holder and holder.streams.get(name)
        if assignment.finished_source and records.was_deleted(BookmarkRecord, name):
            changes[name] = {"finished_source": None}  # The stream was deleted and made again between two rounds.
        elif assignment.failed_trial or not is_to_be_read(stream.spec, assignment):
            if assignment.ingest:
                changes[name] = {"ingest": None}
        elif report and report.state == "finished" and report.epoch == records.epoch(name):
            changes[name] = {"ingest": None, "finished_source": stream.spec.source}
        elif (playing := players.get(name)) and not (holder and holder.runs(name)):
            changes[name] = {"ingest": playing}  # It was only cut off, and the source goes on in the same run.
        elif ingests and _needs_ingest(assignment, membership):
            chosen = min(ingests, key=lambda each: (cores[each] + USUAL_CORES) / ingests[each].heartbeat.cores)
            cores[chosen] += USUAL_CORES
            changes[name] = {"ingest": chosen, "finished_source": None}
    return {name: assignments[name].model_copy(update=fields) for name, fields in changes.items()}


def is_to_be_read(spec: StreamSpec, assignment: Assignment) -> bool:
    if assignment.paused and spec.delivery == "live":  # A lossless one waits at its full queue, and keeps its place.
        return False
    return spec.source is not None and (spec.loops or assignment.finished_source != spec.source)


def _decoding_by_ingest(assignments: Mapping[str, Assignment], ingests: Mapping[str, Member]) -> dict[str, float]:
    cores = dict.fromkeys(ingests, 0.0)
    for name, assignment in assignments.items():
        if ingest := ingests.get(assignment.ingest or ""):
            report = ingest.streams.get(name)
            cores[ingest.name] += (report.decode_cores if report else None) or USUAL_CORES
    return cores


def _needs_ingest(assignment: Assignment, membership: Membership) -> bool:
    if assignment.ingest is not None:
        return membership.is_dead("ingest", assignment.ingest)
    # Not before a worker is ready, or a live source's first frames would all be late.
    worker = membership.find("worker", assignment.worker)
    return worker is not None and worker.runs(assignment.name)


Request = ProposeMove | AbortMove | Reassignment


class AssignmentPlan(NamedTuple):
    """The assignments to store, and the streams whose assignments are to be deleted."""

    write: list[Assignment]
    delete: list[str]


def plan_assignments(
    records: Records, membership: Membership, requests: Iterable[Request], now: float, policy: PlacementPolicy = Pool
) -> AssignmentPlan:
    """`now` is Unix time, and is only recorded."""
    planner = _Planner(policy, records, membership, now)
    planner.follow_leases()
    planner.withdraw_outdated_admissions()
    planner.place_unassigned()
    planner.end_trials()
    planner.admit_new_rates()
    planner.apply_requests(requests)
    planner.abort_impossible_moves()
    assignments = planner.assignments | _assign_sources(planner.assignments, records, membership)
    return AssignmentPlan(
        write=[new for new in assignments.values() if _is_worth_writing(new, records)],
        delete=[name for name in records.of(Assignment) if records.was_deleted(StreamRecord, name)],
    )


def _is_worth_writing(new: Assignment, records: Records) -> bool:
    old = records.assignment(new.name)
    if new.refused and records.is_edited_since_assigned(new.name):
        return True  # The stream has changed, and its producer waits for a newer answer.
    if new is old:
        return False
    # The figure in a refusal follows every measurement, which is not worth a write each time.
    before, after = (each.model_copy(update={"reason": without_figures(each.reason or "")}) for each in (old, new))
    return before != after


class _Planner:
    def __init__(self, policy: PlacementPolicy, records: Records, membership: Membership, now: float) -> None:
        self._now = now
        self._records = records
        self._membership = membership
        self._streams = records.of(StreamRecord)
        self._policy = policy
        self._no_room: set[Demand] = set()
        self.assignments = {name: records.assignment(name) for name in self._streams}

    def follow_leases(self) -> None:
        """The broker's lease decides who runs a stream. That commits a move, and spares a worker that was cut off."""
        for worker in self._membership.alive("worker"):
            for name in worker.streams:
                assignment = self.assignments.get(name)
                if assignment is None or assignment.worker == worker.name or not worker.runs(name):
                    continue
                if assignment.paused or assignment.failed_trial:
                    continue
                assigned = self._pool.workers.get(assignment.worker or "")
                if assigned is None or not assigned.member.runs(name):
                    self._assign(name, worker.name, f"{worker.name} turned out to hold it")

    def withdraw_outdated_admissions(self) -> None:
        """Of the streams whose models were replaced while they had no worker. A gateway admits those of the others."""
        for name, stream in self._streams.items():
            if (key := self.assignments[name].admitted_for) and key != cost_key(stream, self._records):
                self._update(name, admitted_fps=None, admitted_for=None)

    def place_unassigned(self) -> None:
        unassigned = [stream for stream in self._streams.values() if self._needs_worker(stream)]
        for stream in self._in_admission_order(unassigned):
            demand, assignment = self._pool.demand(stream), self.assignments[stream.name]
            owner = self._pool.workers.get(assignment.worker or "")
            fault = (owner.unschedulable or "could not load the model") if owner else _GONE
            if assignment.move and self._can_take(assignment.move.target):
                choice: str | Unplaced = assignment.move.target
            elif demand is None:
                choice = Unplaced(f"model {stream.spec.model} is gone; apply it again", True)
            elif assignment.admitted:
                choice = self._pool.place(demand, admitted=True)
            else:
                demand = replace(demand, reserved_fps=stream.spec.declared_fps or 0.0)
                choice = self._admission.place(demand)
                if isinstance(choice, Unplaced) and choice.refused:
                    choice = self._make_room(demand) or choice
                if isinstance(choice, Unplaced) and choice.refused and self._admit_in_part(stream, demand):
                    continue
            if isinstance(choice, str):
                self._assign(stream.name, choice, f"{assignment.worker} {fault}")
            elif not (owner and owner.unschedulable):  # Else it stays, and resumes by itself when RabbitMQ is back.
                self._leave_waiting(stream, demand, choice)

    def end_trials(self) -> None:
        """Of the streams whose tiles have been measured. `admit_new_rates` then gives each its whole rate if it can."""
        for name in [name for name, each in self.assignments.items() if each.on_trial and not each.move]:
            stream, worker = self._streams[name], self.assignments[name].worker
            before = self._pool.demand(stream)
            if not (before and worker and self._can_take(worker)) or (stream.spec.tiles and not before.tile_cost):
                continue
            admission, after = self._admission, replace(before, reserved_fps=least_fps(stream.spec))
            self._count(name, worker, before, times=-1)
            # As it would be counted once it was refused, or it would be admitted again at once.
            if objection := admission.objection(replace(after, tile_runs=min(after.tile_runs, after.tiles)), worker):
                self.assignments[name] = Assignment(
                    name=name, tile_cost=after.tile_cost, refused=True, reason=objection
                )
            else:
                self._count(name, worker, after)
                self._update(name, on_trial=False, admitted_fps=after.reserved_fps)

    def admit_new_rates(self) -> None:
        """A stream that asks for more than fits keeps running, with what it had reserved."""
        for name, stream in self._streams.items():
            assignment, fps = self.assignments[name], stream.spec.declared_fps or 0.0
            is_settled = assignment.on_trial or (fps == assignment.admitted_fps and not assignment.refused)
            if is_settled or (worker := self._pool.workers.get(assignment.worker or "")) is None:
                continue
            if (before := self._pool.demand(stream)) is None or worker.unschedulable or assignment.move:
                continue
            if assignment.admitted_fps is not None:  # It may have changed in this round.
                before = replace(before, reserved_fps=assignment.admitted_fps)
            admission, after = self._admission, replace(before, reserved_fps=fps)
            self._count(name, worker.name, before, times=-1)
            if objection := admission.objection(after, worker.name) if fps > before.reserved_fps else None:
                self._count(name, worker.name, before)
                self._update(name, refused=True, reason=objection)
            else:
                self._count(name, worker.name, after)
                self._update(name, admitted_fps=fps, refused=False, reason=None)

    def apply_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            assignment = self.assignments.get(request.stream)
            if assignment is None or request.epoch != self._records.epoch(request.stream):
                continue
            if isinstance(request, AbortMove):
                self._update(request.stream, move=None)
            elif isinstance(request, Reassignment):
                self._reassign(assignment, request)
            elif assignment.move is None and assignment.worker == request.move.source != request.move.target:
                self._update(request.stream, move=request.move)

    def abort_impossible_moves(self) -> None:
        no_migrator = self._membership.none_left("migrator")
        for name, assignment in self.assignments.items():
            if assignment.move and (no_migrator or not self._can_take(assignment.move.target)):
                self._update(name, move=None)

    def _leave_waiting(self, stream: StreamRecord, demand: Demand | None, why: Unplaced) -> None:
        self._update(stream.name, worker=None, move=None, reason=why.reason, refused=why.refused)
        if self.assignments[stream.name].admitted:
            self._update(stream.name, admitted_for=cost_key(stream, self._records))
        elif not (demand and demand.tile_cost):  # An edit has outdated its trial.
            self._update(stream.name, tile_cost=None, on_trial=False)

    def _admit_in_part(self, stream: StreamRecord, demand: Demand) -> bool:
        """Only a source's frames can tell what its tiles cost. Room for the frames alone is enough to find that out."""
        if not (stream.spec.source and stream.spec.tiles):
            return False
        fps = least_fps(stream.spec) if demand.tile_cost else least_fps(stream.spec) / (1 + demand.tile_runs)
        if isinstance(worker := self._admission.place(replace(demand, reserved_fps=fps)), Unplaced):
            return False
        self._assign(stream.name, worker, _GONE, fps)
        self._update(stream.name, on_trial=demand.tile_cost is None)
        return True

    def _make_room(self, demand: Demand) -> str | None:
        """It starts at once, beside the streams that will leave. Only a migrator can move those."""
        if demand in self._no_room or not self._membership.alive("migrator"):
            return None
        room = find_room(self._pool, demand, lambda stream: not self.assignments[stream].move)
        if room is None or self._admission.over_ceiling(demand, room.worker):
            self._no_room.add(demand)
            return None
        for stream, target in room.moves.items():
            _, its = self._pool.placed[stream]
            self._count(stream, room.worker, its, times=-1)
            self._count(stream, target, its)
            if self._records.assignment(stream).worker is None:  # It was placed only in this round.
                self._update(stream, worker=target)
            else:
                self._update(stream, move=Move(source=room.worker, target=target, reason=_MADE_ROOM, at=self._now))
        return room.worker

    def _reassign(self, assignment: Assignment, request: Reassignment) -> None:
        if request.target is None:
            self._update(request.stream, worker=None, move=None, paused=True, refused=True, reason=request.reason)
        elif assignment.paused and self._can_take(request.target):
            self._assign(request.stream, request.target, request.reason)
        elif assignment.worker and assignment.worker != request.target and not assignment.move:
            move = Move(source=assignment.worker, target=request.target, reason=request.reason, at=self._now)
            self._update(request.stream, move=move)

    def _needs_worker(self, stream: StreamRecord) -> bool:
        name = self.assignments[stream.name].worker
        if self.assignments[stream.name].paused:
            return False
        if name is None or self._membership.is_dead("worker", name):
            return True
        member = self._membership.find("worker", name)
        if member is None or member.runs(stream.name) or (worker := self._pool.workers.get(name)) is None:
            return False
        report = worker.member.streams.get(stream.name)
        stranded = worker.unschedulable is not None and self.assignments[stream.name].move is None
        return stranded or (report is not None and report.state == "failed")

    def _in_admission_order(self, unassigned: list[StreamRecord]) -> Iterator[StreamRecord]:
        """Admitted streams first. Then always a stream of the tenant with the best claim."""
        waiting: defaultdict[str, deque[StreamRecord]] = defaultdict(deque)
        for stream in unassigned:
            if self.assignments[stream.name].admitted:
                yield stream
            else:
                waiting[tenant_of(stream.name)].append(stream)
        ranks = sorted((self._admission.rank(tenant), tenant) for tenant in waiting)
        while ranks:
            _, tenant = heapq.heappop(ranks)
            yield waiting[tenant].popleft()
            if waiting[tenant]:
                heapq.heappush(ranks, (self._admission.rank(tenant), tenant))

    @cached_property
    def _pool(self) -> Pool:
        """Made when a stream first needs it, as most rounds change nothing."""
        pool = self._policy(self._records, self._membership)
        for name, worker in pool.workers.items():
            # One that is back before it was missed has no model loaded, so its streams fail over all the same.
            if worker.member.has_just_restarted and worker.streams and not worker.member.streams:
                pool.workers[name] = replace(worker, drain_reason=_GONE)
        return pool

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

    def _assign(self, stream: str, worker: str, why: str, fps: float | None = None) -> None:
        old = self.assignments[stream]
        planned = old.move if old.move and old.move.target == worker else None
        moves = old.moves
        if old.worker is not None:
            move = planned or Move(source=old.worker, target=worker, reason=why, at=self._now)
            moves = (*moves, move)[-_MOVES_KEPT:]
        demand = self._pool.demand(self._streams[stream])
        if demand and fps is not None:
            demand = replace(demand, reserved_fps=fps)
        self.assignments[stream] = Assignment(
            name=stream,
            worker=worker,
            moves=moves,
            admitted_fps=demand.reserved_fps if demand else 0.0,
            on_trial=old.on_trial,
            tile_cost=demand and demand.tile_cost,
            ingest=old.ingest,
            finished_source=old.finished_source,
        )
        if demand and not planned:
            self._count(stream, worker, demand)

    def _update(self, stream: str, **fields: object) -> None:
        self.assignments[stream] = self.assignments[stream].model_copy(update=fields)
