"""Ends a worker whose inference hangs. Its heartbeats would go on, and its streams would stand still for ever."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from dualplane.schemas.errors import DualplaneError

_TICK_S = 0.5
_TIMES_EXPECTED = 20


class MustRestart(DualplaneError):
    """A thread is stuck or a GPU's context is lost. Only a new process mends either."""


@dataclass(eq=False)
class _Watch:
    model: str
    limit_s: float
    waited_s: float = 0.0


class Watchdog:
    """Counts its own ticks, not the clock, so that a process that was frozen is not blamed when it wakes."""

    def __init__(self, limit_s: float) -> None:
        self.limit_s = limit_s
        self._watches: list[_Watch] = []

    @contextlib.contextmanager
    def watching(self, model: str, expected_s: float) -> Iterator[None]:
        watch = _Watch(model, max(self.limit_s, _TIMES_EXPECTED * expected_s))
        self._watches.append(watch)
        try:
            yield
        finally:
            self._watches.remove(watch)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            for watch in self._watches:
                watch.waited_s += _TICK_S
                if watch.waited_s > watch.limit_s:
                    raise MustRestart(
                        f"model {watch.model} has not answered for {watch.limit_s:.0f} s, so this worker ends and its "
                        "streams go elsewhere; restart it, and raise DUALPLANE_HANG_LIMIT if the model is that slow"
                    )
