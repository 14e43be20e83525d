"""A container job, with what it needs and how long it should take."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from dualplane.policy.cluster.records import Records
from dualplane.policy.jobs.queue import QueuedJob
from dualplane.policy.jobs.runs.live import Live
from dualplane.policy.tenancy.guarantees import CPU, is_of_type
from dualplane.schemas.api.jobs import ContainerWork
from dualplane.schemas.records.jobs import Attempt, JobForecast

MILLI = 1000
DEFAULT_RUN_S = 600.0
"""For a job without a forecast."""


@dataclass(frozen=True)
class ContainerJob:
    live: Live
    work: ContainerWork
    queued: QueuedJob

    @property
    def id(self) -> str:
        return self.queued.id

    @property
    def tenant(self) -> str:
        return self.queued.tenant

    @property
    def kinds(self) -> Collection[str]:
        """Those of the runners' that it may use; while it runs, also the one that it has."""
        return self.queued.run_s.keys()

    @property
    def amount(self) -> int:
        """What counts against its tenant: its GPUs, or if it has none, its millicores."""
        return self.queued.gpus or self.queued.millicores


@dataclass
class Running:
    job: ContainerJob
    attempt: Attempt
    runner: str
    leaving: bool

    @property
    def kind(self) -> str:
        return self.attempt.device


def container_of(live: Live, work: ContainerWork, records: Records, gpu_kinds: Iterable[str]) -> ContainerJob:
    job, forecast = live.job, records.of(JobForecast).get(live.job.name)
    kinds = {kind for kind in gpu_kinds if suits(work, kind)} if work.gpus else {CPU}
    if live.run.attempt:
        kinds.add(live.run.attempt.device)
    known_s = {kind: duration.median_s for kind, duration in forecast.durations.items()} if forecast else {}
    otherwise_s = max(known_s.values(), default=DEFAULT_RUN_S)
    queued = QueuedJob(
        id=job.name,
        submit_s=job.submitted_at,
        run_s={kind: known_s.get(kind, otherwise_s) for kind in sorted(kinds)},
        gpus=work.gpus,
        millicores=round(work.cpus * MILLI),
        memory_bytes=work.memory,
        tenant=job.tenant,
        priority=job.priority,
    )
    return ContainerJob(live, work, queued)


def suits(work: ContainerWork, gpu_kind: str) -> bool:
    return not work.gpu_types or any(is_of_type(gpu_kind, device_type) for device_type in work.gpu_types)
