"""The ways of placing streams that are compared."""

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import NamedTuple

from dualplane.migrator.service import Migrator
from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.loads import Demand
from dualplane.policy.placement.pool import PlacementPolicy, Pool
from dualplane.runtime.control.plane import ControlPlane
from dualplane.scheduler.service import Scheduler


class ComputeOnly(Pool):
    """Takes every link to be without limit."""

    def link_bytes_per_s(self, worker: Member) -> float:
        return math.inf


class RoundRobin(Pool):
    """Gives each stream to the next worker. A pool lasts for one decision, so the count is kept outside."""

    def __init__(self, turns: Iterator[int], records: Records, membership: Membership) -> None:
        super().__init__(records, membership)
        self._turns = turns

    def place(self, demand: Demand, *, admitted: bool) -> str:
        return sorted(self.workers)[next(self._turns) % len(self.workers)]


class Arm(NamedTuple):
    """A baseline is the product with one thing changed."""

    title: str
    new_policy: Callable[[], PlacementPolicy] = lambda: Pool
    migrates: bool = True


ARMS = {
    "dualplane": Arm("dualplane"),
    "static": Arm("the same, without moves", migrates=False),
    "compute_only": Arm("by compute alone", lambda: ComputeOnly),
    "round_robin": Arm("round robin", lambda: partial(RoundRobin, itertools.count()), migrates=False),
}


async def run_control(arm: Arm, connect: Callable[[str], Awaitable[ControlPlane]]) -> None:
    """The scheduler, and the migrator if the arm has one. `connect` is given each one's role."""
    kinds = (Scheduler, Migrator) if arm.migrates else (Scheduler,)
    services = [kind(kind.role, await connect(kind.role), arm.new_policy()) for kind in kinds]
    await asyncio.gather(*(service.run() for service in services))
