"""Simpler rules for the queue. Each has the product's boxes, lending, preemption and backfill."""

from dualplane.policy.jobs.queue import QueuedJob, Rules


def by_submit(job: QueuedJob) -> float:
    return job.submit_s


def least_loaded(run_s: float, load: float, speed: float) -> float:
    return load


def fastest(run_s: float, load: float, speed: float) -> float:
    return run_s


FIFO = Rules(by_submit, least_loaded, patience_s=None, depth=1)
"""In strict order, and so the only one without backfill."""

SIMPLE_RULES = {
    "fifo_backfill": Rules(by_submit, least_loaded, patience_s=None),
    "fifo_backfill_fastest": Rules(by_submit, fastest, patience_s=None),
    "type_blind": Rules(cost=least_loaded, patience_s=None),
    "fastest_first": Rules(cost=fastest, patience_s=None),
}
