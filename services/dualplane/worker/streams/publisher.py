"""Publishes finished frames' outcomes, and only then acknowledges the frames."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field

from dualplane.policy.streams.audiences import Audience
from dualplane.runtime.data.plane import DataPlane, Full
from dualplane.runtime.service.timing import backoff
from dualplane.schemas.codec import encode
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.names import events_key, routing_key
from dualplane.schemas.site.spec import Delivery
from dualplane.schemas.wire.results import Gap, Result, ResultBatch
from dualplane.worker.streams.active_stream import PendingDelivery
from dualplane.worker.streams.checkpointer import Checkpointer
from dualplane.worker.streams.reorder_buffer import ReorderBuffer

log = logging.getLogger(__name__)

_SLOTS_PER_MESSAGE = 128
_MOST_PAUSE_S = 2.0

Load = dict[ReorderBuffer, list[PendingDelivery]]


@dataclass
class _Refusal:
    """One of an audience's subscriptions is full."""

    pauses: Iterator[float] = field(default_factory=lambda: backoff(most_s=_MOST_PAUSE_S))
    pause: asyncio.TimerHandle | None = None
    full: set[str] = field(default_factory=set)
    """The queues that a lossless stream waits for, once they are known."""


class ResultPublisher:
    """One for each broker, tenant and kind of delivery.

    Streams share a message only if they have the same audience, so a subscription stores and holds back no other.
    An audience has one message unconfirmed at a time, which keeps each stream's order through a retry.
    What finishes meanwhile goes into the next.
    """

    def __init__(
        self, plane: DataPlane, tenant: str, delivery: Delivery, audience_of: Callable[[str], Audience]
    ) -> None:
        self.trouble: str | None = None
        self.plane = plane
        self._tenant = tenant
        self._lossless = delivery == "lossless"
        self._audience_of = audience_of
        self._ready: dict[ReorderBuffer, Checkpointer] = {}
        self._refusals: dict[Audience, _Refusal] = {}
        self._news = asyncio.Event()

    def offer(self, flow: ReorderBuffer, checkpointer: Checkpointer) -> None:
        if flow.finished() or flow.progress.refused:
            self._ready.setdefault(flow, checkpointer)
            self._news.set()
        checkpointer.look()

    async def run(self) -> None:
        pauses = backoff(most_s=_MOST_PAUSE_S)
        while True:
            await self._news.wait()
            self._news.clear()
            while loads := self._collect():
                sending = [self._send(audience, load) for audience, load in loads.items()]
                errors = await asyncio.gather(*sending) if sending[1:] else [await sending[0]]
                if error := next(filter(None, errors), None):
                    self._complain(str(error))
                    await asyncio.sleep(next(pauses))
                else:
                    self.trouble, pauses = None, backoff(most_s=_MOST_PAUSE_S)
            self.trouble = None

    def _collect(self) -> dict[Audience, Load]:
        loads: dict[Audience, Load] = {}
        sizes: dict[Audience, int] = {}
        for flow, checkpointer in list(self._ready.items()):
            # Without the lease the frames are the next owner's, who will answer them.
            if checkpointer.consumer.lost.is_set() or not ((slots := flow.finished()) or flow.progress.refused):
                del self._ready[flow]
                continue
            audience = self._audience_of(flow.stream)
            size = sizes.setdefault(audience, 0)
            if (refusal := self._refusals.get(audience)) and refusal.pause and (self._lossless or not slots):
                flow.held_back = self._lossless
            elif size < _SLOTS_PER_MESSAGE:
                loads.setdefault(audience, {})[flow] = slots
                sizes[audience] += len(slots)
            checkpointer.look()
        self._refusals = {audience: each for audience, each in self._refusals.items() if audience in sizes}
        return loads

    async def _send(self, audience: Audience, load: Load) -> DualplaneError | None:
        try:
            is_taken = await (self._send_lossless if self._lossless else self._send_live)(audience, load)
        except DualplaneError as error:
            return error
        if is_taken:
            self._refusals.pop(audience, None)
            for flow in load:
                flow.held_back = False
                flow.progress.note_told()
        else:
            self._pause(audience)
        if is_taken or not self._lossless:
            await self._acknowledge(load)  # Last: a crash above repeats a frame instead of losing it.
        return None

    async def _send_lossless(self, audience: Audience, load: Load) -> bool:
        refusal = self._refusals.get(audience)
        try:
            if refusal and audience.queues:  # Or each try would leave a copy in every other subscription.
                refusal.full = await self._offer(refusal.full or audience.queues, [])
                if refusal.full:
                    return False
            elif refusal:
                await self._publish_to(list(load), [])
            await self._publish(load)
        except Full:
            return False
        return True

    async def _send_live(self, audience: Audience, load: Load) -> bool:
        outcomes = {flow: [each for slot in slots for each in slot.outcomes] for flow, slots in load.items()}
        if audience.queues is not None and not any(outcomes.values()):
            return not await self._tell_gaps(audience.queues, load, full=set())
        try:
            await self._publish(load)
        except Full:
            full = None
            if audience.queues is not None:  # The broker does not say which refused.
                full = await self._tell_gaps(audience.queues, load, full=await self._offer(audience.queues, []))
            for flow in load:
                flow.progress.refuse(outcomes[flow], full)
            return False
        return True

    async def _tell_gaps(self, queues: Set[str], load: Load, *, full: set[str]) -> set[str]:
        """To only the queues that they concern, which they then name no more. Returns all that are full."""
        gaps = [gap for flow in load for gap in flow.progress.refused.values()]
        full = full | await self._offer({queue for gap in gaps for queue in gap.queues or queues} - full, [*gaps])
        for flow in load:
            flow.progress.note_told(but=full)
        return full

    async def _offer(self, queues: Set[str], outcomes: list[Result | Gap]) -> set[str]:
        body = encode(ResultBatch(outcomes=outcomes))
        return await self.plane.offer(self._tenant, sorted(queues), body) if queues else set()

    async def _publish(self, load: Load) -> None:
        outcomes: list[Result | Gap] = []
        for flow, slots in load.items():
            outcomes += [*flow.progress.refused.values(), *(outcome for slot in slots for outcome in slot.outcomes)]
        if streams := {outcome.stream for outcome in outcomes}:
            await self._publish_to([flow for flow in load if flow.stream in streams], outcomes)

    async def _publish_to(self, flows: Sequence[ReorderBuffer], outcomes: list[Result | Gap]) -> None:
        eventful = dict.fromkeys(each.stream for each in outcomes if isinstance(each, Result) and each.events)
        keys = [routing_key(flow.stream) for flow in flows] + [events_key(routing_key(each)) for each in eventful]
        body = encode(ResultBatch(outcomes=outcomes))
        await self.plane.publish(self._tenant, keys, body, persistent=self._lossless or bool(eventful))

    async def _acknowledge(self, load: Load) -> None:
        for flow, slots in load.items():
            checkpointer = self._ready.pop(flow)
            if slots and (tag := slots[-1].tag) is not None:
                await checkpointer.consumer.ack(tag)
            flow.forget(len(slots))
            self.offer(flow, checkpointer)  # To the back of the line.

    def _pause(self, audience: Audience) -> None:
        if audience not in self._refusals:
            log.warning("a durable subscription of tenant %s is full", self._tenant, extra={"tenant": self._tenant})
        refusal = self._refusals.setdefault(audience, _Refusal())

        def resume() -> None:
            refusal.pause = None
            self._news.set()

        refusal.pause = refusal.pause or asyncio.get_running_loop().call_later(next(refusal.pauses), resume)

    def _complain(self, trouble: str) -> None:
        if trouble != self.trouble:
            log.warning("results of tenant %s are waiting: %s", self._tenant, trouble, extra={"tenant": self._tenant})
        self.trouble = trouble
