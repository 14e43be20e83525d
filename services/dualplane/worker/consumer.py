"""Owns one stream on one broker: takes its lease once the model is warm and when it is lost, and lets it go whole."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial

from dualplane.runtime.data.plane import Consumer, DataPlane, Delivered, Locked
from dualplane.runtime.service.timing import backoff, first_to_end, now_s, wait_for_any, wait_until, wall_s
from dualplane.schemas.codec import Malformed
from dualplane.schemas.control.heartbeat import StreamReport, StreamState
from dualplane.schemas.control.messages import StreamAssignment
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.names import tenant_of
from dualplane.schemas.wire.checkpoint import Checkpoint, Tracking, read_checkpoint
from dualplane.schemas.wire.queues import frame_queue
from dualplane.schemas.wire.reasons import HELD_BACK, LOSES_RESULTS
from dualplane.worker.models.registry import LoadedModel, ModelRegistry
from dualplane.worker.pipeline import Pipeline
from dualplane.worker.scheduling.rate_allocator import Ration
from dualplane.worker.streams.checkpointer import Checkpointer
from dualplane.worker.streams.reorder_buffer import ReorderBuffer
from dualplane.worker.telemetry.stream_stats import StreamStats

log = logging.getLogger(__name__)

_FINISH_TIMEOUT_S = 10.0
_MOST_PAUSE_S = 0.5
_STILL_HELD = "another worker still holds it; if this lasts, restart that worker, or else RabbitMQ"
_HANDS_OFF_S = 1.5
"""After a release, the target has this long to take the stream. Then the source tries to take it back."""


@dataclass(frozen=True)
class WorkerContext:
    """What a worker's owners on one broker share."""

    plane: DataPlane
    shelf: ModelRegistry
    pipeline: Pipeline
    on_news: Callable[[], None]
    on_malformed: Callable[[Malformed], None]
    on_released: Callable[[StreamAssignment], Awaitable[None]]
    on_saved: Callable[[str, Tracking], None]


