"""A runner, and the room that it has for jobs."""

import math
from collections import Counter
from dataclasses import dataclass, field

from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs.runs.containers import MILLI, ContainerJob, Running
from dualplane.policy.jobs.runs.live import RUNNER
from dualplane.policy.jobs.runs.neighbours import Neighbours, neighbours_on
from dualplane.policy.jobs.runs.orders import strays
from dualplane.policy.tenancy.guarantees import CPU

_HEADROOM = 1.25
"""Streams get slower beside a job. Without this, the job would be preempted as soon as it had started."""


@dataclass
class RunnerBox:
    name: str
    gpus: dict[str, str] = field(default_factory=dict)
    """The kind of each that works, by its id."""
    millicores: int = 0
    memory_bytes: int = 0
    streams: Neighbours = field(default_factory=Neighbours)
    closed: str | None = None
    """Why it is given no new job."""
    is_silent: bool = False
    """Then all that it is known to have is what its jobs hold."""
    running: list[Running] = field(default_factory=list)

    @property
    def millicores_for_jobs(self) -> int:
        return max(self.millicores - math.ceil(self.streams.present.cores * _HEADROOM * MILLI), 0)

    def add(self, running: Running) -> None:
        self.running.append(running)
        if self.is_silent:
            self.gpus |= dict.fromkeys(running.attempt.gpus, running.kind)
            self.millicores += running.job.queued.millicores

    def free_gpus(self, kind: str) -> list[str]:
        taken = self.streams.present.gpus.union(*(each.attempt.gpus for each in self.running))
        free = (gpu for gpu, its_kind in self.gpus.items() if its_kind == kind and gpu not in taken)
        return sorted(free, key=lambda gpu: gpu in self.streams.workers_gpus)  # Streams may yet want those.

    def gpus_for_jobs(self) -> dict[str, int]:
        """By kind: those that they hold, and those that they may take."""
        counts = Counter({kind: len(self.free_gpus(kind)) for kind in set(self.gpus.values())})
        for each in self.running:
            if each.attempt.gpus:
                counts[each.kind] += len(each.attempt.gpus)
        return dict(sorted(counts.items()))

    def could_hold(self, job: ContainerJob, kind: str) -> bool:
        """If it had no other job, and no streams."""
        gpus = sum(its_kind == kind for its_kind in self.gpus.values())
        asks = job.queued
        return asks.gpus <= gpus and asks.millicores <= self.millicores and asks.memory_bytes <= self.memory_bytes

    def streams_leave_room(self, job: ContainerJob, kind: str) -> bool:
        gpus = sum(its_kind == kind and gpu not in self.streams.present.gpus for gpu, its_kind in self.gpus.items())
        return job.queued.gpus <= gpus and job.queued.millicores <= self.millicores_for_jobs


def runner_boxes(records: Records, membership: Membership) -> dict[str, RunnerBox]:
    runners = membership.alive(RUNNER)
    neighbours = neighbours_on({runner.heartbeat.host for runner in runners}, records, membership)
    boxes = {}
    for runner in runners:
        working = [device for device in runner.heartbeat.devices if device.slots and not device.fault]
        boxes[runner.name] = RunnerBox(
            runner.name,
            gpus={device.id: device.name for device in working if device.id != CPU},
            millicores=sum(device.slots for device in working if device.id == CPU) * MILLI,
            memory_bytes=runner.heartbeat.memory_bytes,
            streams=neighbours[runner.heartbeat.host],
            closed=_why_closed(runner, records),
        )
    return boxes


def _why_closed(runner: Member, records: Records) -> str | None:
    if runner.heartbeat.leaving:
        return "is shutting down; start it again"
    if runner.has_twin:
        return "has the name of another runner; rename one"
    if runner.heartbeat.link_down:
        return "cannot reach Docker; see `dualplane status`"
    # Which devices such a container holds is no longer on record.
    if stray := next((report for report in strays(runner, records) if report.state != "ended"), None):
        return f"still has a container of the former job {stray.job}; wait for it to end, or remove it"
    return None
