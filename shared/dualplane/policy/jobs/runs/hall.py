"""The runners as the queue's floor, which knows hosts with one kind of GPU each."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from dualplane.policy.jobs.queue import Booking, ClusterState, Host, QueuedJob, Rules, forecast, starts
from dualplane.policy.jobs.runs.boxes import RunnerBox
from dualplane.policy.jobs.runs.containers import ContainerJob, Running
from dualplane.policy.tenancy.guarantees import CPU
from dualplane.schemas.records.jobs import Attempt

Allows = Callable[[ContainerJob, str, RunnerBox], bool]
"""Whether the job may have that kind there."""


class RunnerPool:
    """A runner with several kinds is several hosts, each without the cores and memory that the others' jobs hold."""

    def __init__(self, boxes: Iterable[RunnerBox], now: float) -> None:
        self._now = now
        self._boxes: dict[str, RunnerBox] = {}
        self._stale: set[str] = set()
        """Hosts that have less room than the floor knows, since a job has started on the same runner."""
        self._homes: set[str] = set()
        """One host of each runner, for the jobs without GPUs."""
        hosts, stays = [], []
        for box in boxes:
            kinds = box.gpus_for_jobs() or {CPU: 0}
            home = next(iter(kinds))
            self._homes.add(f"{box.name}/{home}")
            for kind, gpus in kinds.items():
                name, millicores, memory_bytes = f"{box.name}/{kind}", box.millicores_for_jobs, box.memory_bytes
                for each in box.running:
                    if kind == (each.kind if each.attempt.gpus else home):
                        stays.append((each, name))
                    else:
                        millicores -= each.job.queued.millicores
                        memory_bytes -= each.job.queued.memory_bytes
                self._boxes[name] = box
                hosts.append(Host(name, kind, gpus, millicores, memory_bytes))
        self._floor = ClusterState(hosts)
        for each, name in stays:
            job = each.job.queued
            if each.leaving:
                self._floor.occupy(job._replace(run_s={each.kind: 0.0}), name, now)
            else:
                self._floor.occupy(job, name, each.attempt.started_at)

    def start(self, queue: Sequence[ContainerJob], allows: Allows, rules: Rules) -> Iterator[Running]:
        """Each is on its box before `allows` is asked about the next."""
        jobs = {job.id: job for job in queue}
        may_use = self._judge(jobs, allows, self._stale)
        for slot in starts(self._floor, (job.queued for job in queue), self._now, may_use, rules):
            job, box, kind = jobs[slot.job.id], self._boxes[slot.host.name], slot.job.kind_on(slot.host)
            gpus = tuple(box.free_gpus(kind)[: slot.job.gpus])
            number = job.live.run.attempts + 1
            attempt = Attempt(number=number, started_at=self._now, runner=box.name, device=kind, gpus=gpus)
            box.running.append(Running(job, attempt, box.name, leaving=False))
            self._stale.update(name for name, other in self._boxes.items() if other is box and name != slot.host.name)
            yield box.running[-1]

    def forecast(self, queue: Sequence[ContainerJob], allows: Allows) -> dict[str, Booking]:
        may_use = self._judge({job.id: job for job in queue}, allows, set())
        return forecast(self._floor, (job.queued for job in queue), self._now, may_use)

    def _judge(
        self, jobs: dict[str, ContainerJob], allows: Allows, shut: set[str]
    ) -> Callable[[QueuedJob, Host], bool]:
        def may_use(job: QueuedJob, host: Host) -> bool:
            box = self._boxes[host.name]
            if box.closed or host.name in shut or not (job.gpus or host.name in self._homes):
                return False
            return allows(jobs[job.id], job.kind_on(host), box)

        return may_use

    def is_settled(self) -> bool:
        """Otherwise a job may be waiting only because its room was last counted before this round's starts."""
        return not self._stale
