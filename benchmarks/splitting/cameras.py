"""Live streams through the SDK, and what a subscriber sees of their frames."""

import asyncio
import contextlib
import itertools
import math
import random
import statistics
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dualplane.client import Cluster, Result, Stream

MODEL = "split"
CAMERAS_EACH = 4
"""For each deadline."""

_JITTER = 0.2
_NO_DEADLINE_S = 60.0
_BACKLOGGED_CAMERAS, _BACKLOG_S = 2, 0.5
_WARM_S = 0.5
_SETTLE_S = 3.0
"""Producers are first told to slow down after a second of late frames."""
_PATIENCE_S = 30.0

_trials = itertools.count()


@dataclass
class DueFrame:
    kind: str
    deadline_s: float
    due_s: float
    """When its camera had it, so that a camera that is kept waiting cannot hide it."""
    answered_s: float = math.inf
    """Only by `ok`."""
    result: Result | None = None

    @property
    def is_on_time(self) -> bool:
        return self.answered_s - self.due_s <= self.deadline_s


class LiveTrial(NamedTuple):
    """All of its frames, and the time in which it is judged."""

    frames: list[DueFrame]
    since_s: float
    seconds: float

    @property
    def on_time_fps(self) -> float:
        """By when they were answered, or a backlog that is worked off afterwards would count as speed."""
        return sum(frame.is_on_time and self._is_judged(frame.answered_s) for frame in self.frames) / self.seconds

    def share_on_time(self, kind: str) -> float:
        """Of all that the cameras had, sent or not."""
        own = [frame for frame in self.frames if frame.kind == kind and self._is_judged(frame.due_s)]
        return statistics.fmean(frame.is_on_time for frame in own)

    def _is_judged(self, at_s: float) -> bool:
        return 0 <= at_s - self.since_s < self.seconds


class Cameras:
    """One trial's streams, which are new, and are deleted after it."""

    def __init__(self, cluster: Cluster, images: Sequence[bytes]) -> None:
        self._cluster = cluster
        self._images = itertools.cycle(images)
        self._prefix = f"default/{next(_trials)}-"
        self._frames: dict[tuple[str, int], DueFrame] = {}
        self._answered = asyncio.Condition()
        self._answers_s: list[float] = []

    async def most_fps(self, seconds: float) -> float:
        """With frames always waiting, and no deadline to miss or to keep the batches small."""
        sent = 0

        def has_room() -> bool:
            recent = sum(time.monotonic() - at_s < _BACKLOG_S for at_s in self._answers_s[-1000:])
            return sent - len(self._answers_s) < 2 * _BACKLOGGED_CAMERAS + recent

        async def send(stream: Stream, kind: str) -> None:
            nonlocal sent
            for seq in itertools.count():
                async with self._answered:
                    await self._answered.wait_for(has_room)
                sent += 1
                await self._send(stream, seq, DueFrame(kind, _NO_DEADLINE_S, time.monotonic()))

        async with self._sending({"backlog": _NO_DEADLINE_S}, _BACKLOGGED_CAMERAS, send):
            since_s = time.monotonic() + _WARM_S
            await asyncio.sleep(_WARM_S + seconds)
        return rate_of([at_s for at_s in self._answers_s if since_s <= at_s < since_s + seconds])

    async def offer(self, deadlines_s: Mapping[str, float], fps: float, seconds: float, seed: int) -> LiveTrial:
        """Judges the `seconds` after the worker has settled. The cameras go on until the last deadline of those."""
        period_s = CAMERAS_EACH * len(deadlines_s) / fps

        async def send(stream: Stream, kind: str) -> None:
            rng = random.Random(f"{seed} {stream.name.removeprefix(self._prefix)}")
            due_s = time.monotonic() + rng.random() * period_s
            for seq in itertools.count():
                await asyncio.sleep(due_s - time.monotonic())
                await self._send(stream, seq, DueFrame(kind, deadlines_s[kind], due_s))
                due_s += period_s * rng.uniform(1 - _JITTER, 1 + _JITTER)

        async with self._sending(deadlines_s, CAMERAS_EACH, send):
            since_s = time.monotonic() + _SETTLE_S
            await asyncio.sleep(_SETTLE_S + seconds + max(deadlines_s.values()))
        return LiveTrial(list(self._frames.values()), since_s, seconds)

    @contextlib.asynccontextmanager
    async def _sending(
        self, deadlines_s: Mapping[str, float], each: int, send: Callable[[Stream, str], Coroutine[None, None, None]]
    ) -> AsyncIterator[None]:
        kinds = {f"{self._prefix}{kind}-{number}": kind for kind in deadlines_s for number in range(each)}
        async with contextlib.AsyncExitStack() as stack:
            results = await stack.enter_async_context(self._cluster.subscribe(f"{self._prefix}*"))
            opening = (self._cluster.publish(name, model=MODEL, deadline=deadlines_s[kinds[name]]) for name in kinds)
            async with asyncio.timeout(_PATIENCE_S):
                streams = await asyncio.gather(*map(stack.enter_async_context, opening))
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(send(stream, kinds[stream.name])) for stream in streams]
                tasks.append(group.create_task(self._read(results)))
                yield
                for task in tasks:
                    task.cancel()
        await asyncio.gather(*(self._cluster.delete_stream(name, force=True) for name in kinds))

    async def _send(self, stream: Stream, seq: int, frame: DueFrame) -> None:
        self._frames[stream.name, seq] = frame
        await stream.send(next(self._images))

    async def _read(self, results: AsyncIterator[Result]) -> None:
        async for result in results:
            frame = self._frames[result.stream, result.seq]
            frame.result = result
            if result.status == "ok":
                frame.answered_s = time.monotonic()
                self._answers_s.append(frame.answered_s)
                async with self._answered:
                    self._answered.notify_all()


def rate_of(answers_s: Sequence[float]) -> float:
    """From the end of one batch to the end of another, since counting whole seconds would cut some in two."""
    gap_s = (answers_s[-1] - answers_s[0]) / len(answers_s) / 2
    ends = [n for n, (this_s, next_s) in enumerate(itertools.pairwise(answers_s)) if next_s - this_s > gap_s]
    return (ends[-1] - ends[0]) / (answers_s[ends[-1]] - answers_s[ends[0]])
