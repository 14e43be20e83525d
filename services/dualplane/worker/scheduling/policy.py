"""The three decisions by which a worker shares itself between streams and tenants."""

from collections.abc import Callable
from typing import NamedTuple

from dualplane.policy.batching.fair_queue import FairQueue
from dualplane.worker.scheduling.batching import DueTime, earliest_deadline
from dualplane.worker.scheduling.rate_allocator import RateAllocator


class SchedulingPolicy(NamedTuple):
    """The defaults are the product's. Benchmarks pass others, for comparison."""

    fair_queue: Callable[[], FairQueue] = FairQueue
    """Which tenants may run frames next."""
    due_s: DueTime = earliest_deadline
    """Which of their streams goes first."""
    rate_allocator: Callable[[], RateAllocator] = RateAllocator
    """Which streams must slow down."""


DEFAULT_SCHEDULING = SchedulingPolicy()
