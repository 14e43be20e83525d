"""Short jobs first, and none for ever last."""

from collections import defaultdict
from collections.abc import Iterable

from dualplane.policy.jobs.queue.terms import QueuedJob

PATIENCE_S = 7 * 24 * 3600.0
"""No job is ranked behind one that was submitted this much later."""
_HALF_PATIENCE_GPU_S = 24 * 3600.0


def rank(job: QueuedJob) -> float:
    """As if it had been submitted later, the more so the more GPU time it needs. Waiting does not change it."""
    gpu_s = max(job.gpus, 1) * min(job.run_s.values(), default=0.0)
    return job.submit_s + PATIENCE_S * gpu_s / (gpu_s + _HALF_PATIENCE_GPU_S)


def is_overdue(job: QueuedJob, now_s: float) -> bool:
    return now_s - job.submit_s > PATIENCE_S


def in_order(jobs: Iterable[QueuedJob]) -> list[QueuedJob]:
    """By rank. Priority then deals a tenant's places out again among its own jobs, so it costs no other tenant."""
    ranked = sorted(jobs, key=lambda job: (rank(job), job.id))
    own = defaultdict[str, list[QueuedJob]](list)
    for job in sorted(ranked, key=lambda job: -job.priority):
        own[job.tenant].append(job)
    turns = {tenant: iter(theirs) for tenant, theirs in own.items()}
    return [next(turns[job.tenant]) for job in ranked]
