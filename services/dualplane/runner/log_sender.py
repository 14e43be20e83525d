"""Sends containers' output to the gateway, whose copy says where to go on from."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable

import httpx
from pydantic import ValidationError

from dualplane.runner.engine import ContainerEngine
from dualplane.runtime.service.timing import backoff, now_s
from dualplane.schemas.control.jobs import JobAssignment, LogSize
from dualplane.schemas.errors import Unavailable

log = logging.getLogger(__name__)

OUTAGE_LIMIT_S = 60.0

_PUT_TIMEOUT_S = 15.0
_RETRY_S = 2.0


class LogSender:
    """Copies each container's output to the gateway, and resumes after an outage."""

    def __init__(self, engine: ContainerEngine, gateway: httpx.AsyncClient) -> None:
        self._engine = engine
        self._gateway = gateway
        self._outage: str | None = None
        self._failed_s = -math.inf

    @property
    def problem(self) -> str | None:
        return self._outage if now_s() - self._failed_s < OUTAGE_LIMIT_S else None

    async def follow(self, assignment: JobAssignment) -> None:
        """Until the container ends or the gateway takes no more."""
        await self._send(assignment, follow=True, has_succeeded=False, on_progress=lambda: None)

    async def finish(self, assignment: JobAssignment, *, has_succeeded: bool) -> bool:
        """Reads it all again, since Docker can leave the last lines out for one who follows. False if it gave up."""
        try:
            async with asyncio.timeout(OUTAGE_LIMIT_S) as deadline:
                await self._send(
                    assignment, False, has_succeeded, lambda: deadline.reschedule(now_s() + OUTAGE_LIMIT_S)
                )
        except TimeoutError:
            cause = self._outage or "Docker does not give it"
            log.error("the output of job %s is incomplete: %s", assignment.job, cause)
            return False
        return True

    async def _send(
        self, assignment: JobAssignment, follow: bool, has_succeeded: bool, on_progress: Callable[[], None]
    ) -> None:
        while True:
            with contextlib.suppress(Unavailable):
                sent, read = await self._put(assignment, 0, b"", has_succeeded), 0
                async with contextlib.aclosing(self._engine.output(assignment, follow=follow)) as pieces:
                    async for piece in pieces:
                        fresh, read = piece[max(sent - read, 0) :], read + len(piece)
                        if fresh and (sent := await self._put(assignment, sent, fresh, has_succeeded)) < read:
                            break  # The log is at its limit, or a later attempt has it.
                        on_progress()
                return
            await asyncio.sleep(_RETRY_S)

    async def _put(self, assignment: JobAssignment, offset: int, data: bytes, has_succeeded: bool) -> int:
        route, pauses = f"/v1/jobs/{assignment.job}/log/{assignment.attempt.number}", backoff(0.25, _RETRY_S)
        query = {"offset": offset, "succeeded": has_succeeded}
        while True:
            try:
                reply = await self._gateway.put(route, params=query, content=data, timeout=_PUT_TIMEOUT_S)
                size = LogSize.model_validate_json(reply.raise_for_status().content).size
            except httpx.HTTPStatusError as error:
                cause = error.response.reason_phrase
            except httpx.HTTPError as error:
                cause = str(error) or "no answer"
            except ValidationError:
                cause = "that is no gateway"
            else:
                self._outage = None
                return size
            self._outage = f"cannot send jobs' output ({cause}); check the gateway, DUALPLANE_FILES_URL and its token"
            self._failed_s = now_s()
            await asyncio.sleep(next(pauses))
