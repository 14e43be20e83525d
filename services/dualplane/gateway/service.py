"""The gateway's actor: keeps its copy of the cluster current, mends the broker's queues, and serves HTTP."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Iterator

from prometheus_client import Metric

from dualplane.gateway.controllers.scrubbing import is_scrubbed, scrub
from dualplane.gateway.controllers.tombstones import Sweeper
from dualplane.gateway.desk import Desk
from dualplane.gateway.http.app import create_app
from dualplane.gateway.outputs.upkeep import tidy_outputs
from dualplane.gateway.status.metrics import gateway_metrics
from dualplane.runtime.control.attempt_checks import answer_attempt_checks
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.plane import STORE_CHANGES, Conflict, ControlPlane, inbox
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import DataPlanes, examine_lanes, ping_any
from dualplane.runtime.data.plane import Topology
from dualplane.runtime.http.server import HttpServer
from dualplane.runtime.net.tls import server_context
from dualplane.runtime.service.base import Service, Tick
from dualplane.runtime.service.settings import Settings
from dualplane.runtime.service.timing import wait_until
from dualplane.schemas.api.causes import STORE_DOWN
from dualplane.schemas.api.explanation import ExplainReply
from dualplane.schemas.control.checkup import CheckupReply, Findings
from dualplane.schemas.control.messages import MeasureReply, StoreChanged
from dualplane.schemas.errors import Unavailable

log = logging.getLogger(__name__)

_TICK_S = 1.0
_UPKEEP_S = 5.0
_JOBS_S = 0.5
_TURNS_A_SWEEP = 60
_FIRST_HEARTBEATS_S = 0.3
_SCRUB_WAIT_S = 10.0
"""A store that takes longer is scrubbed while we serve."""


class Gateway(Service[Tick]):
    role = "gateway"

    def __init__(self, settings: Settings, control: ControlPlane, data: DataPlanes, topology: Topology) -> None:
        super().__init__(settings.name, control)
        self.server = HttpServer(settings.host, settings.port, server_context(settings.tls_cert, settings.tls_key))
        self._settings = settings
        self._data = data
        self._topology = topology
        keys = Keys.of(self.role, settings)
        keys.make_missing()
        self._store = Store(control, keys)
        self._desk: Desk | None = None

    async def start(self) -> None:
        membership = await self.keep_membership()
        await self._store.refresh()
        desk = Desk(self._settings, self.control, self._store, membership, self._data, self._topology, self.spawn)
        await self.listen(STORE_CHANGES, lambda _: self.tell_once(Tick()), StoreChanged)
        await self.listen(inbox(self.role, self.name), desk.receive, CheckupReply, ExplainReply, MeasureReply)
        await super().start()
        await desk.admin_token.start()
        await desk.editor.repair_queues()
        with contextlib.suppress(Unavailable):  # The upkeep tries again, and reports it.
            await desk.broker_users.reconcile()
        # Or the first callers would be told that there are no workers.
        await wait_until(lambda: membership.listened_s >= _FIRST_HEARTBEATS_S, timeout_s=2.0)
        self._desk = desk
        self.spawn(self._keep_scrubbed(desk))
        await wait_until(lambda: is_scrubbed(self._store), timeout_s=_SCRUB_WAIT_S)
        self.every(_TICK_S, Tick())
        self.spawn(desk.disks.run())
        self.spawn(desk.health.run())
        self.spawn(desk.backlogs.run())
        self.spawn(answer_attempt_checks(self.control, self._store))
        self.spawn(self._keep_up(desk))
        self.spawn(self._keep_up_jobs(desk))
        self.spawn(desk.previews.run())
        self.spawn(desk.outputs.run())
        self.spawn(self.server.serve(create_app(desk)))
        log.info("listening on %s", self.server.url)

    async def handle(self, message: Tick) -> None:
        if self._desk is None:
            return
        await self._desk.health.attempt("reading the store", self._store.refresh(), STORE_DOWN, "NATS")
        if not self.leaving:
            self._desk.outputs.reconcile()

    async def wind_down(self) -> None:
        await self.server.stop()
        if self._desk:
            await self._desk.outputs.close()
            await self._desk.relay.hang_up_idle(idle_s=0)
            await self._desk.health.leave(self.name)

    async def check_ready(self) -> None:
        await super().check_ready()
        if self._desk is None:
            raise Unavailable("it is starting")
        await self._store.refresh()
        await ping_any(self._data)

    async def examine(self, *, throughput: bool) -> Findings:
        lanes = await examine_lanes(self._data, throughput=throughput)
        return (await super().examine(throughput=throughput)).model_copy(update={"lanes": lanes})

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        if self._desk:
            yield from gateway_metrics(self._desk)

    async def _keep_up(self, desk: Desk) -> None:
        """Apart from the mailbox, so that a slow RabbitMQ does not leave our records stale."""
        while True:
            await asyncio.sleep(_UPKEEP_S)
            await desk.health.attempt("RabbitMQ", desk.editor.repair_queues())
            await desk.health.attempt("the admin token", desk.admin_token.reconcile())
            await desk.health.attempt("RabbitMQ's users", desk.broker_users.reconcile())
            await desk.health.attempt("the queues of edited outputs", tidy_outputs(desk.editor, desk.outputs.queues))
            await desk.relay.hang_up_idle()

    async def _keep_scrubbed(self, desk: Desk) -> None:
        while True:
            await desk.health.attempt("secrets in clear", scrub(self._store, self.control, desk.editor.editing))
            await asyncio.sleep(_UPKEEP_S)

    async def _keep_up_jobs(self, desk: Desk) -> None:
        sweeper = Sweeper(self._store)
        for turn in itertools.count(1):
            await asyncio.sleep(_JOBS_S)
            with contextlib.suppress(Conflict, Unavailable):  # The next turn tries again.
                await sweeper.attend()
            await desk.health.attempt("video jobs", desk.video_jobs.reconcile())
            if turn % _TURNS_A_SWEEP == 0:
                await desk.video_jobs.sweep()
