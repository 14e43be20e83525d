"""Carries one output's backlog from its queues on one broker to its endpoint, oldest first."""

import asyncio
import contextlib
import logging
import math
import random
from collections.abc import Callable, Sequence

from dualplane.gateway.outputs.accounts import Accounts
from dualplane.gateway.outputs.backlog import OutputBacklog
from dualplane.gateway.outputs.parcels import OutputMessage
from dualplane.gateway.outputs.sink import Sink, Undelivered, pause_s
from dualplane.policy.tenancy.limits import BacklogCap
from dualplane.runtime.data.plane import DataPlane, Delivered, Locked
from dualplane.runtime.service.timing import first_to_end, now_s, wait_for_any
from dualplane.schemas.errors import DualplaneError, Unavailable
from dualplane.schemas.names import tenant_of
from dualplane.schemas.site.outputs import Selection

log = logging.getLogger(__name__)

_POLL_S = 1.0


class OutputSender:
    def __init__(
        self,
        output: str,
        selections: Sequence[Selection],
        data: DataPlane,
        make_sink: Callable[[], Sink],
        accounts: Accounts,
    ) -> None:
        """Each selection has a queue. The last is the one that fills, and its lease decides which gateway sends."""
        self.cap: BacklogCap | None = None
        """Each queue's part of its tenant's `max_queued`."""
        self._output = output
        self._data = data
        self._make_sink = make_sink
        self._accounts = accounts
        self._account = accounts.of(output)
        self._news = asyncio.Event()
        self._backlogs = [OutputBacklog(self._account, selection, data, self._news) for selection in selections]
        self._sink: Sink | None = None
        self._trouble: str | None = None
        self._measured_s = -math.inf
        self._failures_in_a_row = 0
        self._not_before_s = -math.inf

    @property
    def trouble(self) -> str | None:
        return (self._sink and self._sink.trouble) or self._trouble

    @property
    def backlog(self) -> int:
        return sum(each.length for each in self._backlogs)

    async def run(self) -> None:
        while True:
            try:
                await self._take_turn()
            except _LeaseLost:
                log.debug("output %s lost its queue's lease, and takes it again", self._output)
            except Locked:
                await self._stand_by()
            except DualplaneError as error:
                log.debug("output %s cannot read its queue: %s", self._output, error)
                self._complain("its queue on RabbitMQ is out of reach; check the broker")
            await asyncio.sleep(_POLL_S)

    async def _stand_by(self) -> None:
        for backlog in self._backlogs:
            with contextlib.suppress(DualplaneError):
                backlog.length = (await self._data.backlog(backlog.queue)).waiting
        self._trouble = "it is behind, and another gateway sends it; see that one's status" if self.backlog else None

    async def _take_turn(self) -> None:
        await self._backlogs[-1].open()
        try:
            with contextlib.suppress(Unavailable):  # At worst a message is repeated.
                self._account.remember(await self._accounts.call(lambda database: database.handled(self._output)))
            self._trouble, self._sink, self._measured_s = None, self._make_sink(), -math.inf
            await first_to_end(self._carry(self._sink), self._sink.run())
        finally:
            self._sink = None
            await self._accounts.save()  # First, so that the next holder knows what was sent.
            for backlog in self._backlogs:
                await backlog.close()

    async def _carry(self, sink: Sink) -> None:
        while True:
            await self._keep_within_bounds()
            backlog = await self._oldest()
            if backlog is None:
                await wait_for_any(self._news, timeout_s=_POLL_S)
                self._news.clear()
                continue
            batch = backlog.held[0]
            for parcel in backlog.parcels_in(batch):
                await self._deliver(parcel, sink, backlog, batch)
            if backlog.starts_with(batch):
                await backlog.finish(1)  # Last: a crash above repeats an event instead of losing it.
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
                count = backlog.count_oldest_as_lost(backlog.excess, "backlog_full")
                await self._accounts.save()  # First, or a crash would lose them without a count.
                await backlog.finish(count)
        self._measured_s = now_s()  # After shedding, or a flood would leave no turn for sending.

    async def _deliver(self, parcel: OutputMessage, sink: Sink, backlog: OutputBacklog, batch: Delivered) -> None:
        """Returns once it is sent, kept as rejected, or shed."""
        refusals = 0
        while True:
            await self._keep_within_bounds()
            if self._account.is_repeat(parcel) or not backlog.starts_with(batch):
                return
            if (wait_s := self._not_before_s - now_s()) > 0:
                await asyncio.sleep(min(wait_s, _POLL_S))
                continue
            try:
                await self._send(parcel, sink)
                return
            except Undelivered as failure:
                self._account.count_failure()
                refusals += failure.tries is not None
                if failure.tries is None or refusals < failure.tries:
                    self._back_off(str(failure), failure.wait_s)
                elif await self._reject(parcel, failure):
                    return

    async def _send(self, parcel: OutputMessage, sink: Sink) -> None:
        async with self._account.sending:
            if not self._account.is_repeat(parcel):  # Another broker may have brought it too.
                await sink.send(parcel)
                self._account.count_sent(parcel)
        self._trouble, self._failures_in_a_row = None, 0

    async def _reject(self, parcel: OutputMessage, failure: Undelivered) -> bool:
        try:
            await self._accounts.keep(self._output, parcel, str(failure))
        except Unavailable as error:
            self._back_off(f"it holds a rejected message, because {error}", failure.wait_s)
            return False
        rejected = self._account.counts["rejected"]
        if rejected.bit_count() == 1:  # The 1st, 2nd, 4th...: a flood must not fill the log.
            log.warning("output %s keeps rejected message number %d: %s", self._output, rejected, failure)
        self._trouble, self._failures_in_a_row, self._not_before_s = None, 0, now_s() + failure.wait_s
        return True

    def _back_off(self, trouble: str, at_least_s: float) -> None:
        self._complain(trouble)
        self._failures_in_a_row += 1
        self._not_before_s = now_s() + max(at_least_s, pause_s(self._failures_in_a_row, random.random()))

    def _complain(self, trouble: str) -> None:
        if trouble != self._trouble:
            log.warning("output %s: %s", self._output, trouble, extra={"tenant": tenant_of(self._output)})
        self._trouble = trouble


class _LeaseLost(Exception):
    """The broker has taken back what we held."""
