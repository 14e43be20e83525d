"""An event loop on virtual time, whose processes can be frozen."""

# The base class types its callbacks' arguments in a way that Python 3.11 cannot repeat.
# mypy: disable-error-code="override, assignment"

import asyncio
import heapq
import itertools
from collections import deque
from collections.abc import Coroutine
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")

_WALL_START = 1_800_000_000.0


class CallbackGroup:
    """The callbacks of one simulated process: all that run in its context. While it is frozen, they are parked."""

    def __init__(self) -> None:
        self.parked: list[_Callback] | None = None


CALLBACK_GROUP: ContextVar[CallbackGroup | None] = ContextVar("callback_group", default=None)


class _Callback(list[Any]):
    """When, in which order, the function, its arguments and its context. Millions are made, and a list is quickest."""

    __slots__ = ()

    def cancel(self) -> None:
        self[2] = None


class VirtualLoop(asyncio.BaseEventLoop):
    """Time jumps to the next timer whenever nothing is ready. It does no I/O, so a seed decides everything."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[str] = []
        self._now_s = 0.0
        self._runnable: deque[_Callback] = deque()
        self._timers: list[_Callback] = []
        self._order = itertools.count()
        self._has_frozen = False
        self.get_debug = bool  # Every future asks, and this is quickest.

    def time(self) -> float:
        return self._now_s

    def wall_time(self) -> float:
        return _WALL_START + self._now_s

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> Any:
        call = _Callback((0.0, 0, callback, args, copy_context() if context is None else context))
        self._runnable.append(call)
        return call

    call_soon_threadsafe = call_soon

    def call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:
        context = copy_context() if context is None else context
        call = _Callback((self._now_s + delay, next(self._order), callback, args, context))
        heapq.heappush(self._timers, call)
        return call

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        call = _Callback((when, next(self._order), callback, args, copy_context() if context is None else context))
        heapq.heappush(self._timers, call)
        return call

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        self.errors.append(f"{context['message']}: {context.get('exception')!r}")

    def freeze(self, group: CallbackGroup) -> None:
        group.parked, self._has_frozen = group.parked or [], True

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
        runnable = self._runnable
        if not runnable:
            while (timer := heapq.heappop(self._timers))[2] is None:
                pass
            self._now_s = max(self._now_s, timer[0])
            runnable.append(timer)
        while runnable:
            _, _, function, arguments, context = call = runnable.popleft()
            if function is None:
                continue
            if self._has_frozen and (group := context.get(CALLBACK_GROUP)) and group.parked is not None:
                group.parked.append(call)
            else:
                context.run(function, *arguments)
