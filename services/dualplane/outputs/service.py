"""The outputs service: keeps the senders in step with the stored outputs, and answers gateways about them.

Once a sender has started, it needs neither the store nor a gateway.
"""

import asyncio
import contextlib
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, tzinfo
from functools import cached_property, partial
from zoneinfo import ZoneInfo

from prometheus_client import Metric

from dualplane.outputs import rejected
from dualplane.outputs.mqtt import MqttSink
from dualplane.outputs.pictures import PictureFetcher, PictureSink, link_start
from dualplane.outputs.sender import OutputSender, discard_backlog
from dualplane.outputs.sink import ClosedSink, Sink
from dualplane.outputs.stats import OUTCOMES, OutputsDatabase, StatsStore
from dualplane.outputs.webhook import WebhookSink
from dualplane.policy.tenancy.limits import QueueLimits
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.plane import STORE_CHANGES, ControlPlane, inbox, output_replies
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import DataPlanes, examine_lanes, ping_any
from dualplane.runtime.http.history import HistoryClient
from dualplane.runtime.net.tls import client_context
from dualplane.runtime.service.base import Service, Tick
from dualplane.runtime.service.metrics import counter, gauge, stream_labels
from dualplane.runtime.service.settings import Settings
from dualplane.runtime.service.timing import first_to_end, wall_s
from dualplane.schemas.api.outputs import OutputInfo, OutputList
from dualplane.schemas.codec import Value
from dualplane.schemas.control.checkup import Findings
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.control.messages import StoreChanged
from dualplane.schemas.control.outputs import PART_BYTES, OutputReply, OutputRequest
from dualplane.schemas.errors import DualplaneError, NotFound, Unavailable
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records.cluster import OutputRecord, RetiredOutput

_TICK_S = 1.0
_STEADY_S = 10.0
_SAVE_S = 1.0
_REPLY_S = 2.0
"""How long a stop waits for the message that is under way, which would otherwise be repeated."""
_CLOSE_TIMEOUT_S = 3.0
_MAX_REQUESTS = 64


@dataclass
class _RunningOutput:
    record: OutputRecord
    senders: list[OutputSender]
    stop: asyncio.Event
    task: asyncio.Task[None]


