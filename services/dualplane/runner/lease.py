"""For how long a runner's jobs may go on, given when it last reached NATS."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from http import HTTPStatus

import httpx

from dualplane.runner.engine import Deadlines
from dualplane.runtime.store import Store
from dualplane.runtime.timing import now_s
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.job_control import KILL_AFTER_S, LEASE_S

log = logging.getLogger(__name__)

KILL_AFTER_LEAVING_S = 3600.0
"""A runner that was stopped in good order may be part of an upgrade of the whole cluster."""

_ASK_TIMEOUT_S = 3.0


class Lease:
    """It needs no scheduler: one that was not listening waits its whole patience again once it is.

    Only the pause keeps two runs apart. The kill frees what a paused job holds, so a wrong guess there is safe.
    """

    def __init__(self, store: Store, send_heartbeat: Callable[[], Awaitable[None]], gateway: httpx.AsyncClient) -> None:
        self.failed_s = -math.inf
        """When a renewal last failed."""
        self._store = store
        self._send_heartbeat = send_heartbeat
        self._gateway = gateway
        self._renewing = asyncio.Lock()
        self._pause_s = self._kill_s = -math.inf
        self._has_warned = False

    async def renew(self) -> None:
        """The store answers on the connection that the heartbeat took, so that has arrived. It also refreshes it."""
        async with self._renewing:
            sent_s = now_s()
            try:
                await self._send_heartbeat()
                await self._store.refresh()
            except Unavailable:
                self.failed_s = now_s()
                raise
            self._pause_s, self._has_warned = sent_s + LEASE_S, False
            self.postpone_kill(KILL_AFTER_S)

    async def maintain(self) -> None:
        try:
            await self.renew()
        except Unavailable:
            if not await self._gateway_reaches_nats():
                self.postpone_kill(KILL_AFTER_S)  # It may be down for all, and then nobody moves the jobs.
            if now_s() >= self._pause_s and not self._has_warned:
                self._has_warned = True
                log.warning("NATS is out of reach, so the jobs on this box are paused; check it and the network")

    def postpone_kill(self, seconds: float) -> None:
        self._kill_s = max(self._kill_s, now_s() + seconds)

    def deadlines(self, *, may_resume: bool) -> Deadlines:
        return Deadlines(max(self._pause_s - now_s(), 0.0), max(self._kill_s - now_s(), 0.0), may_resume)

    async def _gateway_reaches_nats(self) -> bool:
        try:
            reply = await self._gateway.get("/v1/control-plane", timeout=_ASK_TIMEOUT_S)
        except httpx.HTTPError:
            return False
        return reply.status_code == HTTPStatus.NO_CONTENT
