"""What all services have in common: a name, a heartbeat, and an inbox that bad messages cannot break."""

import asyncio
import contextlib
import functools
import logging
import math
import os
import socket
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from prometheus_client import Metric

from dualplane.policy.cluster.membership import GRACE_S, HEARTBEAT_PERIOD_S, Membership, steady_period_s
from dualplane.runtime.control.nats.users import ADMIN
from dualplane.runtime.control.plane import HEARTBEATS, ControlPlane, Subject, checkup_requests, inbox
from dualplane.runtime.files.disks import DiskMeter
from dualplane.runtime.net.interfaces import nic_towards
from dualplane.runtime.service.actor import Actor, MailboxMessage
from dualplane.runtime.service.metrics import counter
from dualplane.runtime.service.timing import now_s, wall_s
from dualplane.schemas.codec import Malformed, Message, decode, encode
from dualplane.schemas.control.checkup import CheckupReply, CheckupRequest, Findings
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.errors import Unavailable

log = logging.getLogger(__name__)

_MAX_WAITING_CHECKUPS = 4
_LONG_HEARTBEAT_STREAMS = 200
_QUICK_AT_START_S = GRACE_S + 1.0
_HEARTBEATS_REMEMBERED = 16

Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
"""An actor's `spawn`, passed to one of its parts so that the actor owns that part's tasks."""


@dataclass(frozen=True)
class Tick:
    """The message that makes a service compare what is with what should be."""


