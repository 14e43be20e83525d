"""The workers that are compared. Run as a program, it is one of them: the product's own, on these devices."""

import asyncio
import gc
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import NamedTuple

import uvloop

from benchmarks.splitting.executors import Executor, executors
from dualplane.cli.assembly import RealPlanes, run_until
from dualplane.inference.devices import allowed_cores, choose_device, share_cores, usable_cores
from dualplane.inference.profiles.process import measure
from dualplane.policy.batching.splitting import DeviceSpeed, SlotOffer, Splitter
from dualplane.runtime.data.brokers import close_all
from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.runtime.service.logs import TEXT, configure_logging
from dualplane.runtime.service.settings import Settings
from dualplane.schemas.control.heartbeat import DeviceReport
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.records.profiles import Measurement
from dualplane.worker.models.engine import Engine, ModelCache, OnnxEngine, WarmModel
from dualplane.worker.models.watchdog import Watching
from dualplane.worker.pipeline import DEFAULT_SCHEDULING
from dualplane.worker.service import Worker
from dualplane.worker.telemetry.monitors import LoopCpuMeter

SHARES = {"fast": 0.6, "slow": 0.2}
"""Of a core each. That leaves more than one of two cores to the worker's event loop, the brokers and the cameras."""


class AnyFreeDevice(Splitter):
    """Whichever device is free takes the next frames, the quickest first, in chunks of the same sizes."""

    def offers(
        self, speeds: Mapping[str, DeviceSpeed], units: int, now_s: float, busy_until_s: float = 0.0
    ) -> Iterator[SlotOffer]:
        free = {device: speeds[device].estimate(now_s, now_s) for device, count in self._free.items() if count}
        for device in sorted(free, key=lambda device: free[device].finish_s(1)):
            yield SlotOffer(device, min(units, speeds[device].chunk), free[device], is_quickest=True)


class WorkerSetup(NamedTuple):
    devices: tuple[str, ...]
    splitter: type[Splitter] = Splitter


WORKERS = {
    "fast": WorkerSetup(("fast",)),
    "slow": WorkerSetup(("slow",)),
    "dualplane": WorkerSetup(("fast", "slow")),
    "any-free": WorkerSetup(("fast", "slow"), AnyFreeDevice),
}


class ThrottledEngine(OnnxEngine):
    """Its one slot is a thread under a quota, and so are its warm-up and its profile."""

    def __init__(self, executor: Executor, cache: ModelCache) -> None:
        super().__init__(executor.device, 1, cache)
        self.device = DeviceReport(id=executor.name, name=f"{executor.share:g} of a core", slots=1)
        self._slots = executor.thread

    async def load(self, record: ModelRecord, watching: Watching) -> WarmModel:
        warm = await super().load(record, watching)
        return warm._replace(frame_s=await asyncio.wrap_future(self._slots.submit(warm.model.warm_up)))

    async def measure(self, record: ModelRecord) -> Measurement:
        """A process has the quota of the thread that starts it."""
        timing = measure(await self._cache.fetch(record.sha256), record.options, self._device)
        return await asyncio.wrap_future(self._slots.submit(asyncio.run, timing))


def _engines(names: Sequence[str], gpu: str, cache: ModelCache, stack: AsyncExitStack) -> list[Engine]:
    """With a GPU, the two are what any worker would have, and no quota is set."""
    cpu = choose_device("cpu")
    if gpu:
        devices = {"fast": choose_device(gpu), "slow": cpu}
        slots = share_cores(list(devices.values()), usable_cores() - 1)
        return [OnnxEngine(devices[name], max(slots[devices[name]], 1), cache) for name in names]
    pair = stack.enter_context(executors(dict.fromkeys(SHARES, cpu)))
    for executor in pair:
        executor.throttle(SHARES[executor.name])
    return [ThrottledEngine(executor, cache) for executor in pair if executor.name in names]


async def _serve(name: str, gpu: str) -> None:
    settings, setup, stop = Settings(name=name), WORKERS[name], asyncio.Event()
    cache = ModelCache(ModelFolder(settings.dir), settings.required("files_url"), settings.required("files_token"))
    async with AsyncExitStack() as stack:
        engines, planes = _engines(setup.devices, gpu, cache, stack), RealPlanes(settings)
        control, data = planes.control("worker"), planes.data(measured=True)
        stack.push_async_callback(control.close)
        stack.push_async_callback(close_all, data)
        await control.connect()
        policy = DEFAULT_SCHEDULING._replace(splitter=setup.splitter)
        worker = Worker(settings, control, data, engines, (), LoopCpuMeter(allowed_cores()), policy)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        gc.freeze()  # As `dualplane serve` does.
        await run_until(worker, stop, settings)


if __name__ == "__main__":
    configure_logging("INFO", TEXT)
    uvloop.run(_serve(*sys.argv[1:]))
