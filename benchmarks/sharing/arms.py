"""The ways of sharing a pool that are compared. Run as a program, it is one service of one of them.

A baseline is the product with one thing changed. It still sheds late frames, slows producers down, and moves streams.
"""

import asyncio
import contextlib
import copy
import gc
import signal
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import uvloop

from benchmarks.sharing.devices import PacedEngine
from dualplane.cli.assembly import RealPlanes, run_until
from dualplane.inference.devices import allowed_cores
from dualplane.migrator.service import Migrator
from dualplane.policy.batching.fair_queue import FairQueue
from dualplane.policy.placement.loads import Demand, WorkerLoad
from dualplane.policy.placement.pool import PlacementPolicy, Pool, Unplaced
from dualplane.runtime.data.brokers import close_all
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.runtime.service.base import Service
from dualplane.runtime.service.logs import TEXT, configure_logging
from dualplane.runtime.service.settings import Settings
from dualplane.scheduler.service import Scheduler
from dualplane.worker.models.engine import ModelCache
from dualplane.worker.pipeline import DEFAULT_SCHEDULING, SchedulingPolicy
from dualplane.worker.scheduling.rate_allocator import RateAllocator
from dualplane.worker.service import Worker
from dualplane.worker.streams.active_stream import ActiveStream
from dualplane.worker.telemetry.monitors import LoopCpuMeter

WORKERS_FPS = {"small": 20, "medium": 30, "large": 50}
PARTITION = {"owner": ("large",), "other": ("small", "medium")}
"""Each has half of the pool, which is its guarantee."""


class _EveryoneAtOnce(FairQueue):
    def choose(self, waiting: Mapping[str, bool], now_s: float) -> list[set[str]]:
        return [set(waiting)]


class _OneTenantForAll(RateAllocator):
    """No tenant has this name, so no quota applies."""

    def tenant_of(self, stream: ActiveStream) -> str:
        return ""


def _first_sent(stream: ActiveStream) -> float:
    return stream.waiting[0].sent_s


class FixedPartition(Pool):
    """Keeps each tenant's streams on its own workers."""

    def place(self, demand: Demand, *, admitted: bool) -> str | Unplaced:
        own = copy.copy(self)
        own.workers = {name: each for name, each in self.workers.items() if name in PARTITION[demand.tenant]}
        return Pool.place(own, demand, admitted=admitted)

    def eligible(self, demand: Demand, workers: Iterable[str]) -> list[str]:
        return super().eligible(demand, (name for name in workers if name in PARTITION[demand.tenant]))

    def objection(self, demand: Demand, worker: WorkerLoad, *, admitted: bool) -> str | None:
        is_own = worker.name in PARTITION[demand.tenant]
        return super().objection(demand, worker, admitted=admitted) if is_own else "belongs to another tenant"


class Sharing(NamedTuple):
    """How the workers choose between tenants, and where streams may go."""

    scheduling: SchedulingPolicy = DEFAULT_SCHEDULING
    placement: PlacementPolicy = Pool


_EDF = SchedulingPolicy(fair_queue=_EveryoneAtOnce, rate_allocator=_OneTenantForAll)
ARMS = {
    "dualplane": Sharing(),
    "partition": Sharing(placement=FixedPartition),
    "edf": Sharing(_EDF),
    "fcfs": Sharing(_EDF._replace(due_s=_first_sent)),
}


async def _serve(arm: Sharing, role: str, name: str) -> None:
    settings, stop = Settings(name=name), asyncio.Event()
    planes = RealPlanes(settings)
    async with contextlib.AsyncExitStack() as stack:
        control = planes.control(role)
        stack.push_async_callback(control.close)
        await control.connect()
        service: Service[Any]
        if role == "worker":
            data = planes.data(measured=True)
            stack.push_async_callback(close_all, data)
            files = settings.required("files_url"), settings.required("files_token")
            engine = PacedEngine(WORKERS_FPS[name], ModelCache(ModelFolder(settings.dir), *files))
            service = Worker(settings, control, data, [engine], (), LoopCpuMeter(allowed_cores()), arm.scheduling)
        else:
            service = (Scheduler if role == "scheduler" else Migrator)(name, control, arm.placement)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        gc.freeze()  # As `dualplane serve` does.
        await run_until(service, stop, settings)


if __name__ == "__main__":
    configure_logging("INFO", TEXT)
    uvloop.run(_serve(ARMS[sys.argv[1]], *sys.argv[2:]))
