"""Simpler policies, for comparison. Each differs from the product's only in what its name says."""

from dualplane.policy.jobs.queue import QueuedJob, Rules, price
from dualplane.simulator.replay.engine import Policy

_COST_OF_WAITING = 1e15
"""These take any kind that is free before they wait for another."""


def by_submit(job: QueuedJob) -> float:
    return job.submit_s


def by_gpu_time(job: QueuedJob) -> float:
    return job.gpus * min(job.run_s.values())


def least_loaded(wait_s: float, run_s: float, load: float, speed: float) -> float:
    return _COST_OF_WAITING + wait_s if wait_s else load


def fastest(wait_s: float, run_s: float, load: float, speed: float) -> float:
    return _COST_OF_WAITING + wait_s if wait_s else run_s


def cheapest(wait_s: float, run_s: float, load: float, speed: float) -> float:
    return _COST_OF_WAITING + wait_s if wait_s else run_s * (1 + price(load, speed))


FIFO = Policy(by_submit, Rules(least_loaded, depth=1))
TYPE_BLIND = Policy(rules=Rules(least_loaded))
FASTEST_FIRST = Policy(rules=Rules(fastest))
PRICE_ONLY = Policy(rules=Rules(cheapest))