class StreamConsumer:
    def __init__(self, assignment: StreamAssignment, shop: WorkerContext) -> None:
        self.tally = StreamStats(shop.pipeline.meter.spent[tenant_of(assignment.stream)])
        self._shop = shop
        self._take_on(assignment)
        self._flow: ReorderBuffer | None = None
        self._tracking = Tracking()
        """The latest that this worker knows to be saved, on any broker and for either kind of delivery."""
        self._has_saved = False
        self._has_held = False
        self._obstacle: DualplaneError | None = None
        self._changed = asyncio.Event()
        self._stopping = False
        self._releasing = False
        self._released_epoch = 0
        self._hands_off_until_s = 0.0
        self._pauses = backoff(0.1, _MOST_PAUSE_S)

    @property
    def held(self) -> int:
        return self._flow.held if self._flow else 0

    def update(self, assignment: StreamAssignment) -> None:
        self._take_on(assignment)
        self._stopping, self._hands_off_until_s = False, 0.0
        self._changed.set()

    def stop(self) -> None:
        self._stopping = True
        self._changed.set()

    def release(self, epoch: int) -> None:
        """Once for each move, however often it is asked."""
        if self._flow and self.assignment.moving_to and self._released_epoch < epoch == self.assignment.epoch:
            self._releasing, self._released_epoch = True, epoch
            self._changed.set()

    def hurry(self) -> None:
        """The lease has just been released."""
        self._pauses = backoff(0.002, _MOST_PAUSE_S)
        self._changed.set()

    def catch_up(self, tracking: Tracking) -> None:
        """A producer may change brokers at any time, and its objects stay the same."""
        if tracking.recency <= self._tracking.recency:
            return
        has_events, self._tracking = tracking.events != self._tracking.events, tracking
        if self._flow and self._flow.progress.catch_up(tracking) and has_events:
            self._flow.progress.is_stale = True
            self._shop.pipeline.offer(self._flow)

    async def run(self) -> None:
        while not self._stopping:
            self._changed.clear()
            if cold := self._cold:
                await wait_for_any(cold.ready, self._changed)
            elif now_s() < self._hands_off_until_s:
                await wait_for_any(self._changed, timeout_s=max(self._hands_off_until_s - now_s(), 0.001))
            elif claimed := await self._claim():
                await self._hold(*claimed)
            else:
                await wait_for_any(self._changed, timeout_s=next(self._pauses))

    def report(self, rations: Mapping[ReorderBuffer, Ration]) -> StreamReport:
        flow = self._flow
        ration = rations.get(flow) if flow else None
        if flow:  # Otherwise the rates stay as they were, since the frames have gone elsewhere and not away.
            self.tally.measure_rates(now_s())
        recent, spec = self.tally.recent, self.assignment.spec
        deadline_s = spec.deadline if spec.delivery == "live" else math.inf
        recent.sum_up(self.tally.outcomes, self.tally.reasons, deadline_s, now_s())
        return StreamReport(
            stream=self.assignment.stream,
            epoch=self.assignment.epoch,
            state=self._state(),
            reason=self._trouble() or (self._cold.reason if self._cold else None),
            fps=round(self.tally.fps, 2),
            bytes_per_s=round(self.tally.bytes_per_s),
            allowed_fps=round(ration.fps, 2) if ration else None,
            at_limit=ration is not None and ration.by_limit,
            stage_s={
                "decode": self.tally.placed_decode_s(spec.declared_fps),
                "classify": self.tally.second_stage_s if self.second else 0.0,
            },
            held=self.held,
            quiet_s=self.tally.quiet_s(now_s()),
            outcomes=self.tally.outcomes,
            reasons=self.tally.reasons or None,
            latency_ms=recent.latency_ms,
            losses=recent.losses,
        )

    def _take_on(self, assignment: StreamAssignment) -> None:
        """A stream that is running stays on its former models until these are warm."""
        self.assignment = assignment
        self.model = self._shop.shelf.get(assignment.models[assignment.spec.model])
        self.second = next((self._shop.shelf.get(assignment.models[name]) for name in assignment.spec.models[1:]), None)

    @property
    def _cold(self) -> LoadedModel | None:
        return next((model for model in (self.model, self.second) if model and not model.ready.is_set()), None)

    def _state(self) -> StreamState:
        if self._flow:
            return "running"
        if self._cold and self._cold.failed:
            return "failed"
        return "standby" if isinstance(self._obstacle, Locked) and not self._cold else "starting"

    def _trouble(self) -> str | None:
        if self._flow:
            route = self._shop.pipeline.routes[self._flow]
            if self._flow.held_back:
                return HELD_BACK
            losing = LOSES_RESULTS if self._flow.progress.refused else None
            return route.outbox.trouble or route.checkpointer.trouble or losing
        if isinstance(self._obstacle, Locked):
            return None if self.assignment.moving_to else _STILL_HELD
        return str(self._obstacle) if self._obstacle else None

    async def _claim(self) -> tuple[ReorderBuffer, Checkpointer] | None:
        shop, assignment, models = self._shop, self.assignment, (self.model, self.second)
        early: list[Delivered] = []  # The flow needs the last owner's checkpoint, which comes with the lease.
        flow: ReorderBuffer | None = None

        def receive(delivered: Delivered) -> None:
            if flow is None:
                early.append(delivered)
                return
            if error := flow.accept(delivered, now_s()):
                shop.on_malformed(error)
            shop.pipeline.wake(flow)

        try:
            consumer = await shop.plane.consume(frame_queue(assignment.stream, assignment.spec.delivery), receive)
        except DualplaneError as error:
            self._note_obstacle(error)
            return None
        saved = self._read_checkpoint(consumer)
        flow = ReorderBuffer(
            assignment.stream,
            assignment.spec,
            self.tally,
            saved,
            blameless=saved.released or self._has_held,
            backlog=0 if saved.released else consumer.backlog,
            wall_offset_s=now_s() - wall_s(),
        )
        flow.progress.catch_up(self._tracking)
        shop.on_saved(assignment.stream, saved.tracking)
        rates = (saved.fps, saved.bytes_per_s) if saved.released else (assignment.spec.declared_fps or 0.0, 0.0)
        self.tally.start_at(*rates, now_s())
        checkpointer = Checkpointer(flow, consumer, partial(self._note_saved, flow))
        shop.pipeline.attach(flow, *models, checkpointer, shop.plane)
        for delivered in early:
            receive(delivered)
        return flow, checkpointer

    async def _hold(self, flow: ReorderBuffer, checkpointer: Checkpointer) -> None:
        self._flow, self._obstacle, self._pauses = flow, None, backoff(0.1, _MOST_PAUSE_S)
        self._has_held = True
        self._shop.on_news()
        try:
            await first_to_end(self._serve_to_the_end(flow, checkpointer), checkpointer.run())
        finally:
            self._flow = None
            self._shop.pipeline.detach(flow)
            await checkpointer.consumer.close()
        if self._releasing:
            self._releasing, self._hands_off_until_s = False, now_s() + _HANDS_OFF_S
            await self._shop.on_released(self.assignment)
        self._shop.on_news()

    async def _serve_to_the_end(self, flow: ReorderBuffer, checkpointer: Checkpointer) -> None:
        await self._serve(flow, checkpointer)
        while not await self._finish(flow, checkpointer):
            self._releasing = False  # Better a move that is called off than one that shows.
            checkpointer.consumer.misplaced.clear()
            flow.unseal()
            self._shop.pipeline.wake(flow)
            await self._serve(flow, checkpointer)

    async def _serve(self, flow: ReorderBuffer, checkpointer: Checkpointer) -> None:
        consumer = checkpointer.consumer
        while not (self._stopping or self._releasing or consumer.lost.is_set() or consumer.misplaced.is_set()):
            self._changed.clear()
            if self.assignment.spec.delivery != flow.spec.delivery:
                return
            if cold := self._cold:
                await wait_for_any(consumer.lost, self._changed, cold.ready)
            else:
                flow.spec = self.assignment.spec
                self._shop.pipeline.attach(flow, self.model, self.second, checkpointer, self._shop.plane)
                await wait_for_any(consumer.lost, consumer.misplaced, self._changed)

    async def _finish(self, flow: ReorderBuffer, checkpointer: Checkpointer) -> bool:
        """Answers the frames that have started, and only then says how far it got. False if it should stay."""
        about, lost = {"stream": flow.stream}, checkpointer.consumer.lost

        def is_finished() -> bool:
            return flow.is_drained or (flow.held_back and flow.is_idle)  # What is held back goes in the checkpoint.

        flow.seal()
        await wait_until(lambda: is_finished() or lost.is_set(), _FINISH_TIMEOUT_S, poll_s=0.001)
        if lost.is_set():
            log.warning("%s lost its lease on the broker", flow.stream, extra=about)
        elif is_finished():
            await checkpointer.save(released=True)  # If that fails, the next owner goes on as after a crash.
        elif not self._stopping and self.assignment.spec.delivery == flow.spec.delivery:
            log.warning("%s stays here, since its results could not be published in time", flow.stream, extra=about)
            return False
        else:
            log.warning("%s is put down unfinished, and goes on from its last checkpoint", flow.stream, extra=about)
        return True

    def _read_checkpoint(self, consumer: Consumer) -> Checkpoint:
        if consumer.checkpoint:
            try:
                return read_checkpoint(consumer.checkpoint)
            except Malformed as error:
                self._shop.on_malformed(error)
        elif self._has_saved:  # The stream was deleted, which ended its visits, and has been made again.
            self._tracking = Tracking()
        return Checkpoint()

    def _note_saved(self, flow: ReorderBuffer, tracking: Tracking) -> None:
        self._has_saved = True
        self._shop.on_saved(flow.stream, tracking)
        self._shop.pipeline.offer(flow)

    def _note_obstacle(self, obstacle: DualplaneError) -> None:
        before, state = self._trouble(), self._state()
        self._obstacle = obstacle
        if (trouble := self._trouble()) and trouble != before:
            log.warning(
                "%s is not running: %s", self.assignment.stream, trouble, extra={"stream": self.assignment.stream}
            )
        if self._state() != state:
            self._shop.on_news()
