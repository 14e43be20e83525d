"""The models that a worker has loaded, or is loading."""

import asyncio
import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial

from dualplane.inference.errors import DeviceError, DeviceFull
from dualplane.policy.batching.splitting import DeviceSpeed
from dualplane.policy.batching.throughput import frames_per_s
from dualplane.runtime.service.base import Spawn
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.control.heartbeat import ModelReport, ModelTiming
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.records.cluster import ModelRecord
from dualplane.schemas.records.profiles import Cost
from dualplane.schemas.site.models import Runtime
from dualplane.vision.errors import ModelError
from dualplane.worker.models.devices import Devices
from dualplane.worker.models.engine import Engine, WarmModel
from dualplane.worker.models.watchdog import Watchdog

log = logging.getLogger(__name__)

_IDLE_S = 60.0
_IDLE_WHEN_CROWDED_S = 2.0
_RETRY_UNAVAILABLE_S = 1.0
_UNAVAILABLE_FOR_S = 10.0
_RETRY_FAILED_S = 15.0
_SMOOTHING = 0.02


class Replica:
    """One model on one device. `speed` follows the last few batches, to size the next; `service_s` is far steadier."""

    def __init__(self, record: ModelRecord, slots: int, warm: WarmModel, runtime: Runtime | None) -> None:
        self.record = record
        self.runtime = runtime
        self.slots = slots
        self.model, self.service_s, self._memory_bytes, self.gpu_s = warm
        self.speed = DeviceSpeed(Cost(each_s=warm.frame_s), warm.model.max_batch)
        self._batch = 1.0
        self._frames = 0

    def switch(self, warm: WarmModel, runtime: Runtime) -> None:
        """Batches that are under way go on with either model, since both are fed alike."""
        if warm.model.max_batch != self.model.max_batch:
            raise ModelError("it takes batches of another size")
        # Its warm-up had to share the cores with the frames.
        self.model, self.runtime, self.service_s = warm.model, runtime, min(warm.frame_s, self.service_s)
        self._frames = 0

    def note(self, count: int, model_s: float, whole_s: float, gpu_s: float, tiles: int = 0) -> None:
        """The later stages keep the slot busy too, so `whole_s` decides which deadlines this device can meet."""
        self.speed.note(count + tiles, whole_s, now_s())
        self.service_s += _SMOOTHING * (model_s / count - self.service_s)
        self.gpu_s += _SMOOTHING * (gpu_s / count - self.gpu_s)
        self._batch += _SMOOTHING * (count - self._batch)
        self._frames += count

    def frames_per_s(self, extra_s: float = 0.0, extra_gpu_s: float = 0.0, runs: float = 1.0) -> float:
        """If each takes that much more than so many `runs` of the model, and that much of it on a GPU."""
        return frames_per_s(self.slots, runs * self.service_s + extra_s, self.gpu_s and runs * self.gpu_s + extra_gpu_s)

    def timing(self, runtime_fault: str | None) -> ModelTiming:
        return ModelTiming(
            service_s=self.service_s,
            batch=self._batch,
            frames=self._frames,
            memory_bytes=self._memory_bytes,
            gpu_s=self.gpu_s or None,
            runtime=self.runtime,
            runtime_fault=runtime_fault,
        )


