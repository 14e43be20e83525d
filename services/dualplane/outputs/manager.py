"""Keeps the senders in step with the stored outputs, and reports on them."""

import asyncio
import contextlib
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from prometheus_client import Metric

from dualplane.outputs.mqtt import MqttSink
from dualplane.outputs.sender import OutputSender, discard_backlog
from dualplane.outputs.sink import ClosedSink, Sink
from dualplane.outputs.stats import OUTCOMES, OutputsDatabase, StatsStore
from dualplane.outputs.webhook import WebhookSink
from dualplane.policy.cluster.records import Records
from dualplane.policy.tenancy.limits import QueueLimits
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.runtime.net.tls import client_context
from dualplane.runtime.service.base import Spawn
from dualplane.runtime.service.metrics import counter, gauge, stream_labels
from dualplane.runtime.service.timing import first_to_end, wall_s
from dualplane.schemas.api.outputs import OutputInfo
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records.cluster import OutputRecord, RetiredOutput
from dualplane.schemas.records.keys import wrong_key

_NO_KEY = wrong_key("outputs")
_SAVE_S = 1.0
_REPLY_S = 2.0
"""How long a stop waits for the message that is under way, which would otherwise be repeated."""
_CLOSE_TIMEOUT_S = 3.0


@dataclass
class _RunningOutput:
    record: OutputRecord
    senders: list[OutputSender]
    stop: asyncio.Event
    task: asyncio.Task[None]


