"""Holds one stream's lease on one broker: takes it, takes it again when it is lost, and hands it over."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, tzinfo
from functools import partial

from dualplane.runtime.data.plane import Consumer, DataPlane, Delivered, Locked
from dualplane.runtime.service.timing import backoff, first_to_end, now_s, wait_for_any, wait_until, wall_s
from dualplane.schemas.codec import Malformed
from dualplane.schemas.control.heartbeat import StreamReport, StreamState
from dualplane.schemas.control.messages import StreamAssignment
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.local_times import time_zone
from dualplane.schemas.names import tenant_of
from dualplane.schemas.wire.checkpoint import Checkpoint, Tracking, read_checkpoint
from dualplane.schemas.wire.queues import frame_queue
from dualplane.schemas.wire.reasons import HELD_BACK, LOSES_RESULTS
from dualplane.worker.models.registry import LoadedModel, ModelRegistry
from dualplane.worker.pictures import PictureSender
from dualplane.worker.pipeline import Pipeline, Route
from dualplane.worker.scheduling.rate_allocator import RateLimit
from dualplane.worker.stages.plan import plan_stages
from dualplane.worker.streams.active_stream import ActiveStream, LastImage
from dualplane.worker.streams.checkpointer import Checkpointer
from dualplane.worker.streams.reorder_buffer import ReorderBuffer
from dualplane.worker.streams.result_queue import ResultQueue
from dualplane.worker.telemetry.stream_stats import StreamStats

log = logging.getLogger(__name__)

_FINISH_TIMEOUT_S = 10.0
_MOST_PAUSE_S = 0.5
_STILL_HELD = "another worker still holds it; if this lasts, restart that worker, or else RabbitMQ"
_TARGET_GRACE_S = 1.5
"""After a release, the target has this long to take the stream. Then the source tries to take it back."""
_OTHER_BROKERS_WAIT_S = 0.5


@dataclass(frozen=True)
class WorkerContext:
    """What a worker's consumers on one broker share."""

    plane: DataPlane
    registry: ModelRegistry
    pipeline: Pipeline
    pictures: PictureSender
    on_change: Callable[[], None]
    on_malformed: Callable[[Malformed], None]
    on_released: Callable[[StreamAssignment], Awaitable[None]]
    on_saved: Callable[[str, Tracking], None]
    consumers_of: Callable[[str], list["StreamConsumer"]]
    """A stream's, one for each broker."""


