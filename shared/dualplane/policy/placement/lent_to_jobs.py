"""What container jobs hold of the workers beside them. A stream should not preempt one if there is room elsewhere."""

from collections import defaultdict

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.tenancy.guarantees import CPU
from dualplane.schemas.api.jobs import ContainerWork
from dualplane.schemas.records.jobs import JobRecord, JobRun


def lent_to_jobs(records: Records, membership: Membership) -> dict[str, float]:
    """By worker, as a share of it. One GPU counts as all, since a stream there would take it back."""
    runners = {runner.name: runner for runner in membership.alive("runner")}
    cores, gpus = defaultdict[str, float](float), defaultdict[str, set[str]](set)
    for name, run in records.of(JobRun).items() if runners else ():
        runner = runners.get(run.attempt.runner or "") if run.attempt else None
        if run.attempt and runner and (job := records.of(JobRecord).get(name)) and isinstance(job.work, ContainerWork):
            offered = sum(device.slots for device in runner.devices if device.id == CPU)
            cores[runner.heartbeat.host] += job.work.cpus / max(offered, job.work.cpus)
            gpus[runner.heartbeat.host].update(run.attempt.gpus)
    return {
        worker.name: 1.0 if any(device.id in gpus[host] for device in worker.devices) else min(cores[host], 1.0)
        for worker in (membership.alive("worker") if cores else ())
        if (host := worker.heartbeat.host) in cores
    }
