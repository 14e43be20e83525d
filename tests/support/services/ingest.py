"""One ingest service and one stream. The test stands in for the gateway, the scheduler and the worker."""

import asyncio
import contextlib

from dualplane.ingest.jobs import FileServer
from dualplane.ingest.service import Ingest
from dualplane.ingest.spooling import SpoolSettings
from dualplane.runtime.control.store import Store
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.runtime.memory.data import MemoryBroker, MemoryDataPlane
from dualplane.schemas.control.messages import AssignmentUpdate, StreamAssignment
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.records.cluster import ModelRecord, StreamRecord
from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.site.spec import StreamSpec
from dualplane.schemas.wire.batches import unpack_frames
from dualplane.schemas.wire.frames import Frame
from dualplane.schemas.wire.queues import frame_queue
from tests.support.waiting import eventually

STREAM = "default/door"
MODEL = ModelRecord(name="m", source="m.onnx", sha256="0" * 64, options=ModelOptions())


class CuttableControl(MemoryControlPlane):
    cut = False

    @property
    def connected(self):
        return not self.cut


class CuttableData(MemoryDataPlane):
    cut = False

    async def round_trip(self):
        await super().round_trip()
        if self.cut:
            raise Unavailable("the broker is out of reach")


class IngestHarness:
    def __init__(self, folder):
        self.folder = folder
        self.nats, self.broker = MemoryNats(), MemoryBroker()
        self.received = []
        self.ingest = None
        self.spool = SpoolSettings(folder / "spool", 2**30)
        self._options, self._queues = {"model": "m"}, set()
        self._store = Store(CuttableControl(self.nats))

    @property
    def frames(self):
        """Without repeats, each of which must be the frame that it repeats."""
        firsts = {}
        for frame in self.received:
            first = firsts.setdefault((frame.run, frame.seq), frame)
            assert frame.meta == first.meta
            assert frame.captured_at == first.captured_at or self._spec.delivery == "live"
        return list(firsts.values())

    @property
    def report(self):
        return self.ingest.heartbeat().streams[0]

    async def set(self, **options):
        self._options |= {key: str(value) if key == "source" else value for key, value in options.items()}
        spec = self._spec = StreamSpec(**self._options)
        if (queue := frame_queue(STREAM, spec.delivery)) not in self._queues:
            self._queues.add(queue)
            await self.broker.add_tenant("default")
            await self.broker.declare(queue)
            await self._consume(queue)
        await self._store.put(StreamRecord(name=STREAM, spec=spec))
        if self.ingest:
            self._order()

    async def delete(self):
        await self._store.delete(StreamRecord, STREAM)
        for queue in self._queues:
            await self.broker.delete(queue)

    async def start(self, *, ordered=True, cut=False):
        if self.ingest is None:
            self.control, self.data = CuttableControl(self.nats), CuttableData(self.broker)
            self.data.cut = cut
            self.ingest = Ingest("ingest", self.control, {"one": self.data}, FileServer(), spool=self.spool)
            self._running = asyncio.create_task(self.ingest.run())
            if ordered:
                self._order()
                await eventually(lambda: self.ingest.heartbeat().streams)

    async def stop(self):
        await self.ingest.leave()
        await self.kill()

    async def kill(self):
        self.control.cut = self.data.cut = True
        await self.data.close()
        self._running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._running
        self.ingest = None

    async def more(self, count):
        wanted = len(self.frames) + count
        await eventually(lambda: len(self.frames) >= wanted)

    async def finished(self):
        await eventually(lambda: self.report.state == "finished")

    async def aclose(self):
        if self.ingest:
            await self.stop()

    def _order(self):
        assignment = StreamAssignment(
            stream=STREAM, epoch=self._store.records.epoch(STREAM), spec=self._spec, models={MODEL.name: MODEL}
        )
        self.ingest.tell(AssignmentUpdate(start=[assignment]))

    async def _consume(self, queue):
        def receive(delivered):
            if isinstance(frames := unpack_frames(delivered.body), list):
                self.received += [Frame(**dict(header) | {"image": image}) for header, image in frames]
            self.broker.find(queue).ack(consumer, delivered.tag)

        consumer = await MemoryDataPlane(self.broker).consume(queue, receive)
