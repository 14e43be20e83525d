"""Sees one attempt through, from its image to the removal of its container."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass

from dualplane.runner.engine import Engine
from dualplane.runner.holdings import Held, Holdings, Step, image_refusal, is_superseded
from dualplane.runner.log_sender import LogSender
from dualplane.runtime.store import Store
from dualplane.runtime.timing import first_to_end, now_s, wall_s
from dualplane.schemas.errors import Refused, Unavailable

log = logging.getLogger(__name__)

_POLL_S = 0.25
_RETRY_S = 1.0
_CATCH_UP_S = 2.0
_LAST_WORDS_S = 3.0
"""Both for the output of one that is dismissed. Another job may be waiting for its devices."""


@dataclass(frozen=True)
class Keeper:
    engine: Engine
    logs: LogSender
    store: Store
    holdings: Holdings
    grace_s: float
    on_change: Callable[[], None]

    async def keep(self, held: Held) -> None:
        """Cancelling it leaves the container as it is."""
        async with asyncio.TaskGroup() as tasks:
            following = tasks.create_task(self._follow(held))
            await self._run(held)
            if held.has_started:
                await asyncio.wait([following], timeout=_CATCH_UP_S)
            following.cancel()
        if held.has_started:
            await first_to_end(self.logs.finish(held.duty), _dismissal(held, then_s=_LAST_WORDS_S))
        held.finished_at = None if held.dismissed else wall_s()
        self.on_change()
        await _dismissal(held)
        await self._remove(held)
        self.holdings.forget(held)
        self.on_change()

    async def look(self, held: Held) -> None:
        before = held.report()
        self.holdings.observe(held, await self.engine.inspect(held.duty), wall_s())
        if held.report() != before:
            self.on_change()

    async def _run(self, held: Held) -> None:
        while True:
            try:
                # Before every step, since one that seemed to fail may have taken effect.
                await self.look(held)
                if (step := held.next_step(now_s(), self.grace_s)) == "finish":
                    return
                await self._take(step, held)
            except Refused as error:
                log.warning("job %s cannot start: %s", held.duty.job, error, extra={"tenant": held.duty.tenant})
                held.failure = str(error)
            except Unavailable as error:
                log.debug("job %s waits: %s", held.duty.job, error)
                await asyncio.sleep(_RETRY_S)

    async def _take(self, step: Step, held: Held) -> None:
        if step == "create":
            if await self._is_wanted(held):
                await first_to_end(self.engine.fetch(held.duty.work.image), _dismissal(held))
            if not held.dismissed:
                await self.engine.create(held.duty)
        elif step == "start":
            if await self._is_wanted(held):
                await self.engine.start(held.duty)
                log.info("started job %s", held.duty.job, extra={"tenant": held.duty.tenant})
        else:
            if step != "watch":
                await self.engine.signal(held.duty, "SIGTERM" if step == "terminate" else "SIGKILL")
                held.terminated_s = held.terminated_s or now_s()
            await asyncio.sleep(_POLL_S)

    async def _is_wanted(self, held: Held) -> bool:
        await self.store.refresh()
        held.dismissed |= is_superseded(held.duty, self.store.records)
        if not held.dismissed and (refusal := image_refusal(held.duty, self.store.records)):
            raise Refused(refusal)
        return not held.dismissed

    async def _follow(self, held: Held) -> None:
        while not held.has_started:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        await self.logs.follow(held.duty)

    async def _remove(self, held: Held) -> None:
        while True:
            with contextlib.suppress(Unavailable):
                return await self.engine.remove(held.duty)
            await asyncio.sleep(_RETRY_S)


async def _dismissal(held: Held, then_s: float = 0.0) -> None:
    while not held.dismissed:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_S)
    await asyncio.sleep(then_s)
