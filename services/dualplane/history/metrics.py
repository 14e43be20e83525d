"""The counts and the history's own state, in metrics. What the database cannot tell now is left out."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from prometheus_client import Metric

from dualplane.history.reader import QueueReader
from dualplane.history.threads import StoreThreads
from dualplane.runtime.service.metrics import counter, gauge, stream_labels
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.wire.queues import HistoryKind

if TYPE_CHECKING:
    from dualplane.history.store.history_store import HistoryStore

_FETCH_TIMEOUT_S = 3.0
_CALLER = "~metrics"
"""It takes its turns as a tenant does, and no tenant has this name."""


class HistoryMetrics:
    """Reads the database only when it is scraped."""

    def __init__(self, database: StoreThreads) -> None:
        self._database = database
        self._stored: list[Metric] = []

    async def fetch(self) -> None:
        stored = []
        with contextlib.suppress(DualplaneError, TimeoutError):  # The service reports a database that is down.
            async with asyncio.timeout(_FETCH_TIMEOUT_S):
                stored = await self._database.read(_CALLER, "query", lambda store: list(_from_database(store)))
        self._stored = stored

    def collect(
        self, readers: Sequence[QueueReader], skipped: Mapping[tuple[str, HistoryKind], int]
    ) -> Iterator[Metric]:
        backlogs, behind = Counter[tuple[str, HistoryKind]](), set()
        for each in readers:
            backlogs[each.tenant, each.kind] += each.backlog
            if each.is_behind:
                behind.add((each.tenant, each.kind))
        labels, is_behind = ("tenant", "kind"), {key: key in behind for key in backlogs}
        all_skipped = dict.fromkeys(backlogs, 0) | dict(skipped)
        yield gauge("history_backlog", "Messages that wait to be stored.", backlogs, *labels)
        yield gauge("history_behind", "1 while it has a backlog, or cannot read the queue.", is_behind, *labels)
        yield counter("history_skipped", "Messages that could not be read or stored.", all_skipped, *labels)
        yield from self._stored


def _from_database(store: "HistoryStore") -> Iterator[Metric]:
    totals, usage = store.totals(), store.usage()
    crossings, visits = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    for each in totals.events:
        if each.type == "cross":
            crossings[*stream_labels(each.stream), each.line, each.direction, each.label] += each.events
        elif each.type == "enter":
            visits[*stream_labels(each.stream), each.zone, each.label] += each.events
    occupancy = {(*stream_labels(each.stream), each.zone): each.objects for each in totals.occupancy}
    sizes = {(tenant,): each.size_bytes for tenant, each in usage.items()}
    limits = {(tenant,): each.limit_bytes for tenant, each in usage.items()}
    stream = ("tenant", "stream")
    yield counter("crossings", "Objects that crossed a line.", crossings, *stream, "line", "direction", "label")
    yield counter("visits", "Objects that entered a zone.", visits, *stream, "zone", "label")
    yield gauge("zone_occupancy", "Objects in a zone now.", occupancy, *stream, "zone")
    yield gauge("history_bytes", "What a tenant's history takes.", sizes, "tenant")
    yield gauge("history_limit_bytes", "What it may take.", limits, "tenant")
