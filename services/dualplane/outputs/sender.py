"""Sends an output's backlog to its endpoint, and counts the backlog of an output that was deleted."""

import asyncio
import contextlib
import logging
import math
import random
from collections.abc import Callable, Sequence

from dualplane.outputs.backlog import OutputBacklog
from dualplane.outputs.messages import OutputMessage
from dualplane.outputs.sink import SendFailed, Sink, retry_pause_s
from dualplane.outputs.stats import StatsStore
from dualplane.policy.tenancy.limits import BacklogCap
from dualplane.runtime.data.plane import DataPlane, Delivered, Locked
from dualplane.runtime.service.timing import backoff, first_to_end, now_s, wait_for_any
from dualplane.schemas.errors import DualplaneError, Unauthorized, Unavailable
from dualplane.schemas.names import tenant_of
from dualplane.schemas.site.outputs import Selection

log = logging.getLogger(__name__)

_POLL_S = 1.0
_LEASE_WAIT_S = 10.0
"""For a deleted output's sender, which may be another service's, to hear of the deletion and let go."""
_LOGIN_REFUSED = (
    "RabbitMQ refuses the outputs service's login; check that a gateway runs, and restart the service with the "
    "gateway's DUALPLANE_OUTPUTS_KEY"
)


class OutputSender:
    """Sends what is in one output's queues on one broker, oldest first, while it holds their lease."""

    def __init__(
        self,
        output: str,
        selections: Sequence[Selection],
        data: DataPlane,
        make_sink: Callable[[], Sink],
        store: StatsStore,
    ) -> None:
        """Each selection has a queue. The last is the one that fills, and its lease decides which service sends."""
        self.cap: BacklogCap | None = None
        """Each queue's part of its tenant's `max_queued`."""
        self._output = output
        self._data = data
        self._make_sink = make_sink
        self._store = store
        self._stats = store.of(output)
        self._arrived = asyncio.Event()
        self._backlogs = [OutputBacklog(output, store, each, data, self._arrived) for each in selections]
        self._sink: Sink | None = None
        self._problem: str | None = None
        self._measured_s = -math.inf
        self._failures_in_a_row = 0
        self._not_before_s = -math.inf

    @property
    def problem(self) -> str | None:
        return (self._sink and self._sink.problem) or self._problem

    @property
    def has_lease(self) -> bool:
        return self._backlogs[-1].is_open

    @property
    def backlog(self) -> int:
        return sum(each.length for each in self._backlogs)

    async def run(self) -> None:
        while True:
            try:
                await self._send_under_lease()
            except _LeaseLost:
                log.debug("output %s lost its queue's lease, and takes it again", self._output)
            except Locked:
                await self._stand_by()
            except Unauthorized:
                self._set_problem(_LOGIN_REFUSED)
            except DualplaneError as error:
                log.debug("output %s cannot read its queue: %s", self._output, error)
                self._set_problem("its queue on RabbitMQ is out of reach; check the broker")
            await asyncio.sleep(_POLL_S)

    async def _stand_by(self) -> None:
        for backlog in self._backlogs:
            with contextlib.suppress(DualplaneError):
                backlog.length = (await self._data.backlog(backlog.queue)).waiting
        self._problem = None

    async def _send_under_lease(self) -> None:
        await self._backlogs[-1].open()
        try:
            await self._store.load_handled(self._output)
            self._problem, self._sink, self._measured_s = None, self._make_sink(), -math.inf
            await first_to_end(self._send_batches(self._sink), self._sink.run())
        finally:
            self._sink = None
            await self._store.save()  # First, so that the next holder knows what was sent.
            for backlog in self._backlogs:
                await backlog.close()

    async def _send_batches(self, sink: Sink) -> None:
        while True:
            await self._keep_within_bounds()
            backlog = await self._oldest()
            if backlog is None:
                await wait_for_any(self._arrived, timeout_s=_POLL_S)
                self._arrived.clear()
                continue
            batch = backlog.held[0]
            for message in backlog.messages_in(batch):
                await self._deliver(message, sink, backlog, batch)
            if backlog.starts_with(batch):
                await backlog.ack_oldest(1)  # Last: a crash above repeats an event instead of losing it.
            await asyncio.sleep(0)

    async def _oldest(self) -> OutputBacklog | None:
        """The queue whose turn it is, if it has a batch at hand."""
        *earlier, current = self._backlogs
        for backlog in earlier:
            await backlog.close_if_empty()
            if backlog.is_open:
                return backlog if backlog.held else None
        if not current.held:
            current.length = 0
        return current if current.held else None

    async def _keep_within_bounds(self) -> None:
        if any(backlog.is_lost for backlog in self._backlogs):
            raise _LeaseLost
        if now_s() - self._measured_s < _POLL_S:
            return
        for backlog in self._backlogs:
            if not backlog.is_open:
                await backlog.open_if_filled()
            await backlog.measure(self.cap)
            while backlog.excess and not backlog.is_lost and await backlog.has_batch():
                await backlog.drop_oldest(backlog.excess, "backlog_full")
        self._measured_s = now_s()  # After shedding, or a flood would leave no turn for sending.

    async def _deliver(self, message: OutputMessage, sink: Sink, backlog: OutputBacklog, batch: Delivered) -> None:
        """Returns once it is sent, kept as rejected, or shed."""
        refusals = 0
        while True:
            await self._keep_within_bounds()
            if self._stats.is_repeat(message) or not backlog.starts_with(batch):
                return
            if (wait_s := self._not_before_s - now_s()) > 0:
                await asyncio.sleep(min(wait_s, _POLL_S))
                continue
            try:
                await self._send(message, sink)
                return
            except SendFailed as failure:
                self._stats.count_failure()
                refusals += failure.tries is not None
                if failure.tries is None or refusals < failure.tries:
                    self._back_off(str(failure), failure.wait_s)
                elif await self._reject(message, failure):
                    return

    async def _send(self, message: OutputMessage, sink: Sink) -> None:
        async with self._stats.sending:
            if not self._stats.is_repeat(message):  # Another broker may have brought it too.
                await sink.send(message)
                self._stats.count_sent(message)
        self._problem, self._failures_in_a_row = None, 0

    async def _reject(self, message: OutputMessage, failure: SendFailed) -> bool:
        try:
            await self._store.keep(self._output, message, str(failure))
        except Unavailable as error:
            self._back_off(f"it holds a rejected message, because {error}", failure.wait_s)
            return False
        rejected = self._stats.counts["rejected"]
        if rejected.bit_count() == 1:  # The 1st, 2nd, 4th...: a flood must not fill the log.
            log.warning("output %s keeps rejected message number %d: %s", self._output, rejected, failure)
        self._problem, self._failures_in_a_row, self._not_before_s = None, 0, now_s() + failure.wait_s
        return True

    def _back_off(self, problem: str, at_least_s: float) -> None:
        self._set_problem(problem)
        self._failures_in_a_row += 1
        self._not_before_s = now_s() + max(at_least_s, retry_pause_s(self._failures_in_a_row, random.random()))

    def _set_problem(self, problem: str) -> None:
        if problem != self._problem:
            log.warning("output %s: %s", self._output, problem, extra={"tenant": tenant_of(self._output)})
        self._problem = problem


async def discard_backlog(output: str, selection: Selection, data: DataPlane, store: StatsStore) -> None:
    """Empties one queue of a deleted output, and counts its messages as discarded."""
    backlog, deadline_s = OutputBacklog(output, store, selection, data, asyncio.Event()), now_s() + _LEASE_WAIT_S
    try:
        for pause_s in backoff():
            with contextlib.suppress(Locked):
                await backlog.open_if_filled()
                break
            if now_s() >= deadline_s:
                raise Unavailable(f"the deleted output {output} is still being sent; check its service's link to NATS")
            await asyncio.sleep(pause_s)
        await store.load_handled(output)
        while backlog.is_open:
            if backlog.held:
                await backlog.drop_oldest(len(backlog.held), "deleted")
            await backlog.close_if_empty()
    finally:
        await backlog.close()


class _LeaseLost(Exception):
    """The broker has taken back what we held."""
