"""The simulated site's users: cameras and one durable subscriber, on the SDK's own producer and subscriber."""

import asyncio
import contextlib
import itertools

from dualplane.runtime.producer import Producer
from dualplane.runtime.runs import DirectRegistrar
from dualplane.runtime.subscriber import Subscriber
from dualplane.schemas.api import Feed
from dualplane.schemas.errors import Refused, Unavailable
from dualplane.schemas.queues import Queue, durable_queue, frame_queue
from dualplane.schemas.records import StreamRecord
from dualplane.simulator.checker import History, Name, Seen
from dualplane.simulator.engine import BROKEN, DEADLY
from dualplane.simulator.site import Process

RESULTS = durable_queue("default/all", "default/*")

_ODDS_OF_BROKEN = 0.02


class Camera:
    def __init__(self, stream: StreamRecord, history: History) -> None:
        self.stream = stream.name
        self.queue = frame_queue(stream.name, stream.spec.delivery)
        self.stopping = False
        self.stopped = False
        self.deadly_next = False
        self._period_s = 1 / (stream.spec.fps or 1)
        self._history = history
        self._runs = itertools.count()

    async def run(self, process: Process) -> None:
        registrar = DirectRegistrar(self.stream, self.queue, process.planes, lambda: f"run-{next(self._runs)}")
        producer = Producer(self.stream, self.queue, process.planes, registrar)
        while not producer.run:
            with contextlib.suppress(Refused, Unavailable):
                await producer.open()
        if not self.queue.lossless:
            self._history.abandoned.add((self.stream, producer.run))  # Until it is closed in good order.
        while not self.stopping or not producer.sent:
            await self._send(producer, process)
            await asyncio.sleep(self._period_s * process.site.chance.uniform(0.5, 1.5))
        await producer.aclose()
        self._history.abandoned.discard((self.stream, producer.run))
        self.stopped = True

    async def _send(self, producer: Producer, process: Process) -> None:
        name = Name(self.stream, producer.run, producer.sent)
        image, expected = b"%d" % name.seq, ("ok", float(name.seq))
        if self.deadly_next:
            self.deadly_next = False
            self._history.offered[name], image = ("failed", None), DEADLY
        elif process.site.chance.random() < _ODDS_OF_BROKEN:
            self._history.offered[name], image = ("bad_frame", None), BROKEN
        else:
            self._history.offered[name] = expected
        await producer.send(image)
        self._history.accepted.add(name)


class Reader:
    def __init__(self, history: History) -> None:
        self.ready = asyncio.Event()
        self._history = history

    async def run(self, process: Process) -> None:
        async def relocate(queue: Queue) -> Queue:
            return queue

        subscriber = Subscriber("default/*", [Feed(queue=RESULTS)], process.planes, relocate)
        await subscriber.open()
        self.ready.set()
        async for result in subscriber:
            name, found = Name(result.stream, result.run, result.seq), result.detections
            track_ids = tuple(each.track_id for each in found if each.track_id is not None)
            self._history.seen.append(Seen(name, result.status, found[0].box[0] if found else None, track_ids))
