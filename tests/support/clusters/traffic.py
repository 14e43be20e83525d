"""Cameras and a durable subscriber on a real cluster, keeping the history that the checker judges."""

import asyncio
import contextlib
import itertools
import random
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, NamedTuple

from dualplane.client import Cluster, Result
from dualplane.runtime.control.nats.plane import NatsControlPlane
from dualplane.runtime.control.plane import SCHEDULERS
from dualplane.runtime.control.store import Store
from dualplane.runtime.service.timing import wait_until
from dualplane.schemas.codec import encode
from dualplane.schemas.control.messages import ProposeMove
from dualplane.schemas.records.cluster import Move
from dualplane.simulator.cluster.checker import FrameId, History, SeenResult, occurrences

PATIENCE_S = 90.0


class Arrival(NamedTuple):
    result: Result
    sent_s: float
    seen_s: float

    @property
    def latency_ms(self) -> float:
        return (self.seen_s - self.sent_s) * 1000


class Traffic:
    def __init__(self, cluster: Cluster, images: Sequence[bytes], fps: float) -> None:
        self.history = History()
        self.arrivals: defaultdict[str, list[Arrival]] = defaultdict(list)
        self.fps: dict[str, float] = {}
        """Of the streams that for now have another rate."""
        self._cluster = cluster
        self._images = images
        self._period_s = 1 / fps
        self._sent_s: dict[FrameId, float] = {}
        self._serials = itertools.count()
        self._stopping = False
        self._start = time.time()

    @contextlib.asynccontextmanager
    async def flowing(self, streams: Mapping[str, Mapping[str, Any]]) -> AsyncIterator["Traffic"]:
        """Takes each stream's options. Enters once all have results, and leaves once no outcome is owed."""
        durable, chance = secrets.token_hex(4), random.Random(0)
        async with self._cluster.subscribe("default/*", durable=durable) as results, asyncio.TaskGroup() as tasks:
            reading = tasks.create_task(self._read(results, streams))
            cameras = [
                tasks.create_task(self._film(name, options, chance.random())) for name, options in streams.items()
            ]
            await self.progress(*streams)
            yield self
            self._stopping = True
            await asyncio.gather(*cameras)
            await wait_until(lambda: not self.history.owed(), PATIENCE_S, poll_s=0.2)
            reading.cancel()
        await self._cluster.delete_subscription(durable, force=True)
        # One by one, as the gateway takes them. With a node down, each can take RabbitMQ a third of a call's time.
        for name in streams:
            await self._cluster.delete_stream(name, force=True)

    async def progress(self, *streams: str) -> None:
        """Waits until each stream, by default every one, has run a frame that was sent after this call."""
        since_s = time.monotonic()

        def has_run(stream: str) -> bool:
            return any(each.sent_s > since_s and each.result.status == "ok" for each in self.arrivals[stream][-20:])

        if not await wait_until(lambda: all(map(has_run, streams or self.arrivals)), PATIENCE_S):
            raise TimeoutError(f"{[name for name in streams or self.arrivals if not has_run(name)]} stand still")

    async def run_for(self, seconds: float) -> None:
        """Waits until every stream has run as many more frames as its camera takes in that time."""

        def count(stream: str) -> int:
            return sum(each.result.status == "ok" for each in self.arrivals[stream])

        wanted = {stream: count(stream) + seconds / self._period_s for stream in self.arrivals}
        if not await wait_until(lambda: all(count(name) >= wanted[name] for name in wanted), PATIENCE_S, poll_s=0.2):
            raise TimeoutError(f"{[name for name in wanted if count(name) < wanted[name]]} stand still")

    async def run_undisturbed(self, name: str) -> None:
        """Sends the frames once more, to a stream like the lossless ones, for the events that those should have had."""
        counts = {each: len(self.history.of(each)) for each in self.history.lossless}
        count = max(counts.values())

        async def send() -> None:
            async with self._cluster.publish(name) as stream:
                for seq in range(count):
                    await stream.send(self.image(name, seq), captured_at=self._footage_time(seq))

        async with self._cluster.subscribe(name) as results, asyncio.TaskGroup() as tasks:
            tasks.create_task(send())
            expected = occurrences([_seen(await asyncio.wait_for(anext(results), PATIENCE_S)) for _ in range(count)])
        await self._cluster.delete_stream(name, force=True)
        self.history.undisturbed = {each: [due for due in expected if due.seq < counts[each]] for each in counts}

    def workers(self) -> dict[str, str | None]:
        """Who last answered each stream."""
        return {
            stream: next((each.result.worker for each in reversed(arrivals) if each.result.worker), None)
            for stream, arrivals in self.arrivals.items()
        }

    async def _film(self, name: str, options: Mapping[str, Any], phase: float) -> None:
        async with self._cluster.publish(name, **options) as stream:
            if stream.delivery == "lossless":
                self.history.lossless.add(name)
            due_s = time.monotonic() + phase * self._period_s
            for seq in itertools.count():
                await asyncio.sleep(due_s - time.monotonic())
                is_last = self._stopping  # Any repeat of an earlier frame comes before this one's outcome.
                frame, serial = FrameId(name, stream.run, seq), next(self._serials)
                self.history.offered[frame], self._sent_s[frame] = ("ok", serial), time.monotonic()
                captured_at = self._footage_time(seq) if stream.delivery == "lossless" else None
                await stream.send(self.image(name, seq), {"serial": serial}, captured_at=captured_at)
                self.history.accepted.add(frame)
                if is_last:
                    return
                due_s = max(due_s + (1 / self.fps[name] if name in self.fps else self._period_s), time.monotonic())

    def image(self, stream: str, seq: int) -> bytes:
        return self._images[seq % len(self._images)]

    def _footage_time(self, seq: int) -> float:
        return self._start + seq * self._period_s

    async def _read(self, results: AsyncIterator[Result], streams: Mapping[str, object]) -> None:
        async for result in results:
            if result.stream in streams:
                self.history.seen.append(seen := _seen(result))
                self.arrivals[result.stream].append(Arrival(result, self._sent_s.get(seen.name, 0.0), time.monotonic()))


def _seen(result: Result) -> SeenResult:
    name = FrameId(result.stream, result.run, result.seq)
    return SeenResult(name, result.status, result.meta.get("serial"), events=tuple(result.events))


class Mover:
    """Proposes moves as the migrator would. The migrator then drives them like its own."""

    def __init__(self, nats_url: str) -> None:
        self._control = NatsControlPlane(nats_url)
        self.store = Store(self._control)

    async def __aenter__(self) -> "Mover":
        await self._control.connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._control.close()

    async def reserve(self, stream: str, target: str) -> None:
        async with asyncio.timeout(PATIENCE_S):
            while True:
                await self.store.refresh()
                records = self.store.records
                assignment = records.assignment(stream)
                if target in (assignment.worker, assignment.move and assignment.move.target):
                    return
                move = Move(source=assignment.worker or "", target=target, reason="asked for", at=time.time())
                await self._control.publish(
                    SCHEDULERS, encode(ProposeMove(stream=stream, epoch=records.epoch(stream), move=move))
                )
                await asyncio.sleep(0.02)

    async def settled(self, stream: str) -> str | None:
        """The stream's worker, once no move is under way."""
        async with asyncio.timeout(PATIENCE_S):
            while True:
                await self.store.refresh()
                if not (assignment := self.store.records.assignment(stream)).move:
                    return assignment.worker
                await asyncio.sleep(0.05)

    async def move(self, stream: str, target: str) -> None:
        async with asyncio.timeout(PATIENCE_S):
            while await self.settled(stream) != target:
                await self.reserve(stream, target)
