"""The ways of placing streams that are compared. Run as a program, it is the scheduler and the migrator of one."""

import asyncio
import itertools
import math
import sys
from typing import NamedTuple

import uvloop

from dualplane.cli.assembly import RealPlanes, assemble
from dualplane.policy.placement import loads
from dualplane.policy.placement.pool import Pool
from dualplane.runtime.service.logs import TEXT, configure_logging
from dualplane.runtime.service.settings import Settings


class Arm(NamedTuple):
    title: str
    migrates: bool = True
    planes: int = 2


ARMS = {
    "dualplane": Arm("dualplane"),
    "one_plane": Arm("dualplane on one plane", planes=1),
    "compute_only": Arm("migration by compute alone"),
    "least_loaded": Arm("least loaded, static", migrates=False),
    "round_robin": Arm("round robin", migrates=False),
}


def _become(arm: str) -> None:
    """A baseline is the product with one thing changed. `least_loaded` merely lacks the migrator."""
    if arm == "compute_only":
        loads.total_capacity = lambda _: math.inf
    elif arm == "round_robin":
        turns = itertools.count()
        Pool.place = lambda pool, _, admitted: sorted(pool.workers)[next(turns) % len(pool.workers)]


async def _serve(role: str, settings: Settings) -> None:
    async with assemble(role, settings, RealPlanes(settings)) as service:
        await service.run()


async def _main(arm: str) -> None:
    roles = ("scheduler", "migrator") if ARMS[arm].migrates else ("scheduler",)
    await asyncio.gather(*(_serve(role, Settings()) for role in roles))


if __name__ == "__main__":
    configure_logging("info", TEXT)
    _become(sys.argv[1])
    uvloop.run(_main(sys.argv[1]))
