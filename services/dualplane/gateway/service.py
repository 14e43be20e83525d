"""The gateway's actor: starts the controllers, serves HTTP, and stops both in good order."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Never

from prometheus_client import Metric

from dualplane.gateway.controllers.store_cleanup import is_scrubbed
from dualplane.gateway.http.app import create_app
from dualplane.gateway.state.expected_services import has_heard_all
from dualplane.gateway.status.metrics import gateway_metrics
from dualplane.gateway.wiring import Wiring
from dualplane.runtime.control.attempt_checks import answer_attempt_checks
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.plane import STORE_CHANGES, ControlPlane, inbox, output_replies
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import DataPlanes, examine_lanes, ping_any
from dualplane.runtime.data.plane import Topology
from dualplane.runtime.http.server import HttpServer
from dualplane.runtime.net.tls import server_context
from dualplane.runtime.service.base import Service
from dualplane.runtime.service.metrics import gauge
from dualplane.runtime.service.settings import Settings
from dualplane.runtime.service.timing import wait_until
from dualplane.schemas.api.status import ExplainReply
from dualplane.schemas.control.checkup import CheckupReply, Findings
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.control.messages import MeasureReply, StoreChanged
from dualplane.schemas.control.outputs import OutputReply
from dualplane.schemas.errors import Unavailable

log = logging.getLogger(__name__)

_SCRUB_WAIT_S = 10.0
"""A store that takes longer is scrubbed while we serve."""


class Gateway(Service[Never]):
    """The service that users talk to."""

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
        self._http_replies = Counter[int]()
        self._parts: Wiring | None = None

    async def start(self) -> None:
        membership = await self.keep_membership()
        await self._store.refresh()
        parts = Wiring(
            self._settings,
            self.control,
            self._store,
            membership,
            self._data,
            self._topology,
            self.disks,
            self.spawn,
            self.pace,
        )

        def receive(reply: CheckupReply | ExplainReply | MeasureReply) -> None:
            if isinstance(reply, MeasureReply):
                parts.dry_runs.receive(reply)
            else:
                parts.rpc.receive(reply)

        def note_change(_: StoreChanged) -> None:
            self.pace.quicken()
            parts.store_changed.set()

        await self.listen(STORE_CHANGES, note_change, StoreChanged)
        await self.listen(inbox(self.role, self.name), receive, CheckupReply, ExplainReply, MeasureReply)
        await self.listen(output_replies(self.name), parts.outputs.receive, OutputReply)
        await super().start()
        await parts.prepare()
        # Or the first callers would be told that there are no workers.
        await wait_until(lambda: has_heard_all(self._store.records, membership), timeout_s=2.0)
        for controller in parts.controllers:
            self.spawn(controller.run(self.pace))
        self._parts = parts
        await wait_until(lambda: is_scrubbed(self._store), timeout_s=_SCRUB_WAIT_S)
        self.spawn(answer_attempt_checks(self.control, self._store))
        app = create_app(parts.for_routes, parts.authenticator, parts.disks, self._http_replies)
        self.spawn(self.server.serve(app))
        log.info("listening on %s", self.server.url)

    async def wind_down(self) -> None:
        await self.server.stop()
        if parts := self._parts:
            await parts.producers.close_idle(idle_s=0)
            await parts.history.close()
            await parts.health.leave(self.name)

    async def check_ready(self) -> None:
        await super().check_ready()
        if self._parts is None:
            raise Unavailable("it is starting")
        await self._store.refresh()
        await ping_any(self._data)

    async def examine(self, *, throughput: bool) -> Findings:
        lanes = await examine_lanes(self._data, throughput=throughput)
        return (await super().examine(throughput=throughput)).model_copy(update={"lanes": lanes})

    def heartbeat(self) -> Heartbeat:
        room_made_for = self._parts.caps.room_made_for if self._parts else []
        return super().heartbeat().model_copy(update={"room_made_for": room_made_for})

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        if parts := self._parts:
            yield from gateway_metrics(parts.health.status(), parts.brokers, parts.disks.latest(), self._http_replies)
            shedding = parts.history_queues.shedding
            yield gauge("history_shedding", "1 for an hour after a history queue has shed.", shedding, "tenant", "kind")
