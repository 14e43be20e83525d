"""Jobs and boxes as the queue sees them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

CPU = "cpu"
_SHORTEST_RUN_S = 1.0


class Host(NamedTuple):
    """A box and its GPUs, which are of one kind. A job must fit on one host."""

    name: str
    kind: str
    gpus: int
    millicores: int = 0
    memory_bytes: int = 0


class QueuedJob(NamedTuple):
    id: str
    submit_s: float
    run_s: Mapping[str, float]
    """Predicted, for each kind that it may use and no other. Without GPUs its kind is `CPU`, on any host."""
    gpus: int = 0
    millicores: int = 0
    memory_bytes: int = 0
    tenant: str = ""
    priority: int = 0
    """Counts only among its tenant's jobs."""

    def kind_on(self, host: Host) -> str:
        return host.kind if self.gpus else CPU


class Booking(NamedTuple):
    """Where and when a job is predicted to run."""

    job: QueuedJob
    host: Host
    start_s: float
    end_s: float


def expected_end_s(started_s: float, run_s: float, now_s: float) -> float:
    """Each time that a job outlives its prediction, the prediction doubles: the older a job, the more it has left."""
    if started_s + run_s > now_s:
        return started_s + run_s
    run_s = max(run_s, _SHORTEST_RUN_S)
    return started_s + math.ldexp(run_s, max(math.frexp((now_s - started_s) / run_s)[1], 0))
