"""The scheduler's shell: read the store, write what `policy` decides, and only then give orders."""

import logging
from collections.abc import Iterator

from prometheus_client import Metric

from dualplane.policy.assignment import plan_assignments
from dualplane.policy.orders import plan_orders
from dualplane.runtime.control import STORE_CHANGES, Conflict, ControlPlane, inbox
from dualplane.runtime.metrics import counter
from dualplane.runtime.service import Service, Tick
from dualplane.runtime.store import Store
from dualplane.runtime.timing import now_s
from dualplane.schemas.control import StoreChanged
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.records import Assignment

log = logging.getLogger(__name__)

_TICK_S = 0.2


class Scheduler(Service[Tick]):
    """Keeps nothing that the store and the next heartbeats cannot give back, so a restart needs no special path."""

    role = "scheduler"

    def __init__(self, name: str, control: ControlPlane) -> None:
        super().__init__(name, control)
        self._store = Store(control)
        self._placements = 0

    async def start(self) -> None:
        self._roster = await self.keep_roster()
        await self.listen(STORE_CHANGES, lambda _: self.nudge(Tick()), StoreChanged)
        self.every(_TICK_S, Tick())
        await super().start()

    async def handle(self, letter: Tick) -> None:
        try:
            await self._store.refresh()
            if not self._roster.hears_itself(now_s()):
                return
            await self._assign()
        except (Unavailable, Conflict) as error:
            log.debug("will try again at the next tick: %s", error)
            return
        for member, orders in plan_orders(self._store.records, self._roster):
            await self.send(inbox(member.heartbeat.role, member.name), orders)

    async def check_ready(self) -> None:
        await super().check_ready()
        await self._store.refresh()

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        yield counter("placements", "Times that a stream was given to a worker.", self._placements)

    async def _assign(self) -> None:
        plan = plan_assignments(self._store.records, self._roster)
        for assignment in plan.write:
            moved = assignment.worker != self._store.records.assignment(assignment.name).worker
            await self._store.put(assignment)
            about = {"stream": assignment.name, "worker": assignment.worker}
            if assignment.worker is None:
                log.info("%s has no worker: %s", assignment.name, assignment.reason, extra=about)
            elif moved:
                log.info("%s runs on %s", assignment.name, assignment.worker, extra=about)
                self._placements += 1
        for stream in plan.delete:
            await self._store.delete(Assignment, stream)
        if plan.write or plan.delete:
            await self._store.announce()
