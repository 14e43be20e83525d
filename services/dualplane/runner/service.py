"""The runner's actor: turns orders into containers, and reports them."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator

import httpx
from prometheus_client import Metric

from dualplane.runner.attempts import LocalAttempts
from dualplane.runner.engine import ContainerEngine
from dualplane.runner.lease import KILL_AFTER_LEAVING_S, JobLease
from dualplane.runner.log_sender import LogSender
from dualplane.runner.resources import OfferedResources
from dualplane.runner.supervisor import AttemptSupervisor
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.plane import HEARTBEATS, ControlPlane, attempt_verdicts, inbox
from dualplane.runtime.service.base import Service
from dualplane.runtime.service.metrics import gauge
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.control.jobs import KILL_AFTER_S, AttemptsChecked, JobAssignmentUpdate
from dualplane.schemas.errors import Unavailable

_PING_PERIOD_S = 2.0
_RENEW_PERIOD_S = 1.0
_WIND_DOWN_S = 5.0
_STATES = ("starting", "running", "stopping", "ended")


class Runner(Service[JobAssignmentUpdate]):
    """Its containers outlive it, and are all its memory."""

    role = "runner"

    def __init__(
        self,
        name: str,
        control: ControlPlane,
        engine: ContainerEngine,
        gateway: httpx.AsyncClient,
        offer: OfferedResources,
        grace_s: float,
        keys: Keys | None = None,
    ) -> None:
        super().__init__(name, control)
        self._engine = engine
        self._offer = offer
        self._logs = LogSender(engine, gateway)
        self._holdings = LocalAttempts(wall_s())
        self._lease = JobLease(name, control, self._holdings, lambda: self.send(HEARTBEATS, self.heartbeat()), gateway)
        self._keeper = AttemptSupervisor(
            engine, self._logs, self._lease, self._holdings, grace_s, keys or Keys({}), self.heartbeat_now
        )
        self._outage: str | None = None

    async def start(self) -> None:
        self._lease.postpone_kill(KILL_AFTER_S)
        await self.listen(attempt_verdicts(self.name), self._lease.hear, AttemptsChecked)
        # Before the first heartbeat, or the scheduler would take these jobs for lost.
        for assignment in await self._engine.assignments():
            await self._keeper.look(self._holdings.adopt(assignment))
        for held in self._holdings.held.values():
            self.spawn(self._keeper.keep(held))
        await self.listen(inbox(self.role, self.name), self.tell, JobAssignmentUpdate)
        self.spawn(self._watch_engine())
        self.spawn(self._keep_lease())
        await super().start()

    async def handle(self, message: JobAssignmentUpdate) -> None:
        if self.leaving:
            return
        before = self._holdings.reports()
        for held in self._holdings.obey(message):
            self.spawn(self._keeper.keep(held))
        if self._holdings.reports() != before:
            self.heartbeat_now()

    async def wind_down(self) -> None:
        self._lease.postpone_kill(KILL_AFTER_LEAVING_S)
        started = [held for held in self._holdings.held.values() if held.has_started]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WIND_DOWN_S):
                await asyncio.gather(*map(self._keeper.pass_on_deadlines, started))

    async def check_ready(self) -> None:
        await super().check_ready()
        await self._engine.ping()

    def heartbeat(self) -> Heartbeat:
        about = {
            "devices": self._offer.devices,
            "memory_bytes": self._offer.memory_bytes,
            "jobs": self._holdings.reports(),
            "used": self._holdings.used(),
            "started_at": self._holdings.started_at,
            "link_down": self._outage is not None,
            "problems": [problem for problem in (self._outage, self._logs.problem) if problem],
        }
        return super().heartbeat().model_copy(update=about)

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        states = Counter[str](report.state for report in self._holdings.reports())
        yield gauge("containers", "Jobs' containers by state.", {(each,): states[each] for each in _STATES}, "state")

    async def _keep_lease(self) -> None:
        while True:
            if self._holdings.held:
                await self._lease.maintain()
            await asyncio.sleep(_RENEW_PERIOD_S)

    async def _watch_engine(self) -> None:
        while True:
            await asyncio.sleep(_PING_PERIOD_S)
            try:
                await self._engine.ping()
                self._outage = None
            except Unavailable as error:
                self._outage = str(error)
