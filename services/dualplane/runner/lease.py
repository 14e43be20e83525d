"""For how long a runner's jobs may go on, given when it last reached NATS."""

import asyncio
import logging
import math
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus

import httpx

from dualplane.runner.attempts import LocalAttempt, LocalAttempts
from dualplane.runner.engine import Deadlines
from dualplane.runtime.control.plane import ATTEMPT_CHECKS, ControlPlane
from dualplane.runtime.service.timing import now_s, wait_for_any, wall_s
from dualplane.schemas.codec import encode
from dualplane.schemas.control.jobs import KILL_AFTER_S, LEASE_S, AttemptsChecked, CheckAttempts
from dualplane.schemas.errors import Unavailable

log = logging.getLogger(__name__)

KILL_AFTER_LEAVING_S = 3600.0
"""A runner that was stopped in good order may be part of an upgrade of the whole cluster."""

_ASK_TIMEOUT_S = 3.0


@dataclass
class JobLease:
    """The runner's right to keep its jobs running, which it renews through NATS.

    While it lasts it needs no scheduler: one that was not listening waits its whole patience again once it is.
    After it has run out, a scheduler or a gateway must say which jobs have been moved meanwhile.
    Only the pause keeps two runs apart. The kill frees what a paused job holds, so a wrong guess there is safe.
    """

    runner: str
    control: ControlPlane
    attempts: LocalAttempts
    send_heartbeat: Callable[[], Awaitable[None]]
    gateway: httpx.AsyncClient

    def __post_init__(self) -> None:
        self.failed_s = -math.inf
        """When a renewal last failed."""
        self._renewing = asyncio.Lock()
        self._pause_s = self._kill_s = self._pause_at = -math.inf
        self._has_warned = False
        self._request_id = ""
        self._answered = asyncio.Event()
        self._answer = AttemptsChecked(ticket="")

    def hear(self, answer: AttemptsChecked) -> None:
        if answer.ticket == self._request_id:
            self._answer = answer
            self._answered.set()

    def is_superseded(self, held: LocalAttempt) -> bool:
        return held.summary in self._answer.superseded

    def allows_image(self, held: LocalAttempt) -> bool:
        return held.assignment.work.image not in self._answer.forbidden_images

    async def renew(self, *, needs_answer: bool = True) -> None:
        """The answer and the ping come back on the connection that the heartbeat took, so that has arrived."""
        async with self._renewing:
            sent_s, sent_at = now_s(), wall_s()
            try:
                await self.send_heartbeat()
                if not await self._ask():
                    await self.control.ping()
                    # By both clocks, since the first stands still while the box is suspended.
                    if needs_answer or now_s() >= self._pause_s or wall_s() >= self._pause_at:
                        raise Unavailable("no scheduler or gateway answers")
            except Unavailable:
                self.failed_s = now_s()
                raise
            self._pause_s, self._pause_at, self._has_warned = sent_s + LEASE_S, sent_at + LEASE_S, False
            self.postpone_kill(KILL_AFTER_S)

    async def maintain(self) -> None:
        try:
            await self.renew(needs_answer=False)
        except Unavailable:
            if not await self._gateway_reaches_nats():
                self.postpone_kill(KILL_AFTER_S)  # It may be down for all, and then nobody moves the jobs.
            if now_s() >= self._pause_s and not self._has_warned:
                self._has_warned = True
                log.warning("the jobs on this box are paused; check NATS, the scheduler and the network")

    def postpone_kill(self, seconds: float) -> None:
        self._kill_s = max(self._kill_s, now_s() + seconds)

    def deadlines(self, *, may_resume: bool) -> Deadlines:
        return Deadlines(max(self._pause_s - now_s(), 0.0), max(self._kill_s - now_s(), 0.0), may_resume)

    async def _ask(self) -> bool:
        """Whether an answer came."""
        self._request_id = secrets.token_hex(8)
        self._answered.clear()
        attempts = [held.summary for held in self.attempts.held.values()]
        if self.control.connected:
            asked = CheckAttempts(runner=self.runner, ticket=self._request_id, attempts=attempts)
            await self.control.publish(ATTEMPT_CHECKS, encode(asked))
            await wait_for_any(self._answered, timeout_s=_ASK_TIMEOUT_S)
        return self._answered.is_set()

    async def _gateway_reaches_nats(self) -> bool:
        try:
            reply = await self.gateway.get("/v1/control-plane", timeout=_ASK_TIMEOUT_S)
        except httpx.HTTPError:
            return False
        return reply.status_code == HTTPStatus.NO_CONTENT
