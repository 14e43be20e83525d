"""Tells runners, from the store, whether their jobs' attempts may go on. Every scheduler and gateway answers."""

import asyncio
import contextlib

from dualplane.policy.jobs.reconciliation import check_attempts
from dualplane.runtime.control.plane import ATTEMPT_CHECKS, ControlPlane, attempt_verdicts
from dualplane.runtime.control.store import Store
from dualplane.schemas.codec import Malformed, decode, encode
from dualplane.schemas.control.jobs import CheckAttempts
from dualplane.schemas.errors import Unavailable

_MAX_WAITING = 1024


async def answer_attempt_checks(control: ControlPlane, store: Store) -> None:
    """Runs until it is cancelled. A runner that gets no answer asks again."""
    waiting: asyncio.Queue[CheckAttempts] = asyncio.Queue(_MAX_WAITING)

    def receive(data: bytes) -> None:
        with contextlib.suppress(Malformed, asyncio.QueueFull):
            waiting.put_nowait(decode(data, CheckAttempts))

    await control.subscribe(ATTEMPT_CHECKS, receive)
    while True:
        requests = [await waiting.get(), *(waiting.get_nowait() for _ in range(waiting.qsize()))]
        with contextlib.suppress(Unavailable):
            await store.refresh()
            for request in requests:
                await control.publish(attempt_verdicts(request.runner), encode(check_attempts(request, store.records)))
