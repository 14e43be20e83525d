"""Keeps a courier at work for each stored output, on each broker."""

import asyncio
import contextlib
import ssl
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dualplane.gateway.outputs.accounts import FATES, Accounts
from dualplane.gateway.outputs.courier import OutputSender
from dualplane.gateway.outputs.database import Database
from dualplane.gateway.outputs.mqtt import Mqtt
from dualplane.gateway.outputs.queues import OutputQueues
from dualplane.gateway.outputs.rejected import RejectedMessages
from dualplane.gateway.outputs.sink import ClosedSink, Sink
from dualplane.gateway.outputs.webhook import Webhook
from dualplane.policy.cluster.records import Records
from dualplane.policy.tenancy.limits import QueueLimits
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.data.plane import Topology
from dualplane.runtime.net.tls import client_context
from dualplane.runtime.service.base import Spawn
from dualplane.runtime.service.timing import first_to_end, wall_s
from dualplane.schemas.api.causes import OUTPUT, SEALED, SERVICE_FAULT
from dualplane.schemas.api.outputs import OutputInfo
from dualplane.schemas.api.status import Problem
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records.cluster import OutputRecord
from dualplane.schemas.records.keys import wrong_key

_NO_KEY = wrong_key("outputs")
_SAVE_S = 1.0
_REPLY_S = 2.0
"""How long a stop waits for the message that is under way, which would otherwise be repeated."""
_CLOSE_TIMEOUT_S = 3.0


@dataclass
class _Running:
    output: OutputRecord
    couriers: list[OutputSender]
    stop: asyncio.Event
    task: asyncio.Task[None]


class Dispatch:
    def __init__(
        self, records: Records, data: DataPlanes, topology: Topology, spawn: Spawn, state_dir: Path, ca: Path | None
    ) -> None:
        self.accounts = Accounts(state_dir)
        self.queues = OutputQueues(topology, data, self.accounts)
        self.rejected = RejectedMessages(records, self.accounts, self._sink)
        self._running: dict[str, _Running] = {}
        self._records = records
        self._data = data
        self._spawn = spawn
        self._ca = ca

    async def run(self) -> None:
        while True:
            await self.accounts.save()
            for name, account in list(self.accounts.by_output.items()):
                if account.saved.kept and self._records.was_deleted(OutputRecord, name):  # By another gateway.
                    await self._discard_rejected(name)
            await asyncio.sleep(_SAVE_S)

    def reconcile(self) -> None:
        # A lost store stops nothing: only a recorded deletion does.
        for name in [name for name in self._running if self._records.was_deleted(OutputRecord, name)]:
            self._running[name].stop.set()
            if self._running[name].task.done():
                del self._running[name]
        outputs = self._records.of(OutputRecord)
        limits = QueueLimits(self._records)
        for name, output in outputs.items():
            running = self._running.get(name)
            if running is None or running.output != output or running.stop.is_set():
                running = self._running[name] = self._start(output, running)
            for courier in running.couriers:
                courier.cap = limits.backlog_cap(tenant_of(name))

    async def discard(self, output: OutputRecord) -> None:
        """Counts all that a deleted output leaves unsent, and deletes its queues."""
        if running := self._running.get(output.name):
            await _stop([running])
        await self._discard_rejected(output.name)
        await self.queues.discard(output)

    def describe(self) -> list[OutputInfo]:
        """A deleted output too, while its losses are news."""
        existing = {
            *self._records.of(OutputRecord),
            *(n for n, each in self._running.items() if not each.stop.is_set()),
        }
        troubled = {name for name, account in self.accounts.by_output.items() if account.problems()}
        return [self._describe(name, exists=name in existing) for name in sorted(existing | troubled)]

    def problems(self) -> list[Problem]:
        own = [Problem.of("outputs", self.accounts.trouble, cause=SERVICE_FAULT)] if self.accounts.trouble else []
        return own + [
            Problem.of(f"output {output.name}", message, cause=SEALED if message == _NO_KEY else OUTPUT).model_copy(
                update={"tenant": tenant_of(output.name)}
            )
            for output in self.describe()
            for message in output.problems
        ]

    async def close(self) -> None:
        """What is not yet sent goes back to the queue, for the next gateway."""
        await _stop(list(self._running.values()))
        await self.accounts.save()

    def _describe(self, name: str, *, exists: bool) -> OutputInfo:
        account = self.accounts.of(name)
        couriers = self._running[name].couriers if exists and name in self._running else []
        troubles = list(dict.fromkeys(courier.trouble for courier in couriers if courier.trouble))
        return OutputInfo(
            name=name,
            state="failing" if troubles else "ok" if exists else "deleted",
            backlog=sum(courier.backlog for courier in couriers),
            kept=account.saved.kept,
            problems=[*troubles, *account.problems()],
            **{count: account.counts[count] for count in (*FATES, "gaps")},
        )

    async def _discard_rejected(self, name: str) -> None:
        at, existing = wall_s(), set(self._records.of(OutputRecord))

        def discard(database: Database) -> int:
            database.mark_deleted(name, at, existing)
            return database.release(name, None, "discarded")

        with contextlib.suppress(Unavailable):  # `run` tries again.
            if await self.accounts.call(discard):
                await self.accounts.save()
                self.accounts.of(name).note_loss("deleted")

    def _start(self, output: OutputRecord, previous: _Running | None) -> _Running:
        couriers = [
            OutputSender(output.name, output.selections, each, lambda: self._sink(output), self.accounts)
            for each in self._data.values()
        ]
        stop, sending = asyncio.Event(), self.accounts.of(output.name).sending
        return _Running(output, couriers, stop, self._spawn(_carry(couriers, stop, sending, previous)))

    def _sink(self, output: OutputRecord) -> Sink:
        if output.sealed:
            return ClosedSink(_NO_KEY)
        spec = output.spec
        return Mqtt(spec, self._tls) if spec.endpoint.is_mqtt else Webhook(spec, self._tls)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """The system's authorities as well as the cluster's own, since endpoints are often public."""
        context = client_context(self._ca) or ssl.create_default_context()
        context.load_default_certs()
        return context


async def _carry(
    couriers: list[OutputSender], stop: asyncio.Event, sending: asyncio.Lock, previous: _Running | None
) -> None:
    async def until_stopped() -> None:
        await stop.wait()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REPLY_S):
                await stack.enter_async_context(sending)  # Until the couriers have ended, so none starts another.

    if previous:
        await _stop([previous])
    async with contextlib.AsyncExitStack() as stack:
        await first_to_end(until_stopped(), *(courier.run() for courier in couriers))


async def _stop(running: list[_Running]) -> None:
    for each in running:
        each.stop.set()
    if running:
        await asyncio.wait([each.task for each in running], timeout=_REPLY_S + _CLOSE_TIMEOUT_S)