class Service(Actor[MailboxMessage]):
    """An actor on the control plane: it sends heartbeats, answers checkups, and reports metrics and readiness."""

    role: ClassVar[str]
    follows: ClassVar[tuple[str, ...]] = ("ingest", "runner", "worker")
    """If it keeps a membership, its pace is quick while that of any of these is. None of them may follow it."""

    def __init__(self, name: str, control: ControlPlane) -> None:
        super().__init__()
        self.name = name
        self.host = socket.gethostname()
        self.control = control
        self.malformed = 0
        self.metrics_url: str | None = None
        self.disks = DiskMeter({})
        self.leaving = False
        self._gone = False
        self._steady_period_s = steady_period_s(self.role)
        self._own_membership: Membership | None = None
        self._heartbeat_due = asyncio.Event()
        self._checkups: asyncio.Queue[CheckupRequest] = asyncio.Queue(_MAX_WAITING_CHECKUPS)

    async def start(self) -> None:
        self.pace.quicken(_QUICK_AT_START_S)
        await self.listen(checkup_requests(self.role, self.name), self._queue_checkup, CheckupRequest)
        self.spawn(self._answer_checkups())
        self.spawn(self._send_heartbeats())
        if self.disks.folders:
            self.spawn(self.disks.run())

    async def leave(self) -> None:
        """Shuts down gracefully and says so, so that nobody takes it for a crash. Cancel the actor afterwards."""
        self.leaving = True
        self.pace.quicken(math.inf)
        self.heartbeat_now()
        await self.wind_down()
        self._gone = True
        await self.send(HEARTBEATS, self.heartbeat())

    async def wind_down(self) -> None:
        """Finishes the work in hand, within a deadline."""

    async def check_ready(self) -> None:
        """Raises the reason why the service cannot do its work now."""
        if self.leaving:
            raise Unavailable("it is shutting down")
        if not self.control.connected:
            raise Unavailable("NATS is out of reach")
        if refusals := self.control.refusals:
            raise Unavailable(refusals[0])

    async def examine(self, *, throughput: bool) -> Findings:
        """Its part of `dualplane doctor`."""
        host = self.control.server_host
        return Findings(management=await nic_towards(host) if host else None)

    async def prepare_metrics(self) -> None:
        """Fetches what `metrics` needs and cannot wait for."""

    def metrics(self) -> Iterator[Metric]:
        yield counter("malformed_messages", "Messages that could not be read, and were dropped.", self.malformed)
        yield counter("mailbox_overflows", "Messages dropped because the mailbox was full.", self.overflowed)

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(
            role=self.role,
            name=self.name,
            host=self.host,
            pid=os.getpid(),
            period_s=HEARTBEAT_PERIOD_S if self.pace.is_quick else self._steady_period_s,
            metrics_url=self.metrics_url,
            leaving=self.leaving,
            gone=self._gone,
            malformed=self.malformed,
            disks=self.disks.reports,
        )

    def heartbeat_now(self) -> None:
        """Sends the next heartbeat early, because someone may be waiting for what it says."""
        self.pace.quicken()
        self._heartbeat_due.set()

    async def send(self, subject: Subject, message: Message) -> None:
        await self.control.publish(subject, encode(message))

    async def listen(self, subject: Subject, receive: Callable[[Any], object], *kinds: type[Message]) -> None:
        """Calls `receive` with each message of these kinds. Malformed ones are counted and dropped."""

        def on_data(data: bytes) -> None:
            try:
                message = decode(data, *kinds)
            except Malformed as error:
                self.count_malformed(error)
            else:
                receive(message)

        await self.control.subscribe(subject, on_data)

    async def keep_membership(self, on_heartbeat: Callable[[Heartbeat], None] = lambda _: None) -> Membership:
        """A membership that is updated outside the mailbox, so that a slow handler makes nobody look dead."""
        membership = self._own_membership = Membership(self.role, self.name)
        heard = 0

        @functools.lru_cache(_HEARTBEATS_REMEMBERED)  # Most services repeat theirs to the byte.
        def read(data: bytes) -> Heartbeat:
            return decode(data, Heartbeat)

        def receive(data: bytes, sender: str) -> None:
            nonlocal heard
            try:
                heartbeat = read(data)
                if sender not in (heartbeat.role, ADMIN):
                    raise Malformed(f"a {sender} sent another role's heartbeat")
            except Malformed as error:
                self.count_malformed(error)
            else:
                known = membership.find(heartbeat.role, heartbeat.name)
                membership.hear(heartbeat, now_s())
                is_new = known is None or known.heartbeat.pid != heartbeat.pid
                if is_new or (heartbeat.role in self.follows and heartbeat.period_s <= HEARTBEAT_PERIOD_S):
                    self.pace.quicken()
                if (heartbeat.role, heartbeat.name) == (self.role, self.name):
                    before, heard = heard, membership.count_heard()
                    if heard != before:
                        self.pace.quicken()
                on_heartbeat(heartbeat)

        await self.control.subscribe_with_sender(HEARTBEATS, receive)
        return membership

    def count_malformed(self, error: Malformed) -> None:
        self.malformed += 1
        if self.malformed.bit_count() == 1:  # The 1st, 2nd, 4th...: a flood must not fill the log.
            log.warning("dropped malformed message number %d: %s", self.malformed, error)

    def _queue_checkup(self, request: CheckupRequest) -> None:
        with contextlib.suppress(asyncio.QueueFull):
            self._checkups.put_nowait(request)

    async def _answer_checkups(self) -> None:
        while True:
            request = await self._checkups.get()
            throughput = request.depth == "throughput"
            found = Findings() if request.depth == "clock" else await self.examine(throughput=throughput)
            reply = CheckupReply(ticket=request.ticket, now=wall_s(), findings=found)
            await self.send(inbox("gateway", request.gateway), reply)

    async def _send_heartbeats(self) -> None:
        membership = self._own_membership
        while True:
            self._heartbeat_due.clear()
            if membership and membership.awaits_own:
                self.pace.quicken()  # It counts our heartbeats to time an outage.
            heartbeat = self.heartbeat()
            self._steady_period_s = steady_period_s(self.role, has_streams=bool(heartbeat.streams))
            if refusals := self.control.refusals:
                problems = [*dict.fromkeys([*heartbeat.problems, *refusals])]
                heartbeat = heartbeat.model_copy(update={"problems": problems})
            if membership:
                membership.note_sent()
            await self.send(HEARTBEATS, heartbeat)
            # A pause even if `heartbeat_now` is called at once. It grows with the heartbeat, which many must read.
            soonest_s = now_s() + HEARTBEAT_PERIOD_S * min(0.1 + len(heartbeat.streams) / _LONG_HEARTBEAT_STREAMS, 0.9)
            verdict_in_s = membership.next_verdict_s(now_s()) - now_s() if membership else math.inf
            await self.pace.wait(HEARTBEAT_PERIOD_S, heartbeat.period_s, self._heartbeat_due, verdict_in_s)
            if now_s() < soonest_s:
                await asyncio.sleep(soonest_s - now_s())
