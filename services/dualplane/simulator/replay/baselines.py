"""Simpler rules for the queue. Each has the product's boxes, lending, preemption and backfill."""

from dualplane.policy.jobs.queue import QueuedJob, Rules


def by_submit(job: QueuedJob) -> float:
    return job.submit_s


def least_loaded(run_s: float, load: float, speed: float) -> float:
    return load


def fastest(run_s: float, load: float, speed: float) -> float:
    return run_s


_ANY_KIND = Rules(cost=least_loaded, patience_s=None, matches_kinds=False)

FIFO = _ANY_KIND._replace(rank=by_submit, depth=1)
"""In strict order, and so the only one without backfill."""

SIMPLE_RULES = {
    "fifo_backfill": _ANY_KIND._replace(rank=by_submit),
    "fifo_backfill_fastest": _ANY_KIND._replace(rank=by_submit, cost=fastest),
    "type_blind": _ANY_KIND,
    "fastest_first": _ANY_KIND._replace(cost=fastest),
}
