"""Which worker takes a stream: filter, with a reason for each worker that is ruled out, then score.

A stream costs its share of the frames a second that a worker's devices can do, and its bytes on the worker's link.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from dualplane.policy.capacity import Capacity, Heat, capacity, heats, taken_by_decoding
from dualplane.policy.lanes import total_capacity
from dualplane.policy.records import Records
from dualplane.policy.roster import Member, Roster
from dualplane.schemas.records import ModelRecord, StreamRecord

ADMISSION_LIMIT = 0.9
"""The share of a worker that may be reserved. Queueing delay grows without bound as load nears 1."""

_NOMINAL_FPS = 1.0
_REASONS_SHOWN = 3


@dataclass(frozen=True)
class Demand:
    model_name: str
    model_identity: str
    reserved_fps: float
    """Only a declared rate reserves capacity: a backlog that is being worked off must keep nobody out."""
    expected_fps: float
    measured_fps: float
    bytes_per_s: float
    second_identity: str | None
    second_stage_s: float
    deadline_s: float
    """Infinite for a lossless stream."""


@dataclass(frozen=True)
class WorkerLoad:
    """Loads are shares of the worker, where 1 is all of it."""

    member: Member
    draining: bool
    link_bytes_per_s: float
    reserved: float = 0.0
    expected: float = 0.0
    measured: float = 0.0
    link: float = 0.0
    streams: int = 0

    @property
    def name(self) -> str:
        return self.member.name

    @property
    def unfit(self) -> str | None:
        """Why it should be given nothing."""
        return "is draining" if self.draining else "cannot reach RabbitMQ" if self.member.heartbeat.link_down else None

    @property
    def busiest(self) -> float:
        return max(self.measured, self.link)


@dataclass(frozen=True)
class Unplaced:
    reason: str
    refused: bool
    """False while it is only a matter of time."""


def is_draining(member: Member, records: Records) -> bool:
    return member.heartbeat.leaving or records.is_drained(member.name)


class Pool:
    """The living workers and what is promised on each. A stream that is moving counts on its target."""

    def __init__(self, records: Records, roster: Roster) -> None:
        self._records = records
        self._roster = roster
        self._profiles = records.profiles()
        self._capacities: dict[tuple[str, str, float, float], Capacity] = {}
        self.heat = heats(roster.alive("worker"))
        self.workers = {
            member.name: WorkerLoad(
                member, is_draining(member, records), total_capacity(member.heartbeat.lanes), taken, taken
            )
            for member, taken in taken_by_decoding(roster)
        }
        for stream in records.of(StreamRecord).values():
            assignment = records.assignment(stream.name)
            worker = assignment.move.target if assignment.move else assignment.worker
            if worker in self.workers and (demand := self.demand(stream)):
                self.add(worker, demand)

    def demand(self, stream: StreamRecord) -> Demand | None:
        model = self._records.model_of(stream)
        if model is None:
            return None
        assignment = self._records.assignment(stream.name)
        owner = self._roster.find("worker", assignment.worker)
        report = owner.streams.get(stream.name) if owner else None
        declared_fps = stream.spec.declared_fps
        measured_fps, bytes_per_s = (report.fps, report.bytes_per_s) if report else (0.0, 0.0)
        expected_fps = max(declared_fps or _NOMINAL_FPS, measured_fps)
        reserved_fps = (declared_fps or 0.0) if assignment.admitted_fps is None else assignment.admitted_fps
        second = self._records.of(ModelRecord).get(stream.spec.classify.model) if stream.spec.classify else None
        return Demand(
            model.name,
            model.identity,
            reserved_fps,
            expected_fps,
            measured_fps,
            bytes_per_s,
            second_identity=second.identity if second else None,
            second_stage_s=report.extra_s if report else 0.0,
            deadline_s=stream.spec.deadline if stream.spec.delivery == "live" else math.inf,
        )

    def frame_cost(self, demand: Demand, worker: WorkerLoad) -> float:
        """The share of the worker that one frame a second takes."""
        return self._capacity(demand, worker).frame_cost

    def is_in_time(self, demand: Demand, worker: WorkerLoad) -> bool:
        return self._capacity(demand, worker).quickest_s <= demand.deadline_s

    def with_stream(self, worker: WorkerLoad, demand: Demand, times: int = 1) -> WorkerLoad:
        frame_cost = times * self.frame_cost(demand, worker)
        return WorkerLoad(
            worker.member,
            worker.draining,
            worker.link_bytes_per_s,
            reserved=worker.reserved + demand.reserved_fps * frame_cost,
            expected=worker.expected + demand.expected_fps * frame_cost,
            measured=worker.measured + demand.measured_fps * frame_cost,
            link=worker.link + times * demand.bytes_per_s / worker.link_bytes_per_s,
            streams=worker.streams + times,
        )

    def add(self, name: str, demand: Demand, times: int = 1) -> None:
        self.workers[name] = self.with_stream(self.workers[name], demand, times)

    def place(self, demand: Demand, *, admitted: bool) -> str | Unplaced:
        if not self.workers:
            return Unplaced("no worker is running; start one", refused=False)
        able = [worker for worker in self.workers.values() if not self.objection(demand, worker, admitted=True)]
        objections = {name: self.objection(demand, worker, admitted=admitted) for name, worker in self.workers.items()}
        # If every worker is too slow, late answers are better than none.
        if any(self.is_in_time(demand, worker) for worker in able):
            slow = (worker.name for worker in able if not self.is_in_time(demand, worker))
            objections |= dict.fromkeys(slow, f"cannot run {demand.model_name} within {demand.deadline_s:g} s")
        willing = [self.workers[name] for name, objection in objections.items() if objection is None]
        # A profile is enough to admit a stream, but it may be stale, so only a measurement refuses one.
        is_vouched_for = willing and self._profiles[demand.model_identity]
        if able and not is_vouched_for and not self._roster.measurements(demand.model_identity):
            return Unplaced(f"model {demand.model_name} is being loaded and measured", refused=False)
        if not willing:
            reason = _summary(f"{name} {objection}" for name, objection in objections.items())
            return Unplaced(reason, refused=not all(worker.unfit for worker in self.workers.values()))

        def load_after(worker: WorkerLoad) -> tuple[float, int, Heat]:
            after = self.with_stream(worker, demand)
            # Rounded, so that noise in the measurements does not pile light streams on one worker.
            # Heat comes last, or the migrator would have to even out what it had piled up.
            return round(max(after.expected, after.link), 1), worker.streams, self.heat[worker.name]

        return min(willing, key=load_after).name

    def objection(self, demand: Demand, worker: WorkerLoad, *, admitted: bool) -> str | None:
        if worker.unfit:
            return worker.unfit
        for identity, what in ((demand.model_identity, "model"), (demand.second_identity, "the second stage after")):
            report = worker.member.models.get(identity or "")
            if report and report.state == "failed":
                return f"cannot load {what} {demand.model_name}: {report.reason}"
        frame_cost = self.frame_cost(demand, worker)
        free = max(0.0, ADMISSION_LIMIT - worker.reserved)
        if not admitted and demand.reserved_fps * frame_cost > free:
            return (
                f"has room for {free / frame_cost:.3g} of the {demand.reserved_fps:g} frames/s asked of "
                f"{demand.model_name} (lower fps, or add a worker)"
            )
        return None

    def _capacity(self, demand: Demand, worker: WorkerLoad) -> Capacity:
        identity = demand.model_identity
        key = (worker.name, identity, demand.second_stage_s, demand.deadline_s)
        if key not in self._capacities:
            service_s = self._roster.service_s(identity, worker.member, self._profiles[identity])
            frame_s = [each_s + demand.second_stage_s for each_s in service_s]
            self._capacities[key] = capacity(worker.member, frame_s, demand.deadline_s)
        return self._capacities[key]


def _summary(reasons: Iterable[str]) -> str:
    listed = list(reasons)
    more = len(listed) - _REASONS_SHOWN
    return "; ".join(listed[:_REASONS_SHOWN]) + (f"; and {more} more workers" if more > 0 else "")
