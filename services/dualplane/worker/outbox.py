"""Publishes finished frames' outcomes, and only then acknowledges the frames."""

import asyncio
import logging

from dualplane.runtime.data import Consumer, DataPlane, Full
from dualplane.runtime.timing import backoff
from dualplane.schemas.codec import encode
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.names import events_key, routing_key
from dualplane.schemas.results import Result, ResultBatch
from dualplane.schemas.site import Delivery
from dualplane.worker.flow import Flow
from dualplane.worker.job import Slot

log = logging.getLogger(__name__)

_SLOTS_PER_MESSAGE = 128


class Outbox:
    """One for each broker, tenant and kind of delivery, so that a full subscription holds back nothing else.

    One message is unconfirmed at a time, which keeps each stream's order through a retry.
    What finishes meanwhile goes into the next.
    """

    def __init__(self, plane: DataPlane, tenant: str, delivery: Delivery) -> None:
        self.trouble: str | None = None
        self.plane = plane
        self._tenant = tenant
        self._lossless = delivery == "lossless"
        self._ready: dict[Flow, Consumer] = {}
        self._news = asyncio.Event()

    def offer(self, flow: Flow, consumer: Consumer) -> None:
        if flow.has_finished:
            self._ready[flow] = consumer
            self._news.set()

    async def run(self) -> None:
        pauses = backoff(most_s=2.0)
        while True:
            await self._news.wait()
            self._news.clear()
            while load := self._collect():
                if await self._publish(load):
                    await self._acknowledge(load)  # Last: a crash above repeats a frame instead of losing it.
                    pauses = backoff(most_s=2.0)
                else:
                    await asyncio.sleep(next(pauses))
            self.trouble = None

    def _collect(self) -> dict[Flow, list[Slot]]:
        load: dict[Flow, list[Slot]] = {}
        slots = 0
        for flow, consumer in list(self._ready.items()):
            # Without the lease the frames are the next owner's, who will answer them.
            if consumer.lost.is_set() or not flow.has_finished:
                del self._ready[flow]
            elif slots < _SLOTS_PER_MESSAGE:
                load[flow] = flow.finished()
                slots += len(load[flow])
        return load

    async def _publish(self, load: dict[Flow, list[Slot]]) -> bool:
        outcomes = [outcome for slots in load.values() for slot in slots for outcome in slot.outcomes]
        if not outcomes:
            return True
        keys = [routing_key(stream) for stream in dict.fromkeys(outcome.stream for outcome in outcomes)]
        eventful = dict.fromkeys(each.stream for each in outcomes if isinstance(each, Result) and each.events)
        keys += [events_key(routing_key(stream)) for stream in eventful]
        body = encode(ResultBatch(outcomes=outcomes))
        try:
            await self.plane.publish(self._tenant, keys, body, persistent=self._lossless or bool(eventful))
        except Full:
            if self._lossless:
                self._complain("a durable subscription is full and holds it back; read or delete that")
            return not self._lossless
        except DualplaneError as error:
            self._complain(str(error))
            return False
        self.trouble = None
        return True

    async def _acknowledge(self, load: dict[Flow, list[Slot]]) -> None:
        for flow, slots in load.items():
            consumer = self._ready.pop(flow)
            await consumer.ack(slots[-1].tag)
            flow.forget(len(slots))
            self.offer(flow, consumer)  # To the back of the line.

    def _complain(self, trouble: str) -> None:
        if trouble != self.trouble:
            log.warning("results of tenant %s are waiting: %s", self._tenant, trouble, extra={"tenant": self._tenant})
        self.trouble = trouble
