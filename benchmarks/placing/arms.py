"""The ways of placing streams that are compared. Run as a program, it is the scheduler and the migrator of one."""

import asyncio
import contextlib
import itertools
import math
import sys
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import uvloop

from dualplane.cli.assembly import RealPlanes
from dualplane.migrator.service import Migrator
from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.placement.loads import Demand
from dualplane.policy.placement.pool import PlacementPolicy, Pool
from dualplane.runtime.service.logs import TEXT, configure_logging
from dualplane.runtime.service.settings import Settings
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
    policy: PlacementPolicy = Pool
    migrates: bool = True
    planes: int = 2


ARMS = {
    "dualplane": Arm("dualplane"),
    "one_plane": Arm("dualplane on one plane", planes=1),
    "compute_only": Arm("migration by compute alone", ComputeOnly),
    "least_loaded": Arm("least loaded, static", migrates=False),
    "round_robin": Arm("round robin", partial(RoundRobin, itertools.count()), migrates=False),
}


async def _serve(service: type[Scheduler | Migrator], policy: PlacementPolicy) -> None:
    settings = Settings()
    async with contextlib.AsyncExitStack() as stack:
        control = RealPlanes(settings).control(service.role)
        stack.push_async_callback(control.close)
        await control.connect()
        await service(settings.name, control, policy).run()


async def _main(arm: Arm) -> None:
    services = (Scheduler, Migrator) if arm.migrates else (Scheduler,)
    await asyncio.gather(*(_serve(service, arm.policy) for service in services))


if __name__ == "__main__":
    configure_logging("info", TEXT)
    uvloop.run(_main(ARMS[sys.argv[1]]))
