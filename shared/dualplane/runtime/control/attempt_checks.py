"""Answers runners from the store. Schedulers and gateways all do, so that one of them is enough."""

import asyncio
import contextlib

from dualplane.policy.jobs.reconciliation import check_attempts
from dualplane.runtime.control.plane import ATTEMPT_CHECKS, ControlPlane, attempt_verdicts
from dualplane.runtime.control.store import Store
from dualplane.schemas.codec import Malformed, decode, encode
from dualplane.schemas.control.jobs import CheckAttempts
from dualplane.schemas.errors import Unavailable

_MOST_WAITING = 1024


async def answer_attempt_checks(control: ControlPlane, store: Store) -> None:
    """Runs until it is cancelled. A question that gets no answer is asked again."""
    waiting: asyncio.Queue[CheckAttempts] = asyncio.Queue(_MOST_WAITING)

    def receive(data: bytes) -> None:
        with contextlib.suppress(Malformed, asyncio.QueueFull):
            waiting.put_nowait(decode(data, CheckAttempts))

    await control.subscribe(ATTEMPT_CHECKS, receive)
    while True:
        questions = [await waiting.get(), *(waiting.get_nowait() for _ in range(waiting.qsize()))]
        with contextlib.suppress(Unavailable):
            await store.refresh()
            for asked in questions:
                await control.publish(attempt_verdicts(asked.runner), encode(check_attempts(asked, store.records)))
