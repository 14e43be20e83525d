"""Which worker takes a stream: filter, with a reason for each worker that is ruled out, then score.

A stream costs `fps x service time / slots` of a worker's time.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from dualplane.policy.records import Records
from dualplane.policy.roster import Member, Roster
from dualplane.schemas.records import StreamRecord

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


@dataclass
class WorkerLoad:
    member: Member
    reserved: float = 0.0
    expected: float = 0.0
    measured: float = 0.0
    streams: int = 0


@dataclass(frozen=True)
class Unplaced:
    reason: str
    refused: bool
    """False while it is only a matter of time."""


class Pool:
    """The living workers and what is promised on each."""

    def __init__(self, records: Records, roster: Roster) -> None:
        self._records = records
        self._roster = roster
        self.workers = {member.name: WorkerLoad(member) for member in roster.alive("worker")}
        for stream in records.of(StreamRecord).values():
            worker = records.assignment(stream.name).worker
            if worker in self.workers and (demand := self.demand(stream)):
                self.add(worker, demand)

    def demand(self, stream: StreamRecord) -> Demand | None:
        model = self._records.model_of(stream)
        if model is None:
            return None
        owner = self._roster.find("worker", self._records.assignment(stream.name).worker)
        report = owner and owner.streams.get(stream.name)
        declared_fps = stream.spec.declared_fps
        measured_fps = report.fps if report else 0.0
        expected_fps = max(declared_fps or _NOMINAL_FPS, measured_fps)
        return Demand(model.name, model.identity, declared_fps or 0.0, expected_fps, measured_fps)

    def frame_cost(self, demand: Demand, worker: WorkerLoad) -> float:
        """The share of the worker that one frame a second takes."""
        return (self._roster.service_s(demand.model_identity, worker.member) or 0.0) / worker.member.slots

    def add(self, name: str, demand: Demand) -> None:
        worker = self.workers[name]
        frame_cost = self.frame_cost(demand, worker)
        worker.reserved += demand.reserved_fps * frame_cost
        worker.expected += demand.expected_fps * frame_cost
        worker.measured += demand.measured_fps * frame_cost
        worker.streams += 1

    def place(self, demand: Demand, *, admitted: bool) -> str | Unplaced:
        if not self.workers:
            return Unplaced("no worker is running; start one", refused=False)
        objections = {name: self._objection(demand, worker, admitted) for name, worker in self.workers.items()}
        willing = [self.workers[name] for name, objection in objections.items() if objection is None]
        if not willing:
            return Unplaced(_summary(f"{name} {objection}" for name, objection in objections.items()), refused=True)
        if not self._roster.measurements(demand.model_identity):
            return Unplaced(f"model {demand.model_name} is being loaded and measured", refused=False)

        def load_after(worker: WorkerLoad) -> tuple[float, int]:
            # Rounded, so that noise in the measurements does not pile light streams on one worker.
            return round(worker.expected + demand.expected_fps * self.frame_cost(demand, worker), 1), worker.streams

        return min(willing, key=load_after).member.name

    def _objection(self, demand: Demand, worker: WorkerLoad, admitted: bool) -> str | None:
        report = worker.member.models.get(demand.model_identity)
        if report and report.state == "failed":
            return f"cannot load model {demand.model_name}: {report.reason}"
        frame_cost = self.frame_cost(demand, worker)
        free = max(0.0, ADMISSION_LIMIT - worker.reserved)
        if not admitted and demand.reserved_fps * frame_cost > free:
            return (
                f"has room for {free / frame_cost:.3g} of the {demand.reserved_fps:g} frames/s asked of "
                f"{demand.model_name} (lower fps, or add a worker)"
            )
        return None


def _summary(reasons: Iterable[str]) -> str:
    listed = list(reasons)
    more = len(listed) - _REASONS_SHOWN
    return "; ".join(listed[:_REASONS_SHOWN]) + (f"; and {more} more workers" if more > 0 else "")
