"""A worker's devices: which of them work, and how they are."""

import asyncio
import logging
import math
from collections.abc import Sequence

from dualplane.inference.errors import DeviceError
from dualplane.policy.batching.splitting import Splitter
from dualplane.runtime.service.timing import now_s, until_next_tick_s
from dualplane.schemas.control.checkup import DeviceCheck
from dualplane.schemas.control.heartbeat import DeviceHealth, DeviceReport
from dualplane.schemas.errors import DualplaneError
from dualplane.worker.models.engine import Engine

log = logging.getLogger(__name__)

_HEALTH_PERIOD_S = 2.0
_HEALTH_TIMEOUT_S = 5.0
_CHECK_TIMEOUT_S = 10.0
_CROWDED = 0.9
_CROWDED_FOR_S = 10.0


class Devices:
    """The engines of one worker, with their health and their faults."""

    def __init__(self, engines: Sequence[Engine], splitter: type[Splitter] = Splitter) -> None:
        self.engines = {engine.device.id: engine for engine in engines}
        self.splitter = splitter({engine.device.id: engine.device.slots for engine in engines})
        self.faults: dict[str, str] = {}
        self.faulted = asyncio.Event()
        self._health = dict.fromkeys(self.engines, DeviceHealth())
        self._ran_out_s = -math.inf

    @property
    def working(self) -> list[str]:
        return [device for device in self.engines if device not in self.faults]

    @property
    def is_short_of_memory(self) -> bool:
        return now_s() - self._ran_out_s < _CROWDED_FOR_S or any(
            health.memory_bytes and (health.memory_used_bytes or 0) > _CROWDED * health.memory_bytes
            for health in self._health.values()
        )

    def note_lack_of_memory(self) -> None:
        self._ran_out_s = now_s()

    def fail(self, device: str, error: DeviceError) -> None:
        if device not in self.faults:
            log.error("%s has failed: %s", device, error)
            self.faults[device] = f"{device} has failed ({error})"
            self.splitter.retire(device)
            self.faulted.set()

    async def replacement(self) -> str:
        """A device for the frames of one that has failed. With none left, the worker ends while they wait."""
        if not self.working:
            await asyncio.Event().wait()
        return self.working[0]

    async def probe(self) -> None:
        for device in self.working:
            try:
                await self.engines[device].probe()
            except DeviceError as fault:
                self.fail(device, fault)
                raise

    async def check(self) -> list[DeviceCheck]:
        failures = dict(self.faults)
        for device in self.working:
            try:
                async with asyncio.timeout(_CHECK_TIMEOUT_S):
                    await self.engines[device].probe()
            except TimeoutError:
                failures[device] = f"it had no free slot for {_CHECK_TIMEOUT_S:g} s"
            except DualplaneError as error:
                failures[device] = str(error)
        return [DeviceCheck(id=each.id, name=each.name, failure=failures.get(each.id)) for each in self.reports()]

    async def watch_health(self) -> None:
        while True:
            for device in self.working:
                try:
                    async with asyncio.timeout(_HEALTH_TIMEOUT_S):
                        self._health[device] = await self.engines[device].read_health()
                except TimeoutError:
                    self._health[device] = DeviceHealth()
                except DeviceError as fault:
                    self.fail(device, fault)
            await asyncio.sleep(until_next_tick_s(_HEALTH_PERIOD_S))

    def reports(self) -> list[DeviceReport]:
        return [
            engine.device.model_copy(update={"health": self._health[device], "fault": self.faults.get(device)})
            for device, engine in self.engines.items()
        ]
