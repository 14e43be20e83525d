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
from dualplane.worker.streams.active_stream import ActiveStream, PendingDelivery
from dualplane.worker.streams.checkpointer import Checkpointer
from dualplane.worker.streams.result_queue import MOST_EMBEDDING_VALUES, ResultQueue

log = logging.getLogger(__name__)

_DELIVERIES_PER_MESSAGE = 128
_VALUES_PER_DELIVERY = MOST_EMBEDDING_VALUES // _DELIVERIES_PER_MESSAGE
_MOST_PAUSE_S = 2.0

_Message = dict[ResultQueue, list[PendingDelivery]]


@dataclass
class _Refusal:
    """One of an audience's subscriptions is full."""

    pauses: Iterator[float] = field(default_factory=lambda: backoff(max_s=_MOST_PAUSE_S))
    pause: asyncio.TimerHandle | None = None
    full: set[str] = field(default_factory=set)
    """The queues that a lossless stream waits for, once they are known."""


class ResultPublisher:
    """Publishes the results of one tenant's streams, on one broker and for one kind of delivery.

    Streams share a message only if they have the same audience, so a subscription stores and holds back no other.
    An audience has one message unconfirmed at a time, which keeps each stream's order through a retry.
    What finishes meanwhile goes into the next.
    """

    def __init__(
        self,
        plane: DataPlane,
        tenant: str,
        delivery: Delivery,
        audience_of: Callable[[str], Audience],
        on_published: Callable[[ActiveStream, list[Result | Gap]], None],
    ) -> None:
        self.trouble: str | None = None
        self.plane = plane
        self._tenant = tenant
        self._lossless = delivery == "lossless"
        self._audience_of = audience_of
        self._on_published = on_published
        self._ready: dict[ResultQueue, Checkpointer] = {}
        self._refusals: dict[Audience, _Refusal] = {}
        self._wakeup = asyncio.Event()

    def offer(self, results: ResultQueue, checkpointer: Checkpointer) -> None:
        if results.has_publishable or results.refused:
            self._ready.setdefault(results, checkpointer)
            self._wakeup.set()
        checkpointer.check()

    async def run(self) -> None:
        pauses = backoff(max_s=_MOST_PAUSE_S)
        while True:
            await self._wakeup.wait()
            self._wakeup.clear()
            while messages := self._collect():
                sending = [self._send(audience, message) for audience, message in messages.items()]
                errors = await asyncio.gather(*sending) if sending[1:] else [await sending[0]]
                if error := next(filter(None, errors), None):
                    self._report(str(error))
                    await asyncio.sleep(next(pauses))
                else:
                    self.trouble, pauses = None, backoff(max_s=_MOST_PAUSE_S)
            self.trouble = None

    def _collect(self) -> dict[Audience, _Message]:
        messages: dict[Audience, _Message] = {}
        sizes: dict[Audience, int] = {}
        for results, checkpointer in list(self._ready.items()):
            # Without the lease the frames are the next owner's, who will answer them.
            if checkpointer.consumer.lost.is_set() or not ((deliveries := results.publishable()) or results.refused):
                del self._ready[results]
                continue
            audience = self._audience_of(results.stream.name)
            size = sizes.setdefault(audience, 0)
            if (refusal := self._refusals.get(audience)) and refusal.pause and (self._lossless or not deliveries):
                results.is_blocked = self._lossless
            elif size < _DELIVERIES_PER_MESSAGE:
                messages.setdefault(audience, {})[results] = deliveries
                sizes[audience] += len(deliveries) + results.embedding_values // _VALUES_PER_DELIVERY
            checkpointer.check()
        self._refusals = {audience: each for audience, each in self._refusals.items() if audience in sizes}
        return messages

    async def _send(self, audience: Audience, message: _Message) -> DualplaneError | None:
        try:
            is_taken = await (self._send_lossless if self._lossless else self._send_live)(audience, message)
        except DualplaneError as error:
            return error
        if is_taken:
            self._refusals.pop(audience, None)
            for results in message:
                results.is_blocked = False
                results.note_gaps_sent()
        else:
            self._pause(audience)
        if is_taken or not self._lossless:
            await self._acknowledge(message)  # Last: a crash above repeats a frame instead of losing it.
        return None

    async def _send_lossless(self, audience: Audience, message: _Message) -> bool:
        refusal = self._refusals.get(audience)
        try:
            if refusal and audience.queues:  # Or each try would leave a copy in every other subscription.
                refusal.full = await self._offer(refusal.full or audience.queues, [])
                if refusal.full:
                    return False
            elif refusal:
                await self._publish_to([each.stream.name for each in message], [])
            await self._publish(message)
        except Full:
            return False
        return True

    async def _send_live(self, audience: Audience, message: _Message) -> bool:
        outcomes = {results: _outcomes(deliveries) for results, deliveries in message.items()}
        if audience.queues is not None and not any(outcomes.values()):
            return not await self._send_gaps(audience.queues, message, full=set())
        try:
            await self._publish(message)
        except Full:
            full = None
            if audience.queues is not None:  # The broker does not say which refused.
                full = await self._send_gaps(audience.queues, message, full=await self._offer(audience.queues, []))
            for results in message:
                results.refuse(outcomes[results], full)
            return False
        return True

    async def _send_gaps(self, queues: Set[str], message: _Message, *, full: set[str]) -> set[str]:
        """To only the queues that they concern, which they then name no more. Returns all that are full."""
        gaps = [gap for results in message for gap in results.refused.values()]
        full = full | await self._offer({queue for gap in gaps for queue in gap.queues or queues} - full, [*gaps])
        for results in message:
            results.note_gaps_sent(but=full)
        return full

    async def _offer(self, queues: Set[str], outcomes: list[Result | Gap]) -> set[str]:
        body = encode(ResultBatch(outcomes=outcomes))
        return await self.plane.offer(self._tenant, sorted(queues), body) if queues else set()

    async def _publish(self, message: _Message) -> None:
        outcomes: list[Result | Gap] = []
        for results, deliveries in message.items():
            outcomes += [*results.refused.values(), *_outcomes(deliveries)]
        if streams := {outcome.stream for outcome in outcomes}:
            await self._publish_to([each.stream.name for each in message if each.stream.name in streams], outcomes)

    async def _publish_to(self, streams: Sequence[str], outcomes: list[Result | Gap]) -> None:
        results = (each for each in outcomes if isinstance(each, Result))
        eventful = dict.fromkeys(each.stream for each in results if each.events or each.muted)
        keys = [routing_key(each) for each in streams] + [events_key(routing_key(each)) for each in eventful]
        body = encode(ResultBatch(outcomes=outcomes))
        await self.plane.publish(self._tenant, keys, body, persistent=self._lossless or bool(eventful))

    async def _acknowledge(self, message: _Message) -> None:
        for results, deliveries in message.items():
            checkpointer = self._ready.pop(results)
            if (tag := next((each.tag for each in reversed(deliveries) if each.ends_message), None)) is not None:
                await checkpointer.consumer.ack(tag)
            results.note_published(len(deliveries))
            self.offer(results, checkpointer)  # To the back of the line.
            self._on_published(results.stream, _outcomes(deliveries))

    def _pause(self, audience: Audience) -> None:
        if audience not in self._refusals:
            log.warning("a durable subscription of tenant %s is full", self._tenant, extra={"tenant": self._tenant})
        refusal = self._refusals.setdefault(audience, _Refusal())

        def resume() -> None:
            refusal.pause = None
            self._wakeup.set()

        refusal.pause = refusal.pause or asyncio.get_running_loop().call_later(next(refusal.pauses), resume)

    def _report(self, trouble: str) -> None:
        if trouble != self.trouble:
            log.warning("results of tenant %s are waiting: %s", self._tenant, trouble, extra={"tenant": self._tenant})
        self.trouble = trouble


def _outcomes(deliveries: Sequence[PendingDelivery]) -> list[Result | Gap]:
    return [outcome for delivery in deliveries for outcome in delivery.outcomes]
