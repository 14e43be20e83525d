"""The worker's actor: turns orders into owners of streams, and reports on them."""

import asyncio
from collections.abc import Iterator, Sequence

from prometheus_client import Metric

from dualplane.policy.orders import Duties
from dualplane.runtime.control import ControlPlane, inbox
from dualplane.runtime.data import DataPlane
from dualplane.runtime.service import Service, Tick
from dualplane.runtime.settings import Settings
from dualplane.runtime.timing import now_s, wait_until
from dualplane.schemas.control import Duty, Heartbeat, Measure, Measured, Orders, Release, Released
from dualplane.schemas.errors import DualplaneError
from dualplane.worker.devices import Devices
from dualplane.worker.engine import Engine
from dualplane.worker.link import LinkWatch
from dualplane.worker.metrics import worker_metrics
from dualplane.worker.owner import Owner, Workshop
from dualplane.worker.pipeline import Pipeline, Route
from dualplane.worker.shelf import Shelf
from dualplane.worker.watchdog import MustRestart, Watchdog

_TICK_S = 2.0
_RECENT_S = 15.0
_DRAIN_S = 30.0
_NO_TAKERS_S = 1.5
_FINISH_S = 12.0

Letter = Orders | Measure | Release | Released | Tick


class Worker(Service[Letter]):
    """It lets a stream go only when it is told to, so streams keep running without the control plane."""

    role = "worker"

    def __init__(
        self,
        settings: Settings,
        control: ControlPlane,
        data: DataPlane,
        engines: Sequence[Engine],
        problems: Sequence[str] = (),
    ) -> None:
        super().__init__(settings.name, control)
        self._link_bytes_per_s = settings.link_mbps and settings.link_mbps * 1e6 / 8
        self._watchdog = Watchdog(settings.hang_limit)
        self._link = LinkWatch(data)
        self._closing = False
        self._devices = Devices(engines)
        self._measuring: asyncio.Task[None] | None = None
        self._problems = list(problems)
        self._duties = Duties()
        self._owners: dict[str, Owner] = {}
        self._shop = Workshop(
            plane=data,
            shelf=Shelf(self._devices, self._watchdog, self.spawn, self.beat_now),
            pipeline=Pipeline(self.name, self._devices, data, self.spawn, self._watchdog),
            on_news=self.beat_now,
            on_malformed=self.count_malformed,
            on_released=self._tell_target,
        )

    async def start(self) -> None:
        await self.listen(inbox(self.role, self.name), self.tell, Orders, Measure, Release, Released)
        self.spawn(self._watchdog.run())
        self.spawn(self._link.run())
        self.spawn(self._devices.watch_health())
        self.spawn(self._end_after_fault())
        self.every(_TICK_S, Tick())
        await super().start()

    async def handle(self, letter: Letter) -> None:
        match letter:
            case Tick():
                users: list[Route | Owner] = [*self._shop.pipeline.routes.values(), *self._owners.values()]
                self._shop.shelf.unload_idle({model for user in users for model in (user.model, user.second) if model})
            case Orders() if not self._closing:
                self._obey(letter)
            case Measure() if letter.device in self._devices.working and (
                not self._measuring or self._measuring.done()
            ):
                self._measuring = self.spawn(self._measure(letter))
            case Release() if letter.stream in self._owners:
                self._owners[letter.stream].release(letter.epoch)
            case Released() if letter.stream in self._owners:
                self._owners[letter.stream].hurry()

    async def wind_down(self) -> None:
        """Waits for as long as streams are being moved away. Any that are left it lets go of by itself."""
        give_up_s = now_s() + _DRAIN_S
        while self._owners and now_s() < give_up_s and await wait_until(self._is_emptying, _NO_TAKERS_S):
            await wait_until(lambda: not self._owners, _NO_TAKERS_S / 10)
        self._closing = True
        for owner in self._owners.values():
            owner.stop()
        await wait_until(lambda: not self._owners, _FINISH_S)

    async def check_ready(self) -> None:
        await super().check_ready()
        await self._shop.plane.ping()
        if now_s() - self._shop.pipeline.inference.inferred_s > _RECENT_S:
            await self._devices.probe()

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        yield from worker_metrics(self._owners, self._shop.pipeline, self._devices.reports())

    def heartbeat(self) -> Heartbeat:
        reports = {
            "problems": [*self._problems, *filter(None, [self._link.outage]), *self._devices.faults.values()],
            "link_down": self._link.outage is not None,
            "link_delay_s": self._link.delay_s,
            "link_bytes_per_s": self._link_bytes_per_s,
            "devices": self._devices.reports(),
            "models": self._shop.shelf.reports(),
            "streams": [owner.report() for owner in self._owners.values()],
        }
        return super().heartbeat().model_copy(update=reports)

    async def _end_after_fault(self) -> None:
        """While any device works, it carries the streams until they have moved. Else they fail over, as in a crash."""
        await self._devices.faulted.wait()
        if self._devices.working:
            await self.leave()
        raise MustRestart(
            f"{'; '.join(self._devices.faults.values())}, so this worker ends and its streams go elsewhere"
        )

    async def _measure(self, asked: Measure) -> None:
        engine = self._devices.engines[asked.device]
        answer = Measured(identity=asked.model.identity, device_name=engine.device.name)
        try:
            await engine.fetch(asked.model)
            answer = answer.model_copy(update={"samples": await engine.measure(asked.model)})
        except DualplaneError as error:
            answer = answer.model_copy(update={"failure": str(error)})
        await self.send(inbox("predictor", asked.predictor), answer)

    def _is_emptying(self) -> bool:
        return not self._owners or any(owner.duty.moving_to for owner in self._owners.values())

    async def _tell_target(self, duty: Duty) -> None:
        if duty.moving_to:
            await self.send(inbox(self.role, duty.moving_to), Released(stream=duty.stream, epoch=duty.epoch))

    def _obey(self, orders: Orders) -> None:
        for model in orders.warm:
            self._shop.shelf.get(model)
        for stream in self._duties.obey(orders):
            duty = self._duties.held.get(stream)
            if duty is None:
                self._owners[stream].stop()
            elif stream in self._owners:
                self._owners[stream].update(duty)
            else:
                self._owners[stream] = Owner(duty, self._shop)
                self.spawn(self._own(stream))
        self._shop.shelf.expect(orders.costs)
        self.beat_now()

    async def _own(self, stream: str) -> None:
        await self._owners[stream].run()
        del self._owners[stream]
        self.beat_now()
