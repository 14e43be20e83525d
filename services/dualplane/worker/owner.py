"""Owns one stream: takes its lease once the model is warm, takes it again when it is lost, and lets it go whole."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from dualplane.runtime.data import Consumer, DataPlane, Delivered, Locked
from dualplane.runtime.timing import now_s, wait_for_any, wait_until
from dualplane.schemas.codec import Malformed
from dualplane.schemas.control import Duty, StreamReport
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.queues import frame_queue
from dualplane.worker.flow import Flow, Tally
from dualplane.worker.pipeline import Pipeline
from dualplane.worker.rates import RateMeter
from dualplane.worker.shelf import Shelf

log = logging.getLogger(__name__)

_RETRY_S = 0.2
_FINISH_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class Workshop:
    """What a worker's owners share."""

    plane: DataPlane
    shelf: Shelf
    pipeline: Pipeline
    on_news: Callable[[], None]
    on_malformed: Callable[[Malformed], None]


class Owner:
    def __init__(self, duty: Duty, shop: Workshop) -> None:
        self.duty = duty
        self.model = shop.shelf.get(duty.model)
        """The model that the duty names. The stream runs on its former one until this is warm."""
        self.stopping = False
        self._shop = shop
        self._flow: Flow | None = None
        self._trouble: str | None = None
        self._changed = asyncio.Event()
        self.tally = Tally()
        self._fps = RateMeter()
        self._bytes_per_s = RateMeter()

    @property
    def held(self) -> int:
        return self._flow.held if self._flow else 0

    def update(self, duty: Duty) -> None:
        self.duty, self.model, self.stopping = duty, self._shop.shelf.get(duty.model), False
        self._changed.set()

    def stop(self) -> None:
        self.stopping = True
        self._changed.set()

    async def run(self) -> None:
        while not self.stopping:
            self._changed.clear()
            if not self.model.ready.is_set():
                await wait_for_any(self.model.ready, self._changed)
                continue
            try:
                flow, consumer = await self._claim()
            except DualplaneError as error:
                self._complain("another worker still holds it" if isinstance(error, Locked) else str(error))
                await wait_for_any(self._changed, timeout_s=_RETRY_S)
                continue
            self._flow, self._trouble = flow, None
            self._shop.on_news()
            try:
                await self._serve(flow, consumer)
            finally:
                self._flow = None
                self._shop.pipeline.detach(flow)
                await consumer.close()

    def report(self) -> StreamReport:
        route = self._flow and self._shop.pipeline.routes.get(self._flow)
        reason = self._trouble or (route and route.outbox.trouble) or self.model.reason
        return StreamReport(
            stream=self.duty.stream,
            epoch=self.duty.epoch,
            state="running" if self._flow else "failed" if self.model.failed else "starting",
            reason=reason,
            fps=self._fps.read(self.tally.frames, now_s()),
            bytes_per_s=self._bytes_per_s.read(self.tally.bytes, now_s()),
            held=self.held,
            outcomes=self.tally.outcomes,
        )

    async def _claim(self) -> tuple[Flow, Consumer]:
        shop, duty, model = self._shop, self.duty, self.model
        queue = frame_queue(duty.stream, duty.spec.delivery)
        backlog = await shop.plane.backlog(queue)
        flow = Flow(duty.stream, duty.spec, self.tally, backlog=backlog, wall_offset_s=now_s() - time.time())

        def receive(delivered: Delivered) -> None:
            if error := flow.accept(delivered, now_s()):
                shop.on_malformed(error)
            shop.pipeline.wake(flow)

        consumer = await shop.plane.consume(queue, receive)
        shop.pipeline.attach(flow, model, consumer)
        return flow, consumer

    async def _serve(self, flow: Flow, consumer: Consumer) -> None:
        while not self.stopping and self.duty.spec.delivery == flow.spec.delivery:
            self._changed.clear()
            if consumer.lost.is_set():
                self._complain("its connection to the broker was lost")
                return
            if self.model.ready.is_set():
                flow.spec = self.duty.spec
                self._shop.pipeline.attach(flow, self.model, consumer)
                await wait_for_any(consumer.lost, self._changed)
            else:
                await wait_for_any(consumer.lost, self._changed, self.model.ready)
        flow.seal()
        await wait_until(lambda: not flow.held or consumer.lost.is_set(), _FINISH_TIMEOUT_S, poll_s=0.002)

    def _complain(self, trouble: str) -> None:
        if trouble != self._trouble:
            log.warning("%s is not running: %s", self.duty.stream, trouble, extra={"stream": self.duty.stream})
        self._trouble = trouble
