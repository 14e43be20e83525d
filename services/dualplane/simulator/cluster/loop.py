"""An event loop on virtual time, whose processes can be frozen."""

# The base class types its callbacks' arguments in a way that Python 3.11 cannot repeat.
# mypy: disable-error-code="override, assignment"

import asyncio
import contextvars
import heapq
import itertools
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

_WALL_START = 1_800_000_000.0


class CallbackGroup:
    """The callbacks of one simulated process: all that run in its context. While it is frozen, they are parked."""

    def __init__(self) -> None:
        self.parked: list[_Callback] | None = None


CALLBACK_GROUP: contextvars.ContextVar[CallbackGroup | None] = contextvars.ContextVar("callback_group", default=None)


@dataclass(slots=True, eq=False)
class _Callback:
    function: Callable[..., object] | None
    arguments: tuple[Any, ...]
    context: contextvars.Context

    def cancel(self) -> None:
        self.function = None


class VirtualLoop(asyncio.BaseEventLoop):
    """Time jumps to the next timer whenever nothing is ready. It does no I/O, so a seed decides everything."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[str] = []
        self._now_s = 0.0
        self._runnable: deque[_Callback] = deque()
        self._timers: list[tuple[float, int, _Callback]] = []
        self._order = itertools.count()

    def time(self) -> float:
        return self._now_s

    def wall_time(self) -> float:
        return _WALL_START + self._now_s

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> Any:
        call = _Callback(callback, args, contextvars.copy_context() if context is None else context)
        self._runnable.append(call)
        return call

    call_soon_threadsafe = call_soon

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:
        return self.call_at(self._now_s + delay, callback, *args, context=context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        call = _Callback(callback, args, contextvars.copy_context() if context is None else context)
        heapq.heappush(self._timers, (when, next(self._order), call))
        return call

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        self.errors.append(f"{context['message']}: {context.get('exception')!r}")

    def freeze(self, group: CallbackGroup) -> None:
        group.parked = group.parked or []

    def thaw(self, group: CallbackGroup) -> None:
        self._runnable.extend(group.parked or ())
        group.parked = None

    def finish(self, main: Coroutine[Any, Any, T]) -> T:
        """Runs `main`, then cancels whatever it left running, and closes."""
        try:
            result = self.run_until_complete(main)
            errors, leftovers = list(self.errors), asyncio.all_tasks(self)
            for task in leftovers:
                task.cancel()
            if leftovers:
                self.run_until_complete(asyncio.wait(leftovers))
            self.errors = errors  # These are cancelled in no fixed order, and are no part of the run.
            return result
        finally:
            self.close()

    def _run_once(self) -> None:
        """The one step of the base class that would touch the outside."""
        if not self._runnable:
            when_s, _, call = heapq.heappop(self._timers)
            self._now_s = max(self._now_s, when_s)
            self._runnable.append(call)
        while self._runnable:
            call = self._runnable.popleft()
            if call.function is None:
                continue
            group = call.context.get(CALLBACK_GROUP)
            if group is not None and group.parked is not None:
                group.parked.append(call)
            else:
                call.context.run(call.function, *call.arguments)