class OutputManager:
    """Runs a sender for each output on each broker."""

    def __init__(self, records: Records, data: DataPlanes, store: StatsStore, spawn: Spawn, ca: Path | None) -> None:
        self._running: dict[str, _RunningOutput] = {}
        self._records = records
        self._data = data
        self._store = store
        self._spawn = spawn
        self._ca = ca

    def reconcile(self) -> None:
        # A lost store stops nothing: only a recorded deletion does.
        for name in [name for name in self._running if self._records.was_deleted(OutputRecord, name)]:
            self._running[name].stop.set()
            if self._running[name].task.done():
                del self._running[name]
        limits = QueueLimits(self._records)
        for name, record in self._records.of(OutputRecord).items():
            running = self._running.get(name)
            if running is None or running.record != record or running.stop.is_set():
                running = self._running[name] = self._start(record, running)
            for sender in running.senders:
                sender.cap = limits.backlog_cap(tenant_of(name))

    async def keep_saving(self) -> None:
        while True:
            with contextlib.suppress(Unavailable):  # The save reports it, and the next round tries again.
                await self._count_lost_queues()
                for name, stats in list(self._store.by_output.items()):
                    if stats.saved.kept and self._records.was_deleted(OutputRecord, name):
                        await self._discard_rejected(name, until=None)
            await self._store.save()
            await asyncio.sleep(_SAVE_S)

    async def retire(self, name: str) -> None:
        """Counts all that a deleted output leaves unsent. It can be repeated, and counts nothing twice."""
        if retired := self._records.of(RetiredOutput).get(name):
            for selection in retired.unused_by(self._records.of(OutputRecord).get(name)):
                for plane in self._data.values():
                    await discard_backlog(name, selection, plane, self._store)
            was_made_again = name in self._records.of(OutputRecord)
            await self._discard_rejected(name, until=retired.at if was_made_again else None)

    async def close(self) -> None:
        """What is not yet sent goes back to the queue, for the next service."""
        await _stop(list(self._running.values()))
        await self._store.save()

    def make_sink(self, record: OutputRecord) -> Sink:
        if record.sealed:
            return ClosedSink(_NO_KEY)
        return (MqttSink if record.spec.endpoint.is_mqtt else WebhookSink)(record.spec, self._tls)

    def describe(self) -> list[OutputInfo]:
        """A deleted output too, while it has a problem to show."""
        active = {name: each for name, each in self._running.items() if not each.stop.is_set()}
        with_problems = {name for name, stats in self._store.by_output.items() if stats.problems()}
        return [self._describe(name, active.get(name)) for name in sorted({*active, *with_problems})]

    def metrics(self) -> Iterator[Metric]:
        labels, outputs = ("tenant", "output"), {stream_labels(each.name): each for each in self.describe()}
        stats = {key: self._store.of(each.name) for key, each in outputs.items()}
        messages = {(*key, outcome): each.counts[outcome] for key, each in stats.items() for outcome in OUTCOMES}
        failures = {key: each.counts["failures"] for key, each in stats.items()}
        losing = {key: bool(each.recent_losses()) for key, each in stats.items()}
        gaps = {key: each.gaps for key, each in outputs.items()}
        backlogs = {key: each.backlog for key, each in outputs.items()}
        kept = {key: each.kept for key, each in outputs.items()}
        failing = {key: each.state == "failing" for key, each in outputs.items()}
        yield counter("output_messages", "Messages sent, rejected, shed or discarded.", messages, *labels, "fate")
        yield counter("output_failures", "Tries that failed.", failures, *labels)
        yield counter("output_gaps", "Losses of an unknown number of messages.", gaps, *labels)
        yield gauge("output_backlog", "Batches of results that wait to be sent.", backlogs, *labels)
        yield gauge("output_kept", "Rejected messages that can be sent again.", kept, *labels)
        yield gauge("output_failing", "1 while an output cannot deliver.", failing, *labels)
        yield gauge("output_losing", "1 for 10 minutes after an output has lost messages.", losing, *labels)

    def _describe(self, name: str, running: _RunningOutput | None) -> OutputInfo:
        stats, senders = self._store.of(name), running.senders if running else []
        failures = list(dict.fromkeys(sender.problem for sender in senders if sender.problem))
        has_lease = any(sender.has_lease for sender in senders)
        is_deleted = self._records.was_deleted(OutputRecord, name)
        return OutputInfo(
            name=name,
            state="failing" if failures else "ok" if has_lease else "deleted" if is_deleted else "unknown",
            backlog=sum(sender.backlog for sender in senders),
            kept=stats.saved.kept,
            problems=[*failures, *stats.problems()],
            **{count: stats.counts[count] for count in (*OUTCOMES, "gaps")},
        )

    async def _count_lost_queues(self) -> None:
        for name, record in list(self._records.of(OutputRecord).items()):
            if (lost_at := record.queue_lost_at) and lost_at > self._store.of(name).saved.losses.get("queue_lost", 0):
                await self._store.call(
                    partial(OutputsDatabase.count_lost_queue, output=name, lost_at=lost_at, now=wall_s())
                )

    async def _discard_rejected(self, name: str, until: float | None) -> None:
        now, existing = wall_s(), set(self._records.of(OutputRecord))
        await self._store.call(lambda database: database.mark_deleted(name, now, existing))
        if await self._store.call(lambda database: database.remove_rejected(name, "discarded", until=until)):
            await self._store.save()  # First, since the log line has the new count.
            self._store.of(name).note_loss("deleted")

    def _start(self, record: OutputRecord, previous: _RunningOutput | None) -> _RunningOutput:
        senders = [
            OutputSender(record.name, record.selections, plane, lambda: self.make_sink(record), self._store)
            for plane in self._data.values()
        ]
        stop, sending = asyncio.Event(), self._store.of(record.name).sending
        return _RunningOutput(record, senders, stop, self._spawn(_run_senders(senders, stop, sending, previous)))

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """The system's authorities as well as the cluster's own, since endpoints are often public."""
        context = client_context(self._ca) or ssl.create_default_context()
        context.load_default_certs()
        return context


async def _run_senders(
    senders: list[OutputSender], stop: asyncio.Event, sending: asyncio.Lock, previous: _RunningOutput | None
) -> None:
    async def until_stopped() -> None:
        await stop.wait()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REPLY_S):
                await stack.enter_async_context(sending)  # Until the senders have ended, so none starts another.

    if previous:
        await _stop([previous])
    async with contextlib.AsyncExitStack() as stack:
        await first_to_end(until_stopped(), *(sender.run() for sender in senders))


async def _stop(running: list[_RunningOutput]) -> None:
    for each in running:
        each.stop.set()
    if running:
        await asyncio.wait([each.task for each in running], timeout=_REPLY_S + _CLOSE_TIMEOUT_S)
