"""The history service: keeps a reader on each tenant's queues, tidies the database, and answers questions.

Once a tenant's readers have started, they need neither NATS nor a gateway.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from prometheus_client import Metric

from dualplane.history import progress
from dualplane.history.answers import answer_from, kinds_for
from dualplane.history.batches import StoredBatch, store_batch
from dualplane.history.metrics import HistoryMetrics
from dualplane.history.reader import QueueReader
from dualplane.history.routes import create_app
from dualplane.history.site import SiteStreams, retentions, site_streams, tenant_deletions
from dualplane.history.threads import StoreThreads
from dualplane.policy.tenancy.entitlements import tenant_specs
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.plane import STORE_CHANGES, ControlPlane
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import DataPlanes, examine_lanes
from dualplane.runtime.http.server import HttpServer
from dualplane.runtime.net.tls import server_context
from dualplane.runtime.service.base import Service, Tick
from dualplane.runtime.service.settings import Settings
from dualplane.runtime.service.timing import cancel_all, now_s, until_next_tick_s, wait_for_any, wall_s
from dualplane.schemas.api.history import HistoryAnswer, HistoryQuery
from dualplane.schemas.control.checkup import Findings
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.control.messages import StoreChanged
from dualplane.schemas.errors import NotFound, Unavailable
from dualplane.schemas.names import tenant_of
from dualplane.schemas.site.spec import Retention
from dualplane.schemas.wire.queues import HISTORY_KINDS, LOSS_SHOWN_S, HistoryKind

log = logging.getLogger(__name__)

_TICK_S = 1.0
_STEADY_S = 10.0
_NOTE_AGAIN_S = 45.0
"""The store takes a longer pause for a time in which we were away."""
_TRIM_S = 60.0
_TRIM_AFTER_BYTES = 16 * 2**20
"""Or a flood could pass a tenant's `max_size` by far between two rounds."""
_PICTURE_POLL_S = 0.5
"""Another service may be the one that stores it."""
_START_WAIT_S = 10.0
_STARTING = "the history service is starting, or cannot read the store; try again in a moment"
_NO_PICTURE_YET = "the history lacks that picture, and is catching up; try again in a moment"
_NO_PICTURE = "there is no such picture; it may be older than the tenant's history keeps them"


@dataclass
class _TenantReaders:
    readers: list[QueueReader]
    tasks: list[asyncio.Task[None]]
    picture_stored: asyncio.Event = field(default_factory=asyncio.Event)
    """Replaced each time that it is set."""


