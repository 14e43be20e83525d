"""The worker's actor: turns orders into owners of streams, and reports on them."""

from collections.abc import Iterator, Sequence

from prometheus_client import Metric

from dualplane.policy.orders import Duties
from dualplane.runtime.control import ControlPlane, inbox
from dualplane.runtime.data import DataPlane
from dualplane.runtime.service import Service, Tick
from dualplane.runtime.timing import now_s, wait_until
from dualplane.schemas.control import Heartbeat, Orders
from dualplane.worker.engine import Engine
from dualplane.worker.metrics import worker_metrics
from dualplane.worker.owner import Owner, Workshop
from dualplane.worker.pipeline import Pipeline
from dualplane.worker.shelf import Shelf

_TICK_S = 5.0
_RECENT_S = 15.0
_WIND_DOWN_S = 15.0


class Worker(Service[Orders | Tick]):
    """It lets a stream go only when it is told to, so streams keep running without the control plane."""

    role = "worker"

    def __init__(
        self, name: str, control: ControlPlane, data: DataPlane, engine: Engine, problems: Sequence[str] = ()
    ) -> None:
        super().__init__(name, control)
        self._engine = engine
        self._problems = list(problems)
        self._duties = Duties()
        self._owners: dict[str, Owner] = {}
        self._shop = Workshop(
            plane=data,
            shelf=Shelf(engine, self.spawn, self.beat_now),
            pipeline=Pipeline(name, engine.device, data, self.spawn),
            on_news=self.beat_now,
            on_malformed=self.count_malformed,
        )

    async def start(self) -> None:
        await self.listen(inbox(self.role, self.name), self.tell, Orders)
        self.every(_TICK_S, Tick())
        await super().start()

    async def handle(self, letter: Orders | Tick) -> None:
        if isinstance(letter, Tick):
            running = {route.model for route in self._shop.pipeline.routes.values()}
            self._shop.shelf.unload_idle(running | {owner.model for owner in self._owners.values()})
        elif not self.leaving:
            self._obey(letter)

    async def wind_down(self) -> None:
        for owner in self._owners.values():
            owner.stop()
        await wait_until(lambda: not self._owners, _WIND_DOWN_S)

    async def check_ready(self) -> None:
        await super().check_ready()
        await self._shop.plane.ping()
        if now_s() - self._shop.pipeline.inferred_s > _RECENT_S:
            await self._engine.probe()

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        yield from worker_metrics(self._owners, self._shop.pipeline)

    def heartbeat(self) -> Heartbeat:
        reports = {
            "problems": self._problems,
            "devices": [self._engine.device],
            "models": self._shop.shelf.reports(),
            "streams": [owner.report() for owner in self._owners.values()],
        }
        return super().heartbeat().model_copy(update=reports)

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
        self.beat_now()

    async def _own(self, stream: str) -> None:
        await self._owners[stream].run()
        del self._owners[stream]
        self.beat_now()