class LoadedModel:
    """A model on a worker. It is ready only once it is on every device, so that no GPU is quietly left out."""

    def __init__(self, record: ModelRecord) -> None:
        self.record = record
        self.ready = asyncio.Event()
        self.replicas: dict[str, Replica] = {}
        self.speeds: dict[str, DeviceSpeed] = {}
        self.failed = False
        self.reason: str | None = None
        self.lacks_memory = False
        self.wanted_s = now_s()
        self._costs: Mapping[str, Cost] = {}
        self._runtimes: Mapping[str, Runtime] = {}
        self._runtime_faults: dict[str, str] = {}
        self._told = asyncio.Event()

    @property
    def service_s(self) -> float:
        """For how long a frame occupies a slot, on average over all of them."""
        replicas = self.replicas.values()
        return sum(each.slots for each in replicas) / sum(each.slots / each.service_s for each in replicas)

    def frames_per_s(self, extra_s: float = 0.0, extra_gpu_s: float = 0.0, runs: float = 1.0) -> float:
        return sum(each.frames_per_s(extra_s, extra_gpu_s, runs) for each in self.replicas.values())

    @property
    def quickest_s(self) -> float:
        return min(each.service_s for each in self.replicas.values())

    def expect(self, costs: Mapping[str, Cost], runtimes: Mapping[str, Runtime]) -> None:
        for device, speed in self.speeds.items():
            if device in costs and costs[device] != self._costs.get(device):
                speed.expect(costs[device])
        self._costs, self._runtimes = costs, runtimes
        self._told.set()

    async def run(self, devices: Devices, watchdog: Watchdog, on_change: Callable[[], None]) -> None:
        """Loads it, and then follows its profiles' choice of runtime until it is cancelled."""
        await self._load(devices, watchdog, on_change)
        while await self._told.wait():
            self._told.clear()
            for device in self.replicas:
                if await self._follow_profile(devices.engines[device], watchdog):
                    on_change()

    async def _load(self, devices: Devices, watchdog: Watchdog, on_change: Callable[[], None]) -> None:
        give_up_s = now_s() + _UNAVAILABLE_FOR_S
        while missing := [device for device in devices.working or devices.engines if device not in self.replicas]:
            try:
                await self._load_on(devices.engines[missing[0]], watchdog)
            except DualplaneError as error:
                if isinstance(error, DeviceError):
                    devices.fail(missing[0], error)
                reason = f"on {missing[0]}: {error}" if len(devices.engines) > 1 else str(error)
                if reason != self.reason:
                    log.error("cannot load model %s: %s", self.record.name, reason, extra={"model": self.record.name})
                self.lacks_memory = isinstance(error, DeviceFull)
                is_transient = self.lacks_memory or isinstance(error, Unavailable)
                self.failed, self.reason = not is_transient or now_s() > give_up_s, reason
                on_change()
                await asyncio.sleep(_RETRY_UNAVAILABLE_S if is_transient else _RETRY_FAILED_S)
        self.failed, self.reason, self.lacks_memory = False, None, False
        self.ready.set()
        on_change()

    def report(self) -> ModelReport:
        identity = self.record.identity
        if not self.ready.is_set():
            state = "failed" if self.failed else "loading"
            return ModelReport(identity=identity, state=state, reason=self.reason, lacks_memory=self.lacks_memory)
        return ModelReport(
            identity=identity,
            state="ready",
            service_s=self.service_s,
            devices={
                device: replica.timing(self._runtime_faults.get(device)) for device, replica in self.replicas.items()
            },
            profiled=self.replicas.keys() <= self._costs.keys(),
        )

    async def _load_on(self, engine: Engine, watchdog: Watchdog) -> None:
        name, device = self.record.name, engine.device.id
        await engine.fetch(self.record)
        if not await self._follow_profile(engine, watchdog):
            warm = await engine.load(self.record, partial(watchdog.watching, name, watchdog.limit_s))
            self._add_replica(engine, warm, self._usual_runtime(engine))
        log.info("model %s is warm on %s, at %.1f ms a frame", name, device, self.replicas[device].service_s * 1000)

    def _add_replica(self, engine: Engine, warm: WarmModel, runtime: Runtime | None) -> None:
        device, replica = engine.device.id, Replica(self.record, engine.device.slots, warm, runtime)
        if cost := self._costs.get(device):
            replica.speed.expect(cost)
        self.replicas[device], self.speeds[device] = replica, replica.speed

    def _usual_runtime(self, engine: Engine) -> Runtime | None:
        return (self.record.options.required_runtime or "onnxruntime") if engine.device.runtimes else None

    async def _follow_profile(self, engine: Engine, watchdog: Watchdog) -> bool:
        """Whether it has loaded the profile's runtime. Frames go on meanwhile, and one that fails is left out."""
        name, device, options = self.record.name, engine.device.id, self.record.options
        replica, chosen = self.replicas.get(device), self._runtimes.get(device)
        present = replica.runtime if replica else self._usual_runtime(engine)
        if not chosen or present in (None, chosen) or options.required_runtime or device in self._runtime_faults:
            return False
        try:
            record = self.record.model_copy(update={"options": options.on(chosen)})
            warm = await engine.load(record, partial(watchdog.watching, name, watchdog.limit_s))
            if replica:
                replica.switch(warm, chosen)
            else:
                self._add_replica(engine, warm, chosen)
        except DualplaneError as error:
            self._runtime_faults[device] = f"{chosen} is left out: {error}"
            log.warning(
                "model %s stays with %s, and %s", name, present, self._runtime_faults[device], extra={"model": name}
            )
            return False
        log.info("model %s runs with %s on %s", name, chosen, device, extra={"model": name})
        return True


class ModelRegistry:
    """Loads each model when it is first asked for, and unloads it once it has been idle."""

    def __init__(self, devices: Devices, watchdog: Watchdog, spawn: Spawn, on_change: Callable[[], None]) -> None:
        self._watchdog = watchdog
        self._devices = devices
        self._spawn = spawn
        self._on_change = on_change
        self._models: dict[str, tuple[LoadedModel, asyncio.Task[None]]] = {}

    def get(self, record: ModelRecord) -> LoadedModel:
        """Starts loading it if need be."""
        if record.identity not in self._models:
            model = LoadedModel(record)
            loading = self._spawn(model.run(self._devices, self._watchdog, self._on_change))
            self._models[record.identity] = model, loading
        model, _ = self._models[record.identity]
        model.wanted_s = now_s()
        return model

    def expect(self, costs: Mapping[str, Mapping[str, Cost]], runtimes: Mapping[str, Mapping[str, Runtime]]) -> None:
        for identity in costs.keys() & self._models.keys():
            self._models[identity][0].expect(costs[identity], runtimes.get(identity, {}))

    def unload_idle(self, in_use: Collection[LoadedModel]) -> None:
        """A load is seen through, and a failure stays on show, or the scheduler would ask for the same again."""
        crowded = self._devices.is_short_of_memory or any(model.lacks_memory for model, _ in self._models.values())
        for identity, (model, loading) in list(self._models.items()):
            if model in in_use or not (model.ready.is_set() or model.failed):
                model.wanted_s = now_s()
            elif now_s() - model.wanted_s > (_IDLE_WHEN_CROWDED_S if crowded and not model.failed else _IDLE_S):
                loading.cancel()
                del self._models[identity]

    def reports(self) -> list[ModelReport]:
        return [model.report() for model, _ in self._models.values()]
