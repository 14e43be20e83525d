"""Which running jobs give way: to the streams on their host, and to jobs within a guarantee."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from dualplane.policy.jobs.runs.boxes import RunnerBox
from dualplane.policy.jobs.runs.containers import MILLI, ContainerJob, Running
from dualplane.policy.jobs.runs.holdings import TenantUsage
from dualplane.policy.tenancy.device_allocation import DEVICES, Box, DeviceJob, allot
from dualplane.policy.tenancy.guarantees import CPU


def in_the_way_of_streams(box: RunnerBox, borrowers: Collection[str], holdings: TenantUsage) -> list[Running]:
    def dispensability(each: Running) -> tuple[bool, float, int, float]:
        job = each.job
        return job.id in borrowers, holdings.debt(job.tenant), -job.queued.priority, each.attempt.started_at

    staying = sorted((each for each in box.running if not each.leaving), key=dispensability)
    victims = []
    held = 0
    for each in staying:  # The most deserving first, and each that still fits stays.
        need = box.streams.admitted if each.job.id in borrowers else box.streams.guaranteed
        own = box.streams.by_tenant[each.job.tenant]
        cores = max(need.cores, own.cores)
        is_short = cores > 0 and held + each.job.queued.millicores + cores * MILLI > box.millicores
        if is_short or (need.gpus | own.gpus).intersection(each.attempt.gpus):
            victims.append(each)
        else:
            held += each.job.queued.millicores
    return victims


def reclaims(
    owners: Sequence[ContainerJob], boxes: Mapping[str, RunnerBox], borrowers: Collection[str], holdings: TenantUsage
) -> Iterator[tuple[ContainerJob, str, list[Running]]]:
    """For those of the `owners` that can be given room: on which runner, and who has yet to be told to leave it.

    One kind at a time, since a runner has cores and perhaps several kinds of GPU, and a `Box` has one kind.
    """
    running = {each.job.id: each for box in boxes.values() for each in box.running}
    waiting, open_boxes = {job.id: job for job in owners}, [box for box in boxes.values() if not box.closed]
    for kind in sorted({kind for job in owners for kind in job.kinds}, key=lambda kind: (kind == CPU, kind)):
        jobs = [_placed(each, kind, each.job.id in borrowers) for each in running.values()]
        for place, job in enumerate(waiting.values()):
            if kind in job.kinds and holdings.is_guaranteed(job, kind) and holdings.is_under_ceiling(job, kind):
                allowed = frozenset(box.name for box in open_boxes if box.streams_leave_room(job, kind))
                jobs.append(DeviceJob(job.id, job.tenant, _needs(job, job.amount), created_s=place, allowed=allowed))
        plan = allot((_as_box(box, kind) for box in boxes.values()), jobs, holdings.quotas)
        for job_id, reclaim in plan.reclaims.items():
            yield waiting.pop(job_id), reclaim.box, [running[victim.id] for victim in reclaim.victims]
        claimed = {reclaim.box for reclaim in plan.reclaims.values()}
        open_boxes = [box for box in open_boxes if box.name not in claimed]


def _as_box(box: RunnerBox, kind: str) -> Box:
    devices = box.millicores_for_jobs if kind == CPU else box.gpus_for_jobs().get(kind, 0)
    return Box(box.name, kind, {DEVICES: devices, "millicores": box.millicores_for_jobs, "memory": box.memory_bytes})


def _needs(job: ContainerJob, devices: int) -> dict[str, int]:
    return {DEVICES: devices, "millicores": job.queued.millicores, "memory": job.queued.memory_bytes}


def _placed(running: Running, kind: str, is_borrower: bool) -> DeviceJob:
    job = running.job
    return DeviceJob(
        job.id,
        job.tenant,
        _needs(job, job.amount if running.kind == kind else 0),
        priority=job.queued.priority,
        created_s=running.attempt.started_at,
        box=running.runner,
        leaving=running.leaving,
        guarded=running.kind not in (kind, CPU),  # To stop it for its cores would leave its GPUs idle.
        borrows=is_borrower,
    )