class StreamConsumer:
    """Feeds one stream's frames to the pipeline, from when its models are warm until it is stopped or released."""

    def __init__(self, assignment: StreamAssignment, context: WorkerContext) -> None:
        self.stats = StreamStats(context.pipeline.meter.totals[tenant_of(assignment.stream)])
        self._context = context
        self._last_image: LastImage = next(
            (each._last_image for each in context.consumers_of(assignment.stream)), LastImage()
        )
        self._assign(assignment)
        self._buffer: ReorderBuffer | None = None
        self._tracking = Tracking()
        """The latest that this worker knows to be saved, on any broker and for either kind of delivery."""
        self._has_saved = False
        self._has_held = False
        self._has_checkpoint = False
        self._claim_error: DualplaneError | None = None
        self._changed = asyncio.Event()
        self._stopping = False
        self._releasing = False
        self._released_epoch = 0
        self._no_claim_until_s = 0.0
        self._pauses = backoff(0.1, _MOST_PAUSE_S)

    @property
    def held(self) -> int:
        return self._buffer.stream.held if self._buffer else 0

    def update(self, assignment: StreamAssignment) -> None:
        self._assign(assignment)
        self._stopping, self._no_claim_until_s = False, 0.0
        self._changed.set()

    def stop(self) -> None:
        self._stopping = True
        self._changed.set()

    def release(self, epoch: int) -> None:
        """Once for each move, however often it is asked."""
        if self._buffer and self.assignment.moving_to and self._released_epoch < epoch == self.assignment.epoch:
            self._releasing, self._released_epoch = True, epoch
            self._changed.set()

    def retry_now(self) -> None:
        """The lease has just been released, or is about to be."""
        self._pauses = backoff(0.002, _MOST_PAUSE_S)
        self._changed.set()

    def catch_up(self, tracking: Tracking) -> None:
        """A producer may change brokers at any time, and its objects stay the same."""
        if tracking.recency <= self._tracking.recency:
            return
        self._tracking = tracking
        if self._buffer and self._buffer.results.catch_up(tracking):
            self._context.pipeline.advance(self._buffer.stream)

    async def run(self) -> None:
        while not self._stopping:
            self._changed.clear()
            if cold := self._cold:
                await wait_for_any(cold.ready, self._changed)
            elif now_s() < self._no_claim_until_s:
                await wait_for_any(self._changed, timeout_s=max(self._no_claim_until_s - now_s(), 0.001))
            elif claimed := await self._claim():
                await self._hold(*claimed)
            else:
                await wait_for_any(self._changed, timeout_s=next(self._pauses))

    def report(self, rates: Mapping[ActiveStream, RateLimit]) -> StreamReport:
        rate = rates.get(self._buffer.stream) if self._buffer else None
        if self._buffer:  # Otherwise the rates stay as they were, since the frames have gone elsewhere and not away.
            self.stats.measure_rates(now_s())
        recent, spec = self.stats.recent, self.assignment.spec
        deadline_s = spec.deadline if spec.delivery == "live" else math.inf
        recent.update(self.stats.outcomes, self.stats.reasons, deadline_s, now_s())
        return StreamReport(
            stream=self.assignment.stream,
            epoch=self.assignment.epoch,
            state=self._state(),
            reason=self._trouble() or (self._cold.reason if self._cold else None),
            fps=round(self.stats.fps, 2),
            bytes_per_s=round(self.stats.bytes_per_s),
            frame_bytes=round(self.stats.frame_bytes),
            batch_bytes=self.stats.batch_bytes,
            allowed_fps=round(rate.fps, 2) if rate else None,
            at_limit=rate is not None and rate.by_limit,
            stage_s=self.stats.placement_costs(spec.declared_fps),
            gpu_s=self.stats.added_gpu_s or None,
            tile_runs=self.stats.known_tile_runs(are_moving=spec.has_moving_tiles),
            frame_size=self.stats.frame_size,
            held=self.held,
            quiet_s=self.stats.quiet_s(now_s()),
            outcomes=self.stats.outcomes,
            reasons=self.stats.reasons or None,
            latency_ms=recent.latency_ms,
            losses=recent.losses,
        )

    def _assign(self, assignment: StreamAssignment) -> None:
        """A stream that is running stays on its former models until these are warm."""
        self.assignment = assignment
        models = {name: self._context.registry.get(record) for name, record in assignment.models.items()}
        self.plan = plan_stages(assignment.spec, models)._replace(timezone=_timezone_of(assignment))

    @property
    def _cold(self) -> LoadedModel | None:
        return next((model for model in self.plan.stages.values() if not model.ready.is_set()), None)

    @property
    def _awaits_checkpoint(self) -> bool:
        """It has yet to read its broker's, and that broker is not known to have failed."""
        return not self._has_checkpoint and (self._claim_error is None or isinstance(self._claim_error, Locked))

    def _state(self) -> StreamState:
        if self._buffer:
            return "running"
        if self._cold and self._cold.failed:
            return "failed"
        return "standby" if isinstance(self._claim_error, Locked) and not self._cold else "starting"

    def _trouble(self) -> str | None:
        if self._buffer:
            route = self._context.pipeline.routes[self._buffer.stream]
            if self._buffer.results.is_blocked:
                return HELD_BACK
            losing = LOSES_RESULTS if self._buffer.results.refused else None
            return route.publisher.trouble or route.checkpointer.trouble or losing
        if isinstance(self._claim_error, Locked):
            return None if self.assignment.moving_to else _STILL_HELD
        return str(self._claim_error) if self._claim_error else None

    async def _claim(self) -> tuple[ReorderBuffer, Checkpointer] | None:
        context, name, plan = self._context, self.assignment.stream, self.plan
        early: list[Delivered] = []  # The buffer needs the last owner's checkpoint, which comes with the lease.
        buffer: ReorderBuffer | None = None

        def receive(delivered: Delivered) -> None:
            if buffer is None:
                early.append(delivered)
                return
            if error := buffer.accept(delivered, now_s()):
                context.on_malformed(error)
            context.pipeline.wake(buffer.stream)

        try:
            consumer = await context.plane.consume(frame_queue(name, plan.spec.delivery), receive)
        except DualplaneError as error:
            self._note_claim_error(error)
            return None
        saved = self._read_checkpoint(consumer)
        context.on_saved(name, saved.tracking)
        self._has_checkpoint = True
        if plan.spec.tracked:  # Another broker may have later tracks, and going on without them would repeat events.
            others = context.consumers_of(name)
            await wait_until(lambda: not any(each._awaits_checkpoint for each in others), _OTHER_BROKERS_WAIT_S, 0.005)
        results = ResultQueue(ActiveStream(name, plan.spec, self.stats, self._last_image), saved)
        survived, backlog = saved.released or self._has_held, consumer.backlog
        buffer = ReorderBuffer(results, owner_survived=survived, backlog=backlog, wall_offset_s=now_s() - wall_s())
        if len(context.consumers_of(name)) > 1:
            buffer.must_wait = partial(self._must_wait, results)
        results.catch_up(self._tracking)
        rates = (saved.fps, saved.bytes_per_s) if saved.released else (plan.spec.declared_fps or 0.0, 0.0)
        self.stats.start_at(*rates, now_s())
        on_saved, send_pictures = (
            partial(self._note_saved, buffer.stream),
            partial(context.pictures.send, context.plane, results),
        )
        checkpointer = Checkpointer(results, consumer, on_saved, self._advance_others, send_pictures)
        context.pipeline.attach(plan, buffer, checkpointer, context.plane)
        for delivered in early:
            receive(delivered)
        return buffer, checkpointer

    async def _hold(self, buffer: ReorderBuffer, checkpointer: Checkpointer) -> None:
        self._buffer, self._claim_error, self._pauses = buffer, None, backoff(0.1, _MOST_PAUSE_S)
        self._has_held = True
        self._context.on_change()
        try:
            await first_to_end(self._serve_to_the_end(buffer, checkpointer), checkpointer.run())
            if self._releasing:  # Already now, since on a full link the broker's word that we have closed is slow.
                await self._context.on_released(self.assignment)
        finally:
            self._buffer, self._has_checkpoint = None, False
            self._context.pipeline.detach(buffer.stream)
            self._advance_others()
            await checkpointer.consumer.close()
        if self._releasing:
            self._releasing, self._no_claim_until_s = False, now_s() + _TARGET_GRACE_S
            await self._context.on_released(self.assignment)
        self._context.on_change()

    async def _serve_to_the_end(self, buffer: ReorderBuffer, checkpointer: Checkpointer) -> None:
        await self._serve(buffer, checkpointer)
        while not await self._finish(buffer, checkpointer):
            self._releasing = False  # Better a move that is called off than one that shows.
            checkpointer.consumer.misplaced.clear()
            buffer.resume()
            self._context.pipeline.wake(buffer.stream)
            await self._serve(buffer, checkpointer)

    async def _serve(self, buffer: ReorderBuffer, checkpointer: Checkpointer) -> None:
        consumer = checkpointer.consumer
        while not (self._stopping or self._releasing or consumer.lost.is_set() or consumer.misplaced.is_set()):
            self._changed.clear()
            if self.assignment.spec.delivery != buffer.stream.spec.delivery:
                return
            if cold := self._cold:
                await wait_for_any(consumer.lost, self._changed, cold.ready)
            else:
                self._context.pipeline.attach(self.plan, buffer, checkpointer, self._context.plane)
                await wait_for_any(consumer.lost, consumer.misplaced, self._changed)

    async def _finish(self, buffer: ReorderBuffer, checkpointer: Checkpointer) -> bool:
        """Answers the frames that have started, and only then saves the checkpoint. False if the stream should stay."""
        name, lost = buffer.stream.name, checkpointer.consumer.lost
        buffer.pause()
        await wait_until(lambda: buffer.is_drained or lost.is_set(), _FINISH_TIMEOUT_S, poll_s=0.001)
        if lost.is_set():
            log.warning("%s lost its lease on the broker", name, extra={"stream": name})
        elif buffer.is_drained:
            write = partial(self._context.plane.save_checkpoint, frame_queue(name, buffer.stream.spec.delivery))
            buffer.results.prepare_release()
            await checkpointer.save(released=True, unchecked=write)  # If that fails, it is like a crash.
        elif not self._stopping and self.assignment.spec.delivery == buffer.stream.spec.delivery:
            log.warning("%s stays here, since its results could not be published in time", name, extra={"stream": name})
            return False
        else:
            log.warning("%s is stopped unfinished, and goes on from its last checkpoint", name, extra={"stream": name})
        return True

    def _read_checkpoint(self, consumer: Consumer) -> Checkpoint:
        if consumer.checkpoint:
            try:
                return read_checkpoint(consumer.checkpoint)
            except Malformed as error:
                self._context.on_malformed(error)
        elif self._has_saved:  # The stream was deleted, which ended its visits, and has been made again.
            self._tracking = Tracking()
        return Checkpoint()

    def _note_saved(self, stream: ActiveStream, tracking: Tracking) -> None:
        self._has_saved = True
        self._context.on_saved(stream.name, tracking)
        self._advance_others()
        self._context.pipeline.advance(stream)

    def _must_wait(self, results: ResultQueue) -> bool:
        """With frames on two brokers, each waits until the other's tracks are saved, or both would give one event."""
        return any(
            (other.buffer.results.unsaved and not other.checkpointer.trouble)
            or (results.unsaved and other.buffer.has_finished)
            for other in self._other_routes()
        )

    def _advance_others(self) -> None:
        for other in self._other_routes():
            self._context.pipeline.advance(other.buffer.stream)

    def _other_routes(self) -> list[Route]:
        """The stream's, on the other brokers."""
        others = (each for each in self._context.consumers_of(self.assignment.stream) if each is not self)
        return [self._context.pipeline.routes[each._buffer.stream] for each in others if each._buffer]

    def _note_claim_error(self, error: DualplaneError) -> None:
        before, state = self._trouble(), self._state()
        self._claim_error = error
        if (trouble := self._trouble()) and trouble != before:
            name = self.assignment.stream
            log.warning("%s is not running: %s", name, trouble, extra={"stream": name})
        if self._state() != state:
            self._context.on_change()


def _timezone_of(assignment: StreamAssignment) -> tzinfo:
    try:
        return time_zone(assignment.timezone)
    except ValueError:  # The gateway has newer time zones than this box, which must not stop its other streams.
        message = "the schedules of %s go by UTC, since this box lacks the time zone %s; upgrade its tzdata"
        log.error(message, assignment.stream, assignment.timezone, extra={"stream": assignment.stream})
        return UTC
