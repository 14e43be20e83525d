"""A tenant's cameras on a real cluster, and what became of each of their frames."""

import asyncio
import contextlib
import itertools
import math
import random
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

from dualplane.client import Cluster, NotFound, Result, Stream
from dualplane.schemas.site.spec import Delivery
from tests.support.testbed.workload import MODEL, noise_jpeg

DEADLINES_S = (0.5, 1.0)
"""Every tenant's cameras take turns, so that the order of deadlines favours none."""

IMAGE = noise_jpeg(10_000)

_CAMERAS = 6
_SPREAD = 0.3
_LONGEST_STEP_S = 0.2
_ROUNDING = 1e-9
_runs = itertools.count()


class _Feed(NamedTuple):
    name: str
    image: bytes
    deadline_s: float
    part: float
    phase: float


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

    def __init__(
        self, cluster: Cluster, tenant: str, fps: float, rng: random.Random, images: Sequence[bytes] = ()
    ) -> None:
        """With `images`, it has a camera for each. The seed sets each camera's part of the rate, and its phase."""
        self.fps = fps
        """It may be changed while they send."""
        self.workers: set[str | None] = set()
        """Those that have answered."""
        images = images or [IMAGE] * _CAMERAS
        weights = [rng.uniform(1 - _SPREAD, 1 + _SPREAD) for _ in images]
        self._cluster = cluster
        self._prefix = f"{tenant}/{next(_runs)}-"
        self._cameras = [
            _Feed(f"{self._prefix}{number}", image, deadline_s, weight / sum(weights), rng.random())
            for number, (image, weight, deadline_s) in enumerate(zip(images, weights, itertools.cycle(DEADLINES_S)))
        ]
        self._frames: dict[tuple[str, int], Frame] = {}

    def due(self, since_s: float, until_s: float) -> list[Frame]:
        return [frame for frame in self._frames.values() if since_s <= frame.due_s < until_s]

    def served_fps(self, since_s: float, until_s: float) -> float:
        return sum(since_s <= frame.answered_s < until_s for frame in self._frames.values()) / (until_s - since_s)

    @contextlib.asynccontextmanager
    async def sending(self, declared_fps: float = 0.0, delivery: Delivery = "live") -> AsyncIterator[None]:
        publish = partial(self._cluster.publish, model=MODEL, delivery=delivery)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._delete)
            results = await stack.enter_async_context(self._cluster.subscribe(f"{self._prefix}*"))
            opening = (
                publish(each.name, deadline=each.deadline_s, fps=declared_fps * each.part or None)
                for each in self._cameras
            )
            streams = await asyncio.gather(*map(stack.enter_async_context, opening), return_exceptions=True)
            if refusal := next((each for each in streams if isinstance(each, BaseException)), None):
                raise refusal
            senders = map(self._send, cast(list[Stream], streams), self._cameras)
            tasks = [asyncio.create_task(work) for work in (self._read(results), *senders)]
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                for task in tasks:
                    with contextlib.suppress(asyncio.CancelledError):
                        await task

    async def _delete(self) -> None:
        async def delete(name: str) -> None:
            with contextlib.suppress(NotFound):
                await self._cluster.delete_stream(name, force=True)

        await asyncio.gather(*(delete(camera.name) for camera in self._cameras))

    async def _send(self, stream: Stream, camera: _Feed) -> None:
        """In short steps, so that a slow camera follows a change of rate at once."""
        due_s, frames = time.monotonic(), camera.phase
        for seq in itertools.count():
            while frames < 1 - _ROUNDING:
                fps = camera.part * self.fps
                step_s = min((1 - frames) / fps, _LONGEST_STEP_S)
                due_s, frames = due_s + step_s, frames + step_s * fps
                await asyncio.sleep(due_s - time.monotonic())
            self._frames[stream.name, seq], frames = Frame(due_s, camera.deadline_s), 0.0
            await stream.send(camera.image)

    async def _read(self, results: AsyncIterator[Result]) -> None:
        async for result in results:
            if result.status == "ok":
                self._frames[result.stream, result.seq].answered_s = time.monotonic()
                self.workers.add(result.worker)
