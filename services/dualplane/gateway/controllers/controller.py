"""The one shape of all periodic work: a name, a period and a step."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

from dualplane.runtime.service.pace import Pace
from dualplane.runtime.service.timing import now_s, wait_for_any
from dualplane.schemas.api import causes
from dualplane.schemas.api.status import Problem
from dualplane.schemas.errors import DualplaneError

log = logging.getLogger(__name__)


@dataclass
class Controller:
    """Repeats a step. When the step fails, that is a problem in the status until it next succeeds."""

    name: str
    """The subject of that problem."""
    period_s: float
    reconcile: Callable[[], Awaitable[None]]
    cause: str = causes.UPKEEP
    trigger: asyncio.Event = field(default_factory=asyncio.Event)
    """Brings the next step forward."""
    steady_s: float = 0.0
    """A longer period, for while the gateway's pace is steady and `has_work` says no."""
    has_work: Callable[[], object] = lambda: False
    problem: Problem | None = field(default=None, init=False)

    async def run(self, pace: Pace) -> None:
        while True:
            self.trigger.clear()
            started_s = now_s()
            await self.run_once()
            # A slow step gets a rest, or it would run back to back and hardly ever let go of the writer's lock.
            rested_s = now_s() + min(now_s() - started_s, self.period_s)
            if self.problem:
                pace.quicken()
            steady_s = self.period_s if self.has_work() else max(self.period_s, self.steady_s)
            await pace.wait(self.period_s, steady_s, self.trigger)
            if now_s() < rested_s:
                await wait_for_any(self.trigger, timeout_s=rested_s - now_s())

    async def run_once(self) -> None:
        try:
            await self.reconcile()
        except DualplaneError as error:
            if not self.problem:
                log.warning("%s", error)
            self.problem = Problem.of(self.name, str(error), cause=self.cause)
        else:
            self.problem = None


def controller_problems(controllers: Iterable[Controller]) -> list[Problem]:
    """Those that fail alike make one problem, and so do all that fail to use the store."""
    problems = (each.problem for each in controllers if each.problem)
    return list({each.cause if each.cause == causes.STORE_DOWN else each.message: each for each in problems}.values())
