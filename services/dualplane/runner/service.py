"""The runner service: it turns the scheduler's updates into containers, and reports on them."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import httpx
from prometheus_client import Metric

from dualplane.runner.attempts import LocalAttempts
from dualplane.runner.engine import ContainerEngine
from dualplane.runner.lease import KILL_AFTER_LEAVING_S, JobLease
from dualplane.runner.log_sender import LogSender
from dualplane.runner.supervisor import AttemptSupervisor
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.plane import HEARTBEATS, ControlPlane, attempt_verdicts, inbox
from dualplane.runtime.service.base import Service
from dualplane.runtime.service.metrics import gauge
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.control.heartbeat import DeviceReport, Heartbeat
from dualplane.schemas.control.jobs import KILL_AFTER_S, AttemptsChecked, JobAssignmentUpdate
from dualplane.schemas.errors import Unavailable

_PING_PERIOD_S = 2.0
_RENEW_PERIOD_S = 1.0
_WIND_DOWN_S = 5.0
_STATES = ("starting", "running", "stopping", "ended")


class OfferedResources(NamedTuple):
    """The cores, GPUs and memory that jobs may use. The GPUs' UUIDs are by device id."""

    devices: list[DeviceReport]
    memory_bytes: int
    gpu_uuids: dict[str, str]


class Runner(Service[JobAssignmentUpdate]):
    """Runs container jobs on one box. Its containers outlive it, and are all the state that it has."""

    role = "runner"

    def __init__(
        self,
        name: str,
        control: ControlPlane,
        engine: ContainerEngine,
        gateway: httpx.AsyncClient,
        resources: OfferedResources,
        grace_s: float,
        keys: Keys | None = None,
    ) -> None:
        super().__init__(name, control)
        self._engine = engine
        self._resources = resources
        self._logs = LogSender(engine, gateway)
        self._attempts = LocalAttempts(wall_s())
        self._lease = JobLease(name, control, self._attempts, lambda: self.send(HEARTBEATS, self.heartbeat()), gateway)
        self._supervisor = AttemptSupervisor(
            engine, self._logs, self._lease, self._attempts, grace_s, keys or Keys({}), self.heartbeat_now
        )
        self._outage: str | None = None

    async def start(self) -> None:
        self._lease.postpone_kill(KILL_AFTER_S)
        await self.listen(attempt_verdicts(self.name), self._lease.hear, AttemptsChecked)
        # Before the first heartbeat, or the scheduler would take these jobs for lost.
        for assignment in await self._engine.assignments():
            await self._supervisor.refresh(self._attempts.adopt(assignment))
        for held in self._attempts.held.values():
            self.spawn(self._supervisor.supervise(held))
        await self.listen(inbox(self.role, self.name), self.tell, JobAssignmentUpdate)
        self.spawn(self._watch_engine())
        self.spawn(self._keep_lease())
        await super().start()

    async def handle(self, message: JobAssignmentUpdate) -> None:
        if self.leaving:
            return
        before = self._attempts.reports()
        for held in self._attempts.apply(message):
            self.spawn(self._supervisor.supervise(held))
        if self._attempts.reports() != before:
            self.heartbeat_now()

    async def wind_down(self) -> None:
        self._lease.postpone_kill(KILL_AFTER_LEAVING_S)
        started = [held for held in self._attempts.held.values() if held.has_started]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WIND_DOWN_S):
                await asyncio.gather(*map(self._supervisor.pass_on_deadlines, started))

    async def check_ready(self) -> None:
        await super().check_ready()
        await self._engine.ping()

    def heartbeat(self) -> Heartbeat:
        about = {
            "devices": self._resources.devices,
            "memory_bytes": self._resources.memory_bytes,
            "jobs": self._attempts.reports(),
            "used": self._attempts.used(),
            "started_at": self._attempts.started_at,
            "link_down": self._outage is not None,
            "problems": [problem for problem in (self._outage, self._logs.problem) if problem],
        }
        return super().heartbeat().model_copy(update=about)

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        states = Counter[str](report.state for report in self._attempts.reports())
        yield gauge("containers", "Jobs' containers by state.", {(each,): states[each] for each in _STATES}, "state")

    async def _keep_lease(self) -> None:
        while True:
            if self._attempts.held:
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
