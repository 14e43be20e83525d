"""The pool of workers with their loads, and which of them takes a stream by the placement rules.

A stream costs its share of the frames a second that a worker's devices can do, and its bytes on the worker's link.
"""

import copy
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement import loads
from dualplane.policy.placement.lanes import total_capacity
from dualplane.policy.placement.loads import Capacity, Demand, WorkerLoad
from dualplane.policy.placement.rules import lacks_room, score, too_slow, why_ruled_out
from dualplane.schemas.records.cluster import StreamRecord

MAKE_ROOM = "lower fps, or add a worker"
BEING_MEASURED = "is being loaded and measured"

_REASONS_SHOWN = 3


@dataclass(frozen=True)
class Unplaced:
    """Why no worker takes a stream. It is not `refused` while that is only a matter of time."""

    reason: str
    refused: bool


class Pool:
    """The living workers and what is promised on each. A stream that is moving counts on its target."""

    def __init__(self, records: Records, membership: Membership) -> None:
        self._records = records
        self._membership = membership
        self._profiles = records.profiles()
        self._capacities = defaultdict[tuple[object, ...], dict[str, Capacity]](dict)
        members = membership.alive("worker")
        self._frame_bytes = loads.usual_frame_bytes(records, members)
        self.thermal = loads.thermal_states(members)
        self.workers = {each.name: each for each in loads.empty_workers(records, membership, self.link_bytes_per_s)}
        self._jobs = Counter[tuple[str, Demand]]()
        self.placed: dict[str, tuple[str, Demand]] = {}
        """Each stream's worker and demand, as the records have them."""
        for stream in records.of(StreamRecord).values():
            assignment = records.assignment(stream.name)
            worker = assignment.move.target if assignment.move else assignment.worker
            if worker in self.workers and (demand := self.demand(stream)):
                self.placed[stream.name] = (worker, demand)
                self.add(worker, demand)

    def link_bytes_per_s(self, worker: Member) -> float:
        return total_capacity(worker.heartbeat.lanes)

    def demand(self, stream: StreamRecord) -> Demand | None:
        return loads.demand_of(stream, self._records, self._membership, self._frame_bytes.get(stream.spec.model, 0.0))

    def frame_cost(self, demand: Demand, worker: WorkerLoad) -> float:
        """The share of the worker that one frame a second takes."""
        return self._capacity(demand, worker).frame_cost

    def is_in_time(self, demand: Demand, worker: WorkerLoad) -> bool:
        return not too_slow(demand, self._capacity(demand, worker))

    def eligible(self, demand: Demand, workers: Iterable[str]) -> list[str]:
        """Those that no rule excludes, whatever their room. One that is too slow counts only if all of them are."""
        able = [name for name in workers if not why_ruled_out(demand, self.workers[name])]
        return [name for name in able if self.is_in_time(demand, self.workers[name])] or able

    def with_stream(self, worker: WorkerLoad, demand: Demand, times: int = 1) -> WorkerLoad:
        frame_cost = times * self.frame_cost(demand, worker)
        return WorkerLoad(
            worker.member,
            worker.drain_reason,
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
        """The video jobs that would make way for it, each with its worker."""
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
        workers, known = self.workers, self._known_capacities(demand)
        able = {
            name: known.get(name) or self._capacity(demand, worker)
            for name, worker in workers.items()
            if not why_ruled_out(demand, worker)
        }
        in_time = [name for name, cost in able.items() if not too_slow(demand, cost)]
        fitting = [name for name in in_time or able if admitted or not lacks_room(demand, workers[name], able[name])]
        # A profile is enough to admit a stream, but it may be stale, so only a measurement refuses one.
        for identity in (demand.model_identity, *(() if admitted else demand.unmeasured)):
            if able and not (fitting and self._profiles[identity]) and not self._membership.measurements(identity):
                model = demand.model_names[demand.identities.index(identity)]
                return Unplaced(f"model {model} {BEING_MEASURED}", refused=False)
        if not fitting:
            return self._refusal(demand, any_in_time=bool(in_time))
        without_jobs = self.without(jobs).workers if (jobs := self.jobs_yielding_to(demand)) else workers
        # Heat comes last, or the migrator would have to even out what it had piled up.
        return min(
            fitting,
            key=lambda name: (score(demand, without_jobs[name], able[name]), workers[name].streams, self.thermal[name]),
        )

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
        any_able = not all(why_ruled_out(demand, worker) for worker in workers)
        fix = make_room(demand) if any_able else "add a worker that can run it, or change the model"
        return Unplaced("; ".join([*shown, fix]), refused=True)

    def why_not(self, demand: Demand, worker: WorkerLoad, *, any_in_time: bool) -> str | None:
        """Why a new stream could not go there. `any_in_time` says whether some worker is quick enough for it."""
        cost = self._capacity(demand, worker)
        slow = too_slow(demand, cost) if any_in_time else None
        return why_ruled_out(demand, worker) or slow or lacks_room(demand, worker, cost)

    def objection(self, demand: Demand, worker: WorkerLoad, *, admitted: bool) -> str | None:
        """Why it could not go there, whatever its deadline."""
        return why_ruled_out(demand, worker) if admitted else self.why_not(demand, worker, any_in_time=False)

    def _capacity(self, demand: Demand, worker: WorkerLoad) -> Capacity:
        known, member = self._known_capacities(demand), worker.member
        if worker.name not in known:
            frame_s = [each_s + demand.extra_s for each_s in self._models_s(self._membership.service_s, demand, member)]
            own_s = self._models_s(self._membership.gpu_s, demand, member)
            gpu_s = [each_s and each_s + demand.extra_gpu_s for each_s in own_s]
            known[worker.name] = loads.capacity(member, frame_s, gpu_s, demand.deadline_s)
        return known[worker.name]

    def _models_s(self, times_s: Callable[..., list[float]], demand: Demand, worker: Member) -> list[float]:
        """By device, for a frame with its tiles, and for the later models that `extra_s` does not cover yet."""
        models = (times_s(each, worker, self._profiles[each]) for each in (demand.model_identity, *demand.unmeasured))
        return [(1 + demand.tile_runs) * own_s + sum(later_s) for own_s, *later_s in zip(*models, strict=True)]

    def _known_capacities(self, demand: Demand) -> dict[str, Capacity]:
        """By worker, for all streams that cost the same."""
        runs = demand.model_identity, demand.tile_runs, demand.unmeasured
        return self._capacities[runs, demand.extra_s, demand.extra_gpu_s, demand.deadline_s]


PlacementPolicy = Callable[[Records, Membership], Pool]
"""The product's is `Pool` itself. Benchmarks pass a subclass, for comparison."""


def make_room(demand: Demand) -> str:
    return "lower fps or max_tiles under tiles, or add a worker" if demand.tiles else MAKE_ROOM


def without_figures(refusal: str) -> str:
    """Without the figures that follow every measurement."""
    return re.sub(r"(room for|and needs) \S+", "", refusal)
