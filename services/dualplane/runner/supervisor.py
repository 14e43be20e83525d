"""The life of an attempt on the runner: pull, create, start, watch, stop and remove."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from dualplane.runner.attempts import LocalAttempt, LocalAttempts, Step
from dualplane.runner.engine import ContainerEngine, Deadlines
from dualplane.runner.lease import JobLease
from dualplane.runner.log_sender import LogSender
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.sealing import unseal
from dualplane.runtime.service.timing import first_to_end, now_s, wall_s
from dualplane.schemas.errors import Refused, Unavailable

log = logging.getLogger(__name__)

_POLL_S = 0.25
_RETRY_S = 1.0
_RENEW_S = 5.0
_SECOND_LOOK_S = 3.0
_CATCH_UP_S = 2.0
_LAST_OUTPUT_S = 3.0
"""Both for the output of a job that was told to stop. Another job may be waiting for its devices."""


@dataclass(frozen=True)
class AttemptSupervisor:
    """Sees each attempt through, from its image to the removal of its container."""

    engine: ContainerEngine
    logs: LogSender
    lease: JobLease
    attempts: LocalAttempts
    grace_s: float
    keys: Keys
    on_change: Callable[[], None]

    async def supervise(self, held: LocalAttempt) -> None:
        """Cancelling it leaves the container as it is, until its lease runs out."""
        await first_to_end(self._run_to_end(held), self._renew(held))
        held.finished_at = None if held.is_removable else wall_s()
        self.on_change()
        await _until(lambda: held.is_removable)
        await _retrying(lambda: self.engine.remove(held.assignment))
        self.attempts.forget(held)
        self.on_change()

    async def pass_on_deadlines(self, held: LocalAttempt) -> None:
        try:
            await self.engine.renew(held.assignment, lambda: self._deadlines(held))
        except (Refused, Unavailable) as error:
            log.warning("cannot renew the lease of job %s: %s", held.assignment.job, error)

    async def refresh(self, held: LocalAttempt) -> None:
        before = held.report()
        self.attempts.observe(held, await self.engine.inspect(held.assignment), wall_s())
        if held.report() != before:
            self.on_change()

    async def _run_to_end(self, held: LocalAttempt) -> None:
        async with asyncio.TaskGroup() as tasks:
            following = tasks.create_task(self._follow(held))
            await self._run(held)
            if held.has_started:
                await asyncio.wait([following], timeout=_CATCH_UP_S)
            following.cancel()
        if held.has_started:
            await first_to_end(self._send_the_rest(held), _until(lambda: held.is_removable, then_s=_LAST_OUTPUT_S))
            if held.may_have_been_interrupted:
                await asyncio.sleep(_SECOND_LOOK_S)
        await _retrying(lambda: self.refresh(held))

    async def _send_the_rest(self, held: LocalAttempt) -> None:
        """While we are cut off nobody can hear of its end, so to give up on its output would gain nothing."""
        while True:
            began_s = now_s()
            is_whole = await self.logs.finish(held.assignment, has_succeeded=held.has_succeeded)
            if is_whole or self.lease.failed_s < began_s:
                return

    def _deadlines(self, held: LocalAttempt) -> Deadlines:
        return self.lease.deadlines(may_resume=not (held.told_to_stop or self.lease.is_superseded(held)))

    async def _renew(self, held: LocalAttempt) -> None:
        await _until(lambda: held.container is not None)
        if not held.has_started:
            await asyncio.sleep(_RENEW_S)  # Its start gives it the first deadlines, but may outlast them.
        while True:
            await self.pass_on_deadlines(held)
            await asyncio.sleep(_RENEW_S)

    async def _run(self, held: LocalAttempt) -> None:
        while True:
            try:
                # Before every step, since one that seemed to fail may have taken effect.
                await self.refresh(held)
                if (step := held.next_step(now_s(), self.grace_s)) == "finish":
                    return
                await self._take(step, held)
            except Refused as error:
                await self._fail_to_start(held, error)
            except Unavailable as error:
                log.debug("job %s waits: %s", held.assignment.job, error)
                await asyncio.sleep(_RETRY_S)

    async def _fail_to_start(self, held: LocalAttempt, error: Refused) -> None:
        with contextlib.suppress(Unavailable):
            await self.engine.ping()  # An engine that is shutting down breaks off what it was doing, with an error.
            log.warning("job %s cannot start: %s", held.assignment.job, error, extra={"tenant": held.assignment.tenant})
            held.failure = str(error)

    async def _take(self, step: Step, held: LocalAttempt) -> None:
        if step == "create":
            if await self._is_wanted(held):
                await first_to_end(self.engine.fetch(held.assignment.work.image), _until(lambda: held.told_to_stop))
            if not held.told_to_stop:
                await self.engine.create(unseal(held.assignment, self.keys))
        elif step == "start":
            if await self._is_wanted(held):
                await self.engine.renew(held.assignment, lambda: self._deadlines(held))
                if self._deadlines(held).pause_in_s:
                    await self.engine.start(held.assignment)
                    log.info("started job %s", held.assignment.job, extra={"tenant": held.assignment.tenant})
        else:
            if step != "watch":
                await self.engine.signal(held.assignment, "SIGTERM" if step == "terminate" else "SIGKILL")
                held.terminated_s = held.terminated_s or now_s()
            await asyncio.sleep(_POLL_S)

    async def _is_wanted(self, held: LocalAttempt) -> bool:
        await self.lease.renew()
        held.told_to_stop |= self.lease.is_superseded(held)
        if not held.told_to_stop and not self.lease.allows_image(held):
            image = held.assignment.work.image
            raise Refused(f"the image {image} is not allowed; ask the admin to add it to `images` in the site file")
        return not held.told_to_stop

    async def _follow(self, held: LocalAttempt) -> None:
        await _until(lambda: held.has_started)
        await self.logs.follow(held.assignment)


async def _retrying(work: Callable[[], Awaitable[None]]) -> None:
    while True:
        with contextlib.suppress(Unavailable):
            return await work()
        await asyncio.sleep(_RETRY_S)


async def _until(condition: Callable[[], bool], then_s: float = 0.0) -> None:
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(_POLL_S)
    await asyncio.sleep(then_s)
