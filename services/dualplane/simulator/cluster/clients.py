"""The simulated site's users: cameras and the readers of one durable subscription, on the SDK's own code."""

import asyncio
import contextlib
import itertools

from dualplane.runtime.delivery.producer import DirectRunManager, OutgoingFrame, Producer
from dualplane.runtime.delivery.subscriber import Subscriber
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api.bodies import Feed
from dualplane.schemas.errors import DualplaneError, Refused, Unavailable
from dualplane.schemas.records.cluster import StreamRecord
from dualplane.schemas.wire.queues import Queue, durable_queue, frame_queue
from dualplane.schemas.wire.results import OFFLINE, RECOVERED, Result
from dualplane.simulator.cluster.checker import FrameId, History, SeenResult
from dualplane.simulator.cluster.engine import BROKEN, DEADLY, image_of
from dualplane.simulator.cluster.site import Process

RESULTS = durable_queue("default/all", "default/*")

_ODDS_OF_BROKEN = 0.02
_ODDS_OF_HOLDING = 0.25
"""That a frame waits to share a message with the next."""
_RETRY_S = 0.2
_HANDLING_S = (0.0, 0.0, 0.02)


class SimulatedCamera:
    """A producer that sends frames at its rate, now and then a broken one, and notes each in the history."""

    def __init__(self, stream: StreamRecord, history: History, frame_bytes: int = 0) -> None:
        self.stream = stream.name
        self.queue = frame_queue(stream.name, stream.spec.delivery)
        self.stopping = False
        self.stopped = False
        self.poison_next = False
        self._period_s = 1 / (stream.spec.fps or 1)
        self._history = history
        self._frame_bytes = frame_bytes
        self._runs = itertools.count()

    async def run(self, process: Process) -> None:
        run_manager = DirectRunManager(self.stream, self.queue, process.planes, lambda: f"run-{next(self._runs)}")
        producer = Producer(self.stream, self.queue, process.planes, run_manager)
        while not producer.run:
            try:
                await producer.open()
            except (Refused, Unavailable):
                await asyncio.sleep(_RETRY_S)
        if not self.queue.lossless:
            self._history.abandoned.add((self.stream, producer.run))  # Until it is closed in good order.
        rng, batch = process.site.rng, list[OutgoingFrame]()
        while not self.stopping or not producer.sent or batch:
            batch.append(self._sample(FrameId(self.stream, producer.run, producer.sent + len(batch)), process))
            if rng.random() >= _ODDS_OF_HOLDING:
                seqs, held, batch = range(producer.sent, producer.sent + len(batch)), batch, []
                await producer.send_many(held)
                self._history.accepted.update(FrameId(self.stream, producer.run, seq) for seq in seqs)
            await asyncio.sleep(self._period_s * rng.uniform(0.5, 1.5))
        await producer.aclose()
        self._history.abandoned.discard((self.stream, producer.run))
        self.stopped = True

    def _sample(self, name: FrameId, process: Process) -> OutgoingFrame:
        if self.poison_next:
            self.poison_next = False
            self._history.offered[name], image = ("failed", None), DEADLY
        elif process.site.rng.random() < _ODDS_OF_BROKEN:
            self._history.offered[name], image = ("bad_frame", None), BROKEN
        else:
            self._history.offered[name], image = ("ok", name.seq), image_of(name.seq, self._frame_bytes)
        return OutgoingFrame(image, captured_at=wall_s())


class SimulatedReader:
    """An application that stores what it reads. After a crash it knows a repeat by its name, as the SDK's docs say."""

    def __init__(self, history: History) -> None:
        self.ready = asyncio.Event()
        self._history = history

    async def run(self, process: Process) -> None:
        stored = {each.name: each for each in (*self._history.seen, *self._history.closings)}
        self._history.readers.append(len(self._history.seen))
        handling_s = process.site.rng.choice(_HANDLING_S)
        async for result in await self._subscribe(process):
            seen, before = _seen(result), stored.pop(FrameId(result.stream, result.run, result.seq), None)
            for picture in (event.picture for event in result.events if event.picture):
                image = process.site.pictures.get(picture)
                self._history.pictures.setdefault(picture, None if image is None else int(image))
            if result.status == RECOVERED:
                name = seen.name._replace(run=result.run.removesuffix(f"-{RECOVERED}"))
                self._history.recovered[name] = self._history.recovered.get(name, ()) + seen.events
            elif before is None or (seen.events and seen.events != before.events):
                (self._history.closings if result.status == OFFLINE else self._history.seen).append(seen)
            if handling_s:
                await asyncio.sleep(handling_s)

    async def _subscribe(self, process: Process) -> Subscriber:
        async def relocate(queue: Queue) -> Queue:
            return queue

        while True:
            subscriber = Subscriber("default/*", [Feed(queue=RESULTS)], process.planes, relocate)
            with contextlib.suppress(DualplaneError):
                await subscriber.open()
                self.ready.set()
                return subscriber
            await asyncio.sleep(_RETRY_S)


def _seen(result: Result) -> SeenResult:
    found = result.detections
    return SeenResult(
        FrameId(result.stream, result.run, result.seq),
        result.status,
        int(found[0].box[1]) if found else None,
        tuple(each.track_id for each in found if each.track_id is not None),
        tuple(result.events),
        result.captured_at,
        result.leg,
    )