class HistoryService(Service[Tick]):
    """Stores what workers report, and answers gateways and outputs services about it."""

    role = "history"

    def __init__(self, settings: Settings, control: ControlPlane, data: DataPlanes) -> None:
        super().__init__(settings.name, control)
        self._keys = Keys.of(self.role, settings)
        tls = server_context(settings.tls_cert, settings.tls_key)
        self.server = HttpServer(settings.history_host, settings.history_port, tls)
        url = settings.history_database.get_secret_value() if settings.history_database else None
        self._database = StoreThreads(url, settings.dir / "history")
        self._is_shareable = url is not None
        self._data = data
        self._store = Store(control)
        self._store_outage: str | None = None
        self._records_read = asyncio.Event()
        self._tenants: dict[str, _TenantReaders] = {}
        self._noted: SiteStreams | None = None
        self._noted_s = 0.0
        self._deletions: dict[str, int] = {}
        self._is_current = asyncio.Event()
        self._retentions: dict[str, Retention] | None = None
        """None until the store has been read."""
        self._trim_due = asyncio.Event()
        self._untrimmed_bytes = 0
        self._skipped = Counter[tuple[str, HistoryKind]]()
        self._skipped_s: dict[str, float] = {}
        self._metrics = HistoryMetrics(self._database)

    async def start(self) -> None:
        await self.listen(STORE_CHANGES, self._on_store_change, StoreChanged)
        await super().start()
        self.spawn(self._follow_records())
        self.spawn(self.server.serve(create_app(self, self._keys.history_token)))
        self.every(_TICK_S, Tick(), _STEADY_S)
        log.info("listening on %s", self.server.url)

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            self._database.close()

    async def handle(self, message: Tick) -> None:
        try:
            await self._store.refresh()
            self._store_outage = None
            self._records_read.set()
            if self._unheeded_deletions():
                self._is_current.clear()
        except Unavailable as error:
            self._store_outage = str(error)
            self.pace.quicken()

    async def wind_down(self) -> None:
        """What is not yet acknowledged goes back to its queue, for the next service."""
        await self.server.stop()
        for tenant in list(self._tenants):
            await self._stop_reading(tenant)

    async def check_ready(self) -> None:
        """Without NATS too, since it then still stores and answers."""
        if self.leaving:
            raise Unavailable("it is shutting down")
        if not self._database.is_open or self._database.problem:
            raise Unavailable(self._database.problem or "it is opening its database")

    async def examine(self, *, throughput: bool) -> Findings:
        lanes = await examine_lanes(self._data, throughput=False)  # That test takes an administrator's login.
        return (await super().examine(throughput=throughput)).model_copy(update={"lanes": lanes})

    def heartbeat(self) -> Heartbeat:
        readers = self._readers()
        problems = [self._database.problem, None if self._is_shareable else progress.split_database(readers)]
        if tenants := sorted(tenant for tenant, at_s in self._skipped_s.items() if now_s() - at_s < LOSS_SHOWN_S):
            problems.append(
                f"it has lately skipped messages that it could not read or store, such as of tenant {tenants[0]}; "
                "see its log, and run the same release on it and on the workers"
            )
        update = {
            "problems": list(filter(None, problems)),
            "store_outage": self._store_outage,
            "broker_outage": progress.broker_outage(readers),
        }
        return super().heartbeat().model_copy(update=update)

    async def prepare_metrics(self) -> None:
        await self._metrics.fetch()

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        yield from self._metrics.collect(self._readers(), self._skipped)

    async def answer(self, query: HistoryQuery) -> HistoryAnswer:
        tenant = tenant_of(query.streams)
        await self._wait_until_current()
        readers = self._readers(tenant)
        is_behind = any(each.is_behind for each in readers if each.kind in kinds_for(query))
        read_until = progress.read_until(readers, kinds_for(query))
        now = wall_s()
        answer = await self._database.read(tenant, "query", lambda store: answer_from(store, query, now, read_until))
        return answer.model_copy(update={"behind": is_behind})

    async def picture(self, tenant: str, picture: str, wait_s: float) -> bytes:
        deadline_s = now_s() + wait_s
        await self._wait_until_current()
        while True:
            stored = self._tenants[tenant].picture_stored if tenant in self._tenants else asyncio.Event()
            if image := await self._database.read(tenant, "picture", lambda store: store.picture(tenant, picture)):
                return image
            if now_s() >= deadline_s:
                break
            await wait_for_any(stored, timeout_s=min(deadline_s - now_s(), _PICTURE_POLL_S))
        is_behind = any(each.is_behind for each in self._readers(tenant) if each.kind == "pictures")
        raise NotFound(_NO_PICTURE_YET if is_behind else _NO_PICTURE)

    def _on_store_change(self, _: StoreChanged) -> None:
        self.pace.quicken()
        self.tell_once(Tick())

    def _readers(self, tenant: str = "*") -> list[QueueReader]:
        return [reader for name, each in self._tenants.items() if tenant in ("*", name) for reader in each.readers]

    async def _wait_until_current(self) -> None:
        """Or a new tenant could be shown the past of a deleted one that had its name."""
        if not self._is_current.is_set() and not self._database.problem:
            await wait_for_any(self._is_current, timeout_s=_START_WAIT_S)
        if not self._is_current.is_set():
            raise Unavailable(self._database.problem or _STARTING)

    async def _follow_records(self) -> None:
        """Apart from the mailbox, since a write may wait for the database for any time."""
        await self._database.open()
        self.spawn(self._keep_trimming())
        while True:
            await self._records_read.wait()
            self._records_read.clear()
            while deletions := self._unheeded_deletions():
                for tenant, revision in deletions.items():
                    await self._remove_tenant(tenant, revision)
            for tenant in tenant_specs(self._store.records).keys() - self._tenants.keys():
                if not self.leaving:
                    self._start_reading(tenant)
            await self._note_streams()
            if not self._unheeded_deletions():
                self._is_current.set()
            if (wanted := retentions(self._store.records)) != self._retentions:
                self._retentions = wanted
                self._trim_due.set()

    def _unheeded_deletions(self) -> dict[str, int]:
        deletions = tenant_deletions(self._store.records)
        return {tenant: revision for tenant, revision in deletions.items() if self._deletions.get(tenant) != revision}

    async def _remove_tenant(self, tenant: str, revision: int) -> None:
        await self._stop_reading(tenant)  # First, so that none of its batches is written afterwards.
        await self._database.write(lambda store: store.remove_tenant(tenant, revision))
        self._deletions[tenant], self._noted = revision, None
        self._trim_due.set()

    async def _note_streams(self) -> None:
        streams, now = site_streams(self._store.records), wall_s()
        if streams and (streams != self._noted or (streams.specs and now_s() - self._noted_s >= _NOTE_AGAIN_S)):
            await self._database.write(lambda store: store.note_streams(*streams, now))
            self._noted, self._noted_s = streams, now_s()

    async def _keep_trimming(self) -> None:
        """In steps, between which the readers get their turn."""
        while True:
            await wait_for_any(self._trim_due, timeout_s=until_next_tick_s(_TRIM_S))
            self._trim_due.clear()
            self._untrimmed_bytes = 0
            while await self._trim_once():
                pass

    async def _trim_once(self) -> bool:
        wanted, now = self._retentions, wall_s()
        return wanted is not None and await self._database.write(lambda store: store.trim(wanted, now))

    def _start_reading(self, tenant: str) -> None:
        readers = [
            QueueReader(tenant, kind, plane, partial(self._save, tenant, kind), lambda: bool(self._database.problem))
            for kind in HISTORY_KINDS
            for plane in self._data.values()
        ]
        self._tenants[tenant] = _TenantReaders(readers, [self.spawn(reader.run()) for reader in readers])

    async def _stop_reading(self, tenant: str) -> None:
        if running := self._tenants.pop(tenant, None):
            await cancel_all(running.tasks)

    async def _save(self, tenant: str, kind: HistoryKind, bodies: Sequence[bytes]) -> StoredBatch:
        now = wall_s()
        stored = await self._database.write(lambda store: store_batch(store, tenant, kind, bodies, now))
        if stored.skipped:
            self._note_skipped(tenant, kind, stored)
        if kind == "pictures" and (running := self._tenants.get(tenant)):
            running.picture_stored.set()
            running.picture_stored = asyncio.Event()
        self._untrimmed_bytes += sum(map(len, bodies))
        if self._untrimmed_bytes > _TRIM_AFTER_BYTES:
            self._trim_due.set()
        return stored

    def _note_skipped(self, tenant: str, kind: HistoryKind, stored: StoredBatch) -> None:
        before = self._skipped[tenant, kind]
        total = self._skipped[tenant, kind] = before + stored.skipped
        self._skipped_s[tenant] = now_s()
        if total.bit_length() > before.bit_length():  # The 1st, 2nd, 4th...: a flood must not fill the log.
            line = "skipped message number %d of the %s of tenant %s: %s"
            log.warning(line, total, kind, tenant, stored.cause, extra={"tenant": tenant})
