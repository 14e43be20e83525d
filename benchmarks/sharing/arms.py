"""The ways in which a worker may choose between tenants. Run as a program, it is a worker that keeps to one.

A baseline is the product without tenants. It still sheds late frames, and tells producers to slow down.
"""

import sys
from collections.abc import Mapping

from dualplane.cli.commands.serve import run_service
from dualplane.policy.batching.fair_queue import FairQueue
from dualplane.worker.pipeline import DEFAULT_SCHEDULING, SchedulingPolicy
from dualplane.worker.scheduling.rate_allocator import RateAllocator
from dualplane.worker.streams.active_stream import ActiveStream


class _EveryoneAtOnce(FairQueue):
    def choose(self, waiting: Mapping[str, bool], now_s: float) -> list[set[str]]:
        return [set(waiting)]


class _OneTenantForAll(RateAllocator):
    """No tenant has this name, so no quota applies."""

    def tenant_of(self, stream: ActiveStream) -> str:
        return ""


def _first_sent(stream: ActiveStream) -> float:
    return stream.waiting[0].sent_s


_EDF = SchedulingPolicy(fair_queue=_EveryoneAtOnce, rate_allocator=_OneTenantForAll)
POLICIES = {"dualplane": DEFAULT_SCHEDULING, "edf": _EDF, "fcfs": _EDF._replace(due_s=_first_sent)}
ARMS = tuple(POLICIES)

if __name__ == "__main__":
    run_service(["worker", *sys.argv[2:]], POLICIES[sys.argv[1]])
