"""A tenant's cameras on a real cluster, and what became of each of their frames."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from dualplane.client import Cluster, NotFound, Result, Stream
from tests.support.testbed.workload import MODEL, noise_jpeg

DEADLINES_S = (0.5, 1.0)
"""Every tenant's cameras take turns, so that the order of deadlines favours none."""

_IMAGE = noise_jpeg(10_000)
_runs = itertools.count()


@dataclass
class Frame:
    due_s: float
    """When its camera had it, so that a camera that is kept waiting cannot hide it."""
    deadline_s: float
    answered_s: float = math.inf
    """Only by `ok`, and as the subscriber saw it."""

    @property
    def is_on_time(self) -> bool:
        return self.answered_s - self.due_s <= self.deadline_s


class Team:
    """Rates are of all its cameras together."""

    def __init__(self, cluster: Cluster, tenant: str, fps: float, *, images: Sequence[bytes] = (_IMAGE,)) -> None:
        """Each camera keeps to one of the `images`."""
        self._images = images
        self._fps = fps
        self._cluster = cluster
        self._prefix = f"{tenant}/{next(_runs)}-"
        self._frames: dict[tuple[str, int], Frame] = {}

    def due(self, since_s: float, until_s: float) -> list[Frame]:
        return [frame for frame in self._frames.values() if since_s <= frame.due_s < until_s]

    def served_fps(self, since_s: float, until_s: float) -> float:
        return sum(since_s <= frame.answered_s < until_s for frame in self._frames.values()) / (until_s - since_s)

    @contextlib.asynccontextmanager
    async def sending(self, cameras: int, declared_fps: float = 0.0, **options: Any) -> AsyncIterator["Team"]:
        names = [f"{self._prefix}{number}" for number in range(cameras)]
        options |= {"model": MODEL, "fps": declared_fps / cameras or None}
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._delete, names)
            results = await stack.enter_async_context(self._cluster.subscribe(f"{self._prefix}*"))
            deadlines_s = dict(zip(names, itertools.cycle(DEADLINES_S)))
            opening = (self._cluster.publish(name, deadline=each_s, **options) for name, each_s in deadlines_s.items())
            streams = await asyncio.gather(*map(stack.enter_async_context, opening), return_exceptions=True)
            if refusal := next((each for each in streams if isinstance(each, BaseException)), None):
                raise refusal
            senders = (self._send(each, deadlines_s[each.name], n, cameras) for n, each in enumerate(streams))
            tasks = [asyncio.create_task(work) for work in (self._read(results), *senders)]
            try:
                yield self
            finally:
                for task in tasks:
                    task.cancel()
                for task in tasks:
                    with contextlib.suppress(asyncio.CancelledError):
                        await task

    async def _delete(self, names: list[str]) -> None:
        for name in names:
            with contextlib.suppress(NotFound):
                await self._cluster.delete_stream(name, force=True)

    async def _send(self, stream: Stream, deadline_s: float, number: int, cameras: int) -> None:
        due_s = time.monotonic() + number / self._fps
        for seq in itertools.count():
            await asyncio.sleep(due_s - time.monotonic())
            self._frames[stream.name, seq] = Frame(due_s, deadline_s)
            await stream.send(self._images[number % len(self._images)])
            due_s += cameras / self._fps

    async def _read(self, results: AsyncIterator[Result]) -> None:
        async for result in results:
            if result.status == "ok":
                self._frames[result.stream, result.seq].answered_s = time.monotonic()
