"""Ends a worker whose inference hangs. Its heartbeats would go on, and its streams would stand still for ever."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dualplane.runtime.service.timing import until_next_tick_s
from dualplane.schemas.errors import DualplaneError

_TICK_S = 0.5
_TIMES_EXPECTED = 20


class MustRestart(DualplaneError):
    """A thread is stuck or a GPU's context is lost. Only a new process mends either."""


@dataclass(eq=False)
class Watch:
    """For how long one piece of work has run, and may run."""

    least_limit_s: float
    model: str = ""
    limit_s: float = 0.0
    waited_s: float = 0.0
    is_paused: bool = False

    def restart(self, model: str, expected_s: float) -> None:
        self.model, self.limit_s, self.waited_s = model, max(self.least_limit_s, _TIMES_EXPECTED * expected_s), 0.0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a wait that is another's doing, and has a deadline of its own."""
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False


Watching = Callable[[], contextlib.AbstractContextManager[Watch]]
"""Starts a watch, in any thread."""


class Watchdog:
    """Times running work by its own ticks, not by the clock, so that a process that was frozen is not blamed."""

    def __init__(self, limit_s: float) -> None:
        self.limit_s = limit_s
        self._watches: list[Watch] = []

    @contextlib.contextmanager
    def watching(self, model: str, expected_s: float) -> Iterator[Watch]:
        self._watches.append(watch := Watch(self.limit_s))
        watch.restart(model, expected_s)
        try:
            yield watch
        finally:
            self._watches.remove(watch)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(until_next_tick_s(_TICK_S))
            for watch in [each for each in tuple(self._watches) if not each.is_paused]:
                watch.waited_s += _TICK_S
                if watch.waited_s > watch.limit_s:
                    raise MustRestart(
                        f"model {watch.model} has not answered for {watch.limit_s:.0f} s, so this worker ends and its "
                        "streams go elsewhere; restart it, and raise DUALPLANE_HANG_LIMIT if the model is that slow"
                    )
