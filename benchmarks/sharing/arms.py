"""The ways in which a worker may choose between tenants. Run as a program, it is a worker that keeps to one."""

import runpy
import sys
from typing import Any

from dualplane.policy.tenancy.fair_queue import FairQueue
from dualplane.worker.scheduling import batching
from dualplane.worker.scheduling.rate_allocator import RateAllocator
from dualplane.worker.streams.reorder_buffer import ReorderBuffer

ARMS = ("dualplane", "edf", "fcfs")


class _Anonymous:
    """A flow that is not known to be any tenant's."""

    tenant = ""

    def __init__(self, flow: ReorderBuffer) -> None:
        self.flow = flow

    def __getattr__(self, name: str) -> Any:
        return getattr(self.flow, name)


def _become(arm: str) -> None:
    """A baseline is the product without tenants. It still sheds late frames, and tells producers to slow down."""
    if arm == "dualplane":
        return
    turn = RateAllocator.turn

    def turn_blindly(
        rationing: RateAllocator, costs: dict[ReorderBuffer, float], _: object, *rest: Any
    ) -> dict[ReorderBuffer, Any]:
        rations = turn(rationing, {_Anonymous(flow): cost for flow, cost in costs.items()}, {}, *rest)
        return {each.flow: ration for each, ration in rations.items()}

    RateAllocator.turn = turn_blindly
    FairQueue.choose = lambda _, waiting, __: [set(waiting)]
    if arm == "fcfs":
        batching._due_s = lambda flow: flow.waiting[0].sent_s


if __name__ == "__main__":
    _become(sys.argv.pop(1))
    runpy.run_module("dualplane.cli", run_name="__main__")
