"""Live cameras on a real cluster, and whether it holds them: no frame shed, and p99 within the deadline."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dualplane.client import Cluster, Result, Stream
from dualplane.runtime.service.timing import wait_until

DEADLINE_S = 1.0

_PATIENCE_S = 5.0


@dataclass(frozen=True)
class Camera:
    name: str
    model: str
    image: bytes = field(repr=False)
    fps: float
    phase: float


class Verdict(NamedTuple):
    frames: int
    shed: int
    """Any outcome but `ok`, or none."""
    p99_s: float | None

    @property
    def held(self) -> bool:
        return not self.shed and self.p99_s is not None and self.p99_s <= DEADLINE_S


class Fleet:
    """Latency counts from when a frame was due, so a camera that is kept waiting cannot hide it."""

    def __init__(self, cluster: Cluster) -> None:
        self.names: list[str] = []
        self._cluster = cluster
        self._window = (math.inf, math.inf)
        self._owed: dict[tuple[str, int], float] = {}
        self._latencies_s: list[float] = []
        self._shed = 0
        self._open: list[contextlib.AsyncExitStack] = []
        self._tasks: list[asyncio.Task[None]] = []

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["Fleet"]:
        async with self._cluster.subscribe("default/*") as results:
            self._tasks.append(asyncio.create_task(self._read(results)))
            try:
                yield self
            finally:
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)
                await asyncio.gather(*(stream.aclose() for stream in self._open))

    async def add(self, cameras: Iterable[Camera], at_once: int = 1) -> None:
        """Raises `Refused` if one is not admitted."""
        waiting = iter(cameras)

        async def add_each() -> None:
            for camera in waiting:
                options = {"model": camera.model, "fps": camera.fps, "deadline": DEADLINE_S}
                self._open.append(held := contextlib.AsyncExitStack())
                stream = await held.enter_async_context(self._cluster.publish(camera.name, **options))
                self.names.append(camera.name)
                self._tasks.append(asyncio.create_task(self._send(camera, stream)))

        for outcome in await asyncio.gather(*(add_each() for _ in range(at_once)), return_exceptions=True):
            if outcome:
                raise outcome

    async def judge(self, settle_s: float, seconds: float) -> Verdict:
        """Of the frames that are due in `seconds`, after `settle_s`. It ends at the first that is shed."""
        since_s = time.monotonic() + settle_s
        self._window, self._owed, self._latencies_s, self._shed = (since_s, since_s + seconds), {}, [], 0
        if not await wait_until(lambda: self._shed > 0, settle_s + seconds, poll_s=0.1):
            await wait_until(lambda: self._shed > 0 or not self._owed, _PATIENCE_S, poll_s=0.1)
        for task in self._tasks:
            if task.done():
                task.result()
        shed = self._shed or len(self._owed)
        p99_s = float(np.percentile(self._latencies_s, 99)) if self._latencies_s else None
        return Verdict(len(self._latencies_s) + shed, shed, p99_s)

    async def _send(self, camera: Camera, stream: Stream) -> None:
        due_s, seq = time.monotonic() + camera.phase / camera.fps, 0
        while True:
            await asyncio.sleep(due_s - time.monotonic())
            if self._window[0] <= due_s < self._window[1]:
                self._owed[stream.name, seq] = due_s
            seq = await stream.send(camera.image) + 1
            due_s += 1 / camera.fps

    async def _read(self, results: AsyncIterator[Result]) -> None:
        async for result in results:
            if (due_s := self._owed.pop((result.stream, result.seq), None)) is None:
                continue
            if result.status == "ok":
                self._latencies_s.append(time.monotonic() - due_s)
            else:
                self._shed += 1
