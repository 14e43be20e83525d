"""The event loop's clock, and waits that end."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any

_TIMER_SLACK_S = 0.005  # A timer may fire a little early, and must not count the same tick twice.


def now_s() -> float:
    """Monotonic. It comes from the loop, so that a loop with virtual time governs everything."""
    return asyncio.get_running_loop().time()


def wall_s() -> float:
    """Unix time, for stamps that other machines read. A loop with virtual time has its own."""
    clock: Callable[[], float] = getattr(asyncio.get_running_loop(), "wall_time", time.time)
    return clock()


def until_next_tick_s(period_s: float) -> float:
    """Time to the clock's next multiple of the period. Waking up is costly, so a box's timers all fire together."""
    return period_s - (now_s() + _TIMER_SLACK_S) % period_s + _TIMER_SLACK_S


def backoff(first_s: float = 0.05, max_s: float = 1.0) -> Iterator[float]:
    """Pauses between retries, each twice the last."""
    pause_s = first_s
    while True:
        yield pause_s
        pause_s = min(pause_s * 2, max_s)


async def wait_for_any(*events: asyncio.Event, timeout_s: float | None = None) -> None:
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Returns once they have ended, and ignores what they raised."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def first_to_end(*work: Coroutine[Any, Any, object]) -> None:
    """Runs them all until one ends, cancels the others, and raises what that one raised."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_all(tasks)
    done.pop().result()


async def wait_until(condition: Callable[[], bool], timeout_s: float, poll_s: float = 0.02) -> bool:
    deadline_s = now_s() + timeout_s
    while not condition():
        if now_s() >= deadline_s:
            return False
        await asyncio.sleep(poll_s)
    return True