class OutputsService(Service[Tick]):
    """Sends every output's events to its endpoint."""

    role = "outputs"

    def __init__(self, settings: Settings, control: ControlPlane, data: DataPlanes) -> None:
        super().__init__(settings.name, control)
        self._data = data
        self._keys = Keys.of(self.role, settings)
        self._store = Store(control, self._keys)
        self._records = self._store.records
        self._store_outage: str | None = None
        self._stats = StatsStore(settings.dir)
        self._ca = settings.tls_ca
        self._link_start = link_start(settings.public_url)
        self._history = HistoryClient(settings, self._keys)
        self._fetcher = PictureFetcher(self._history)
        self._zone: tzinfo = UTC
        self._running: dict[str, _RunningOutput] = {}
        self._open_requests = 0

    async def start(self) -> None:
        await self._stats.save()  # It reads the totals, so that our first report has them.
        await self.listen(STORE_CHANGES, self._on_store_change, StoreChanged)
        await self.listen(inbox(self.role, self.name), self._receive, OutputRequest)
        await super().start()
        self.spawn(self._keep_saving())
        self.spawn(self._fetcher.run())
        self.every(_TICK_S, Tick(), _STEADY_S)

    async def handle(self, message: Tick) -> None:
        try:
            await self._reconcile()
            self._store_outage = None
        except Unavailable as error:
            self._store_outage = str(error)
            self.pace.quicken()

    async def wind_down(self) -> None:
        """What is not yet sent goes back to the queue, for the next service."""
        await _stop(list(self._running.values()))
        await self._stats.save()
        await self._history.close()

    async def check_ready(self) -> None:
        await super().check_ready()
        await self._store.refresh()
        await ping_any(self._data)

    async def examine(self, *, throughput: bool) -> Findings:
        lanes = await examine_lanes(self._data, throughput=False)  # That test takes an administrator's login.
        return (await super().examine(throughput=throughput)).model_copy(update={"lanes": lanes})

    def heartbeat(self) -> Heartbeat:
        problems = [self._stats.problem] if self._stats.problem else []
        return super().heartbeat().model_copy(update={"store_outage": self._store_outage, "problems": problems})

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        labels, outputs = ("tenant", "output"), {stream_labels(each.name): each for each in self._describe_all()}
        stats = {key: self._stats.of(each.name) for key, each in outputs.items()}
        messages = {(*key, outcome): each.counts[outcome] for key, each in stats.items() for outcome in OUTCOMES}
        failures = {key: each.counts["failures"] for key, each in stats.items()}
        pictures = {key: each.counts["picture_failures"] for key, each in stats.items()}
        losing = {key: bool(each.recent_losses()) for key, each in stats.items()}
        gaps = {key: each.gaps for key, each in outputs.items()}
        backlogs = {key: each.backlog for key, each in outputs.items()}
        kept = {key: each.kept for key, each in outputs.items()}
        failing = {key: each.state == "failing" for key, each in outputs.items()}
        yield counter("output_messages", "Messages, by what became of them.", messages, *labels, "fate")
        yield counter("output_failures", "Tries that failed.", failures, *labels)
        yield counter("output_picture_failures", "Messages sent without the picture asked for.", pictures, *labels)
        yield counter("output_gaps", "Losses of an unknown number of messages.", gaps, *labels)
        yield gauge("output_backlog", "Batches of results that wait to be sent.", backlogs, *labels)
        yield gauge("output_kept", "Rejected messages that can be sent again.", kept, *labels)
        yield gauge("output_failing", "1 while an output cannot deliver.", failing, *labels)
        yield gauge("output_losing", "1 for 10 minutes after an output has lost messages.", losing, *labels)

    def _on_store_change(self, _: StoreChanged) -> None:
        self.pace.quicken()
        self.tell_once(Tick())

    async def _reconcile(self) -> None:
        await self._store.refresh()
        if self.leaving:
            return
        # A lost store stops nothing: only a recorded deletion does.
        for name in [name for name in self._running if self._records.was_deleted(OutputRecord, name)]:
            self._running[name].stop.set()
            if self._running[name].task.done():
                del self._running[name]
        if timezone := self._records.timezone:  # Or else the last that we knew, in case the store was lost.
            self._zone = ZoneInfo(timezone)
        limits = QueueLimits(self._records)
        for name, record in self._records.of(OutputRecord).items():
            running = self._running.get(name)
            if running is None or running.record != record or running.stop.is_set():
                running = self._running[name] = self._start(record, running)
            for sender in running.senders:
                sender.cap, sender.zone = limits.backlog_cap(tenant_of(name)), self._zone

    def _start(self, record: OutputRecord, previous: _RunningOutput | None) -> _RunningOutput:
        stats, stop, make_sink = self._stats.of(record.name), asyncio.Event(), partial(self._make_sink, record)
        stats.note_picture(None)  # The edit may have mended it.
        senders = [OutputSender(stats, record.selections, each, make_sink, self._stats) for each in self._data.values()]
        return _RunningOutput(record, senders, stop, self.spawn(_run_senders(senders, stop, stats.sending, previous)))

    def _make_sink(self, record: OutputRecord) -> Sink:
        if record.sealed:
            return ClosedSink()
        spec = record.spec
        sink = (MqttSink if spec.endpoint.is_mqtt else WebhookSink)(spec, self._tls)
        if spec.picture == "none" and not spec.picture_topic:
            return sink
        return PictureSink(sink, spec, self._stats.of(record.name), self._keys, self._link_start, self._fetcher)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """The system's authorities as well as the cluster's own, since endpoints are often public."""
        context = client_context(self._ca) or ssl.create_default_context()
        context.load_default_certs()
        return context

    async def _keep_saving(self) -> None:
        while True:
            with contextlib.suppress(Unavailable):  # The save reports it, and the next round tries again.
                for name, stats in list(self._stats.by_output.items()):
                    record = self._records.of(OutputRecord).get(name)
                    if record and (lost_at := record.queue_lost_at or 0) > stats.saved.losses.get("queue_lost", 0):
                        await self._stats.call(OutputsDatabase.count_lost_queue, name, lost_at, wall_s())
                    if stats.saved.kept and self._records.was_deleted(OutputRecord, name):
                        await self._discard_rejected(name, until=None)
            await self._stats.save()
            await self.pace.wait(_SAVE_S, _SAVE_S if self._stats.by_output else _STEADY_S)

    def _receive(self, request: OutputRequest) -> None:
        if not self.leaving:  # Or the task could outlive the actor.
            self.spawn(self._reply(request))

    async def _reply(self, request: OutputRequest) -> None:
        self._open_requests += 1
        try:
            outcome, text = "ok", (await self._perform(request) or Value()).model_dump_json()
        except DualplaneError as error:
            outcome, text = "not_found" if isinstance(error, NotFound) else "unavailable", str(error)
        finally:
            self._open_requests -= 1
        data = text.encode()
        parts = [data[start : start + PART_BYTES] for start in range(0, len(data), PART_BYTES)]
        for part in parts:
            reply = OutputReply(request_id=request.request_id, outcome=outcome, parts=len(parts), data=part)
            await self.send(output_replies(request.gateway), reply)

    async def _perform(self, request: OutputRequest) -> Value | None:
        if request.action == "list":  # It waits for nothing, so the status stays current however busy we are.
            return OutputList(outputs=self._describe_all())
        if self._open_requests > _MAX_REQUESTS:
            raise Unavailable("the outputs service is busy with other requests; try again in a moment")
        await self._reconcile()  # The gateway may have just edited the output.
        record = self._records.of(OutputRecord).get(request.output)
        match request.action:
            case "rejected":
                return await rejected.page(self._stats, request)
            case "resend" if record:
                return await rejected.resend(self._stats, request, self._make_sink(record))
            case "discard":
                return await rejected.discard(self._stats, request)
            case "retire":
                await self._retire(request.output, made_again=record)
                return None
        raise NotFound(f"output {request.output} was just deleted; see `dualplane output list`")

    async def _retire(self, name: str, made_again: OutputRecord | None) -> None:
        """Counts all that a deleted output leaves unsent. It can be repeated, and counts nothing twice."""
        if retired := self._records.of(RetiredOutput).get(name):
            for selection in retired.unused_by(made_again):
                for plane in self._data.values():
                    await discard_backlog(self._stats.of(name), selection, plane, self._stats, self._zone)
            await self._discard_rejected(name, until=retired.at if name in self._records.of(OutputRecord) else None)

    async def _discard_rejected(self, name: str, until: float | None) -> None:
        await self._stats.call(OutputsDatabase.mark_deleted, name, wall_s(), set(self._records.of(OutputRecord)))
        if await self._stats.call(OutputsDatabase.remove_rejected, name, "discarded", until=until):
            await self._stats.save()  # First, since the log line has the new count.
            self._stats.of(name).note_loss("deleted")

    def _describe_all(self) -> list[OutputInfo]:
        """A deleted output too, while it has a problem to show."""
        active = {name: each for name, each in self._running.items() if not each.stop.is_set()}
        with_problems = {name for name, stats in self._stats.by_output.items() if stats.problems()}
        return [self._describe(name, active.get(name)) for name in sorted({*active, *with_problems})]

    def _describe(self, name: str, running: _RunningOutput | None) -> OutputInfo:
        stats, senders = self._stats.of(name), running.senders if running else []
        failures = list(dict.fromkeys(sender.problem for sender in senders if sender.problem))
        has_lease = any(sender.backlogs[-1].is_open for sender in senders)
        is_deleted = self._records.was_deleted(OutputRecord, name)
        return OutputInfo(
            name=name,
            state="failing" if failures else "ok" if has_lease else "deleted" if is_deleted else "unknown",
            backlog=sum(backlog.length for sender in senders for backlog in sender.backlogs),
            kept=stats.saved.kept,
            problems=[*failures, *stats.problems()],
            **{count: stats.counts[count] for count in (*OUTCOMES, "gaps")},
        )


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
