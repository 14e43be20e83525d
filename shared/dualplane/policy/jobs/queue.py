"""A waiting job, its place in the queue, and what each kind of GPU is worth to it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

PATIENCE_S = 7 * 24 * 3600.0
"""No job is ranked behind one that was submitted this much later."""

_SHORTEST_RUN_S = 1.0
_HALF_PATIENCE_GPU_S = 24 * 3600.0
_FULL_PRICE = 12.0
_PRICE_STEEPNESS = 6
_WAIT_PER_SAVING = 0.2
_MISMATCH_STEEPNESS = 4
"""These four were tuned on replays of public traces."""


class Needs(NamedTuple):
    """What a job takes of one host."""

    gpus: int = 0
    millicores: int = 0
    memory_bytes: int = 0


class QueuedJob(NamedTuple):
    """A job as the queue sees it: what it needs, and for how long."""

    id: str
    submit_s: float
    run_s: Mapping[str, float]
    """The predicted median, for each kind that it may use and no other. Without GPUs its kind is `CPU`."""
    needs: Needs
    tenant: str = ""
    priority: int = 0
    """Counts only among its tenant's jobs."""
    low: float = 1.0
    high: float = 1.0
    """The ends of the 80% interval, as multiples of the median."""
    was_preempted: bool = False

    @property
    def amount(self) -> int:
        """What counts against its tenant: its GPUs, or if it has none, its millicores."""
        return self.needs.gpus or self.needs.millicores

    @property
    def mean(self) -> float:
        """As a multiple of the median, by Swanson's rule. A few long runs make it far more than 1."""
        return 0.3 * self.low + 0.4 + 0.3 * self.high


def expected_end_s(started_s: float, run_s: float, now_s: float) -> float:
    """Each time that a job outlives its prediction, the prediction doubles: the older a job, the more it has left."""
    if started_s + run_s > now_s:
        return started_s + run_s
    run_s = max(run_s, _SHORTEST_RUN_S)
    while started_s + run_s <= now_s:  # The sum itself is compared, so no rounding can leave the end in the past.
        run_s *= 2
    return started_s + run_s


def rank(job: QueuedJob, mismatch: float = 1.0) -> float:
    """As if it had been submitted later, the more so the more GPU time it may need. Waiting does not change it."""
    gpu_s = max(job.needs.gpus, 1) * min(job.run_s.values(), default=0.0) * job.mean * mismatch**_MISMATCH_STEEPNESS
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


def best_matched_first(
    queue: Iterable[QueuedJob], free_kinds: Callable[[Needs], Iterable[str]], speeds: Mapping[str, float]
) -> list[QueuedJob]:
    """One tenant's jobs, with those ranked later that the free kinds suit badly.

    On a full cluster GPUs come free one by one. Each would otherwise go to the next job, however little it gains.
    `speeds` are those of the usual job.
    """

    def place(job: QueuedJob) -> tuple[int, float, str]:
        used = {kind: max(run_s, _SHORTEST_RUN_S) * speeds.get(kind, 1.0) for kind, run_s in job.run_s.items()}
        offered = [used[kind] for kind in free_kinds(job.needs) if kind in used]
        return -job.priority, rank(job, min(offered) / min(used.values()) if offered else 1.0), job.id

    return sorted(queue, key=place)


def cost(run_s: float, load: float, speed: float) -> float:
    """`load` is the part of the kind that others use. `speed` is for the usual job, where the mean kind has 1.

    A fast kind is expensive when it is scarce, which leaves it to the jobs that gain most from it.
    """
    return run_s * (1 + _FULL_PRICE * speed * load**_PRICE_STEEPNESS)


def patience_s(job: QueuedJob, gain_s: float, saving_s: float) -> float:
    """How long in all it may wait for a kind on which its median run is `gain_s` shorter, and costs `saving_s` less.

    Within `gain_s`, it more likely than not ends sooner for having waited. Of the saving only a part is spent, since
    the wait is a guess too. That goes by the mean, so a job that is sure to be short waits less than one that is not.
    """
    return min(gain_s, _WAIT_PER_SAVING * saving_s * job.mean)


class Rules(NamedTuple):
    """How a round decides. The defaults are the product's, and others serve for comparison."""

    rank: Callable[[QueuedJob], float] = rank
    cost: Callable[[float, float, float], float] = cost
    patience_s: Callable[[QueuedJob, float, float], float] | None = patience_s
    """With None, a job never waits while it could start."""
    matches_kinds: bool = True
    """Whether a tenant's order also goes by how well the free kinds suit each job."""
    depth: int = 256
    """A pass over the queue ends once this many jobs have to wait. With 1 the order is strict."""
    reservations: int = 2
    """So many of the jobs that have to wait reserve a host. Each idles GPUs while the host empties."""
