"""Which worker takes a stream: filter, with a reason for each worker that is ruled out, then score.

A stream costs its share of the frames a second that a worker's devices can do, and its bytes on the worker's link.
"""

import copy
import itertools
import re
from collections import Counter
from dataclasses import dataclass

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.loads import (
    Capacity,
    Demand,
    ThermalState,
    WorkerLoad,
    capacity,
    demand_of,
    empty_workers,
    thermal_states,
    usual_frame_bytes,
)
from dualplane.policy.tenancy.guarantees import has_any_type
from dualplane.schemas.records.cluster import StreamRecord

ADMISSION_LIMIT = 0.9
"""The share of a worker that may be reserved. Queueing delay grows without bound as load nears 1."""

MAKE_ROOM = "lower fps, or add a worker"
BEING_MEASURED = "is being loaded and measured"

_REASONS_SHOWN = 3


@dataclass(frozen=True)
class Unplaced:
    reason: str
    refused: bool
    """False while it is only a matter of time."""


class Pool:
    """The living workers and what is promised on each. A stream that is moving counts on its target."""

    def __init__(self, records: Records, membership: Membership) -> None:
        self._records = records
        self._membership = membership
        self._profiles = records.profiles()
        self._capacities: dict[tuple[str, str, float, float], Capacity] = {}
        members = membership.alive("worker")
        self._frame_bytes = usual_frame_bytes(records, members)
        self.heat = thermal_states(members)
        self.workers = {worker.name: worker for worker in empty_workers(records, membership)}
        self._jobs = Counter[tuple[str, Demand]]()
        self.placed: dict[str, tuple[str, Demand]] = {}
        """Each stream's worker and demand, as the records have them."""
        for stream in records.of(StreamRecord).values():
            assignment = records.assignment(stream.name)
            worker = assignment.move.target if assignment.move else assignment.worker
            if worker in self.workers and (demand := self.demand(stream)):
                self.placed[stream.name] = (worker, demand)
                self.add(worker, demand)

    def demand(self, stream: StreamRecord) -> Demand | None:
        return demand_of(stream, self._records, self._membership, self._frame_bytes.get(stream.spec.model, 0.0))

    def frame_cost(self, demand: Demand, worker: WorkerLoad) -> float:
        """The share of the worker that one frame a second takes."""
        return self._capacity(demand, worker).frame_cost

    def is_in_time(self, demand: Demand, worker: WorkerLoad) -> bool:
        return self._capacity(demand, worker).quickest_s <= demand.deadline_s

    def with_stream(self, worker: WorkerLoad, demand: Demand, times: int = 1) -> WorkerLoad:
        frame_cost = times * self.frame_cost(demand, worker)
        return WorkerLoad(
            worker.member,
            worker.shunned,
            worker.link_bytes_per_s,
            reserved=worker.reserved + demand.reserved_fps * frame_cost,
            expected=worker.expected + demand.expected_fps * frame_cost,
            measured=worker.measured + demand.measured_fps * frame_cost,
            link=worker.link + times * demand.bytes_per_s / worker.link_bytes_per_s,
            expected_link=worker.expected_link + times * demand.expected_bytes_per_s / worker.link_bytes_per_s,
            streams=worker.streams + times,
            lent=worker.lent,
        )

    def add(self, name: str, demand: Demand, times: int = 1) -> None:
        self.workers[name] = self.with_stream(self.workers[name], demand, times)
        if demand.is_job:
            self._jobs[name, demand] += times

    def jobs_yielding_to(self, demand: Demand) -> frozenset[tuple[str, Demand]]:
        """Each with its worker."""
        return frozenset((worker, job) for worker, job in +self._jobs if job.yields_to(demand))

    def without(self, jobs: frozenset[tuple[str, Demand]]) -> "Pool":
        """A copy in which the room that these video jobs fill is free."""
        pool = copy.copy(self)
        pool.workers, pool._jobs = dict(self.workers), self._jobs.copy()
        for worker, job in jobs:
            pool.add(worker, job, -self._jobs[worker, job])
        return pool

    def place(self, demand: Demand, *, admitted: bool) -> str | Unplaced:
        if not self.workers:
            return Unplaced("no worker is running; start one", refused=False)
        able = [worker for worker in self.workers.values() if not _inability(demand, worker)]
        costs = [(worker, self._capacity(demand, worker)) for worker in able]
        in_time = [(worker, cost) for worker, cost in costs if cost.quickest_s <= demand.deadline_s]
        willing = [
            (worker, cost.frame_cost)
            for worker, cost in in_time or costs  # If every worker is too slow, late answers are better than none.
            if admitted or demand.reserved_fps * cost.frame_cost <= _free(worker)
        ]
        # A profile is enough to admit a stream, but it may be stale, so only a measurement refuses one.
        is_vouched_for = willing and self._profiles[demand.model_identity]
        if able and not is_vouched_for and not self._membership.measurements(demand.model_identity):
            return Unplaced(f"model {demand.model_name} {BEING_MEASURED}", refused=False)
        if not willing:
            return self._refusal(demand, any_in_time=bool(in_time))

        workers = self.without(jobs).workers if (jobs := self.jobs_yielding_to(demand)) else self.workers

        def load_after(choice: tuple[WorkerLoad, float]) -> tuple[int, int, int, ThermalState]:
            with_jobs, frame_cost = choice
            worker = workers[with_jobs.name]
            compute = worker.expected + demand.expected_fps * frame_cost
            link = worker.expected_link + demand.expected_bytes_per_s / worker.link_bytes_per_s
            # In tenths, so that noise in the measurements does not pile light streams on one worker.
            # Heat comes last, or the migrator would have to even out what it had piled up.
            return round(10 * max(compute, link)), worker.streams, with_jobs.streams, self.heat[worker.name]

        return min(willing, key=load_after)[0].name

    def _refusal(self, demand: Demand, *, any_in_time: bool) -> Unplaced:
        workers = self.workers.values()
        shown = [
            f"{worker.name} {self.why_not(demand, worker, any_in_time=any_in_time)}"
            for worker in itertools.islice(workers, _REASONS_SHOWN)
        ]
        if (more := len(workers) - len(shown)) > 0:
            shown.append(f"and {more} more workers")
        if all(worker.unschedulable for worker in workers):
            return Unplaced("; ".join([*shown, "resume or mend one of them, or start another worker"]), refused=False)
        any_able = not all(_inability(demand, worker) for worker in workers)
        fix = MAKE_ROOM if any_able else "add a worker that can run it, or change the model"
        return Unplaced("; ".join([*shown, fix]), refused=True)

    def why_not(self, demand: Demand, worker: WorkerLoad, *, any_in_time: bool) -> str | None:
        """Being too slow counts against a worker only if another is quick enough."""
        if any_in_time and not (_inability(demand, worker) or self.is_in_time(demand, worker)):
            return f"cannot run {demand.model_name} within {demand.deadline_s:g} s"
        return self.objection(demand, worker, admitted=False)

    def objection(self, demand: Demand, worker: WorkerLoad, *, admitted: bool) -> str | None:
        if inability := _inability(demand, worker):
            return inability
        frame_cost, free = self.frame_cost(demand, worker), _free(worker)
        if not admitted and demand.reserved_fps * frame_cost > free:
            asked = f"the {demand.reserved_fps:g} frames/s asked of {demand.model_name}"
            return f"has room for {free / frame_cost:.3g} of {asked}"
        return None

    def _capacity(self, demand: Demand, worker: WorkerLoad) -> Capacity:
        identity = demand.model_identity
        key = (worker.name, identity, demand.extra_s, demand.deadline_s)
        if key not in self._capacities:
            service_s = self._membership.service_s(identity, worker.member, self._profiles[identity])
            frame_s = [each_s + demand.extra_s for each_s in service_s]
            self._capacities[key] = capacity(worker.member, frame_s, demand.deadline_s)
        return self._capacities[key]


def without_figures(refusal: str) -> str:
    """Without the figures that follow every measurement."""
    return re.sub(r"(room for|and needs) \S+", "", refusal)


def _inability(demand: Demand, worker: WorkerLoad) -> str | None:
    if unfit := worker.unschedulable:
        return unfit
    if demand.device_types is not None and not has_any_type(worker.member.devices, demand.device_types):
        return f"has no device that the ceiling of tenant {demand.tenant} allows"
    if failures := worker.member.load_failures:
        for name, identity in zip(demand.model_names, demand.identities, strict=True):
            if identity in failures:
                return f"cannot load model {name}: {failures[identity]}"
    return None


def _free(worker: WorkerLoad) -> float:
    return max(0.0, ADMISSION_LIMIT - worker.reserved)
