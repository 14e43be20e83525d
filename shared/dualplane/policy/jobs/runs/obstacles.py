"""Why a container job cannot be queued for any runner, and what would mend that."""

from collections.abc import Collection

from dualplane.policy.jobs.images import is_allowed
from dualplane.policy.jobs.runs.boxes import RunnerBox
from dualplane.policy.jobs.runs.containers import MILLI, ContainerJob
from dualplane.policy.jobs.runs.holdings import TenantUsage
from dualplane.policy.tenancy.guarantees import CPU
from dualplane.schemas.limits import MIB


def obstacle(
    job: ContainerJob, boxes: Collection[RunnerBox], holdings: TenantUsage, images: Collection[str]
) -> str | None:
    """None if it need only wait for other jobs."""
    if not is_allowed(job.work.image, images):
        return f"the image {job.work.image} is no longer allowed; have an admin add it under images, or cancel the job"
    if not boxes:
        return "no runner is running; start one"
    places = [(box, kind) for box in boxes for kind in job.kinds if box.could_hold(job, kind)]
    if not places:
        return _too_large(job, boxes)
    if not (places := [(box, kind) for box, kind in places if holdings.is_under_ceiling(job, kind, alone=True)]):
        what = "cores" if CPU in job.kinds else "GPUs"
        return f"it alone would pass the ceiling of tenant {job.tenant}; ask for fewer {what}, or raise the ceiling"
    if all(box.closed for box, _ in places):
        return f"runner {places[0][0].name} {places[0][0].closed}"
    if not any(box.streams_leave_room(job, kind) for box, kind in places if not box.closed):
        return "streams use the devices that it needs; it starts when they leave them, or on a runner that you add"
    return None


def _too_large(job: ContainerJob, boxes: Collection[RunnerBox]) -> str:
    work, kinds = job.work, sorted({kind for box in boxes for kind in box.gpus.values()})
    if work.gpus and not kinds:
        return "no runner has a GPU; start one that has, or ask for none"
    if not job.kinds:
        return f"no runner has a GPU of type {' or '.join(work.gpu_types)}; choose from {', '.join(kinds)}"
    gpus = max(list(box.gpus.values()).count(kind) for box in boxes for kind in job.kinds)
    cores = max(box.millicores for box in boxes) / MILLI
    memory_mib = max(box.memory_bytes for box in boxes) // MIB
    if work.gpus > gpus:
        lack = f"{work.gpus} GPUs of one kind, and the most on one runner is {gpus}"
    elif work.cpus > cores:
        lack = f"{work.cpus:g} cores, and the most on one runner is {cores:g}"
    elif work.memory > memory_mib * MIB:
        lack = f"{work.memory // MIB} MiB of memory, and the most on one runner is {memory_mib} MiB"
    else:
        lack = "GPUs, cores and memory that no one runner has together"
    return f"it needs {lack}; ask for less, or add a larger runner"
