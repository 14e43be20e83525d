"""The outputs service's actor: reads the stored outputs, and answers gateways. Sending needs neither."""

from collections.abc import Iterator

from prometheus_client import Metric

from dualplane.outputs.manager import OutputManager
from dualplane.outputs.rejected import RejectedMessages
from dualplane.outputs.stats import StatsStore
from dualplane.runtime.control.keys import OUTPUTS_BROKER_USER, Keys
from dualplane.runtime.control.plane import STORE_CHANGES, ControlPlane, inbox, output_replies
from dualplane.runtime.control.store import Store
from dualplane.runtime.data.brokers import DataPlanes, examine_lanes, ping_any
from dualplane.runtime.service.base import Service, Tick
from dualplane.runtime.service.settings import Settings
from dualplane.runtime.service.timing import wait_until
from dualplane.schemas.api.outputs import OutputList
from dualplane.schemas.codec import Value
from dualplane.schemas.control.checkup import Findings
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.control.messages import StoreChanged
from dualplane.schemas.control.outputs import PART_BYTES, OutputReply, OutputRequest
from dualplane.schemas.errors import DualplaneError, InvalidInput, NotFound, Unavailable
from dualplane.schemas.records.cluster import OutputRecord

_TICK_S = 1.0
_MAX_REQUESTS = 64
_KEY_WAIT_S = 60.0
"""For a gateway that starts beside us to make the key."""


async def broker_login(settings: Settings) -> tuple[str, str] | None:
    """The login that gateways make for us, which only reads outputs' queues. None if the address has its own."""
    if "@" in settings.required("amqp_url"):
        return None
    keys = Keys.of("outputs", settings)
    await wait_until(lambda: bool(keys.find("outputs")), _KEY_WAIT_S)
    if password := keys.outputs_broker_password():
        return OUTPUTS_BROKER_USER, password
    raise InvalidInput("this service needs the gateway's DUALPLANE_OUTPUTS_KEY, or its file keys/outputs in DIR")


class OutputsService(Service[Tick]):
    """Sends every output's events to its endpoint."""

    role = "outputs"

    def __init__(self, settings: Settings, control: ControlPlane, data: DataPlanes) -> None:
        super().__init__(settings.name, control)
        self._data = data
        self._store = Store(control, Keys.of(self.role, settings))
        self._store_outage: str | None = None
        self._stats = StatsStore(settings.dir)
        self._manager = OutputManager(self._store.records, data, self._stats, self.spawn, settings.tls_ca)
        self._rejected = RejectedMessages(self._stats)
        self._open_requests = 0

    async def start(self) -> None:
        await self._stats.save()  # It reads the totals, so that our first report has them.
        await self.listen(STORE_CHANGES, lambda _: self.tell_once(Tick()), StoreChanged)
        await self.listen(inbox(self.role, self.name), self._receive, OutputRequest)
        await super().start()
        self.spawn(self._manager.keep_saving())
        self.every(_TICK_S, Tick())

    async def handle(self, message: Tick) -> None:
        try:
            await self._reconcile()
            self._store_outage = None
        except Unavailable as error:
            self._store_outage = str(error)

    async def wind_down(self) -> None:
        await self._manager.close()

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
        yield from self._manager.metrics()

    async def _reconcile(self) -> None:
        await self._store.refresh()
        if not self.leaving:
            self._manager.reconcile()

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
            return OutputList(outputs=self._manager.describe())
        if self._open_requests > _MAX_REQUESTS:
            raise Unavailable("the outputs service is busy with other requests; try again in a moment")
        await self._reconcile()  # The gateway may have just edited the output.
        match request.action:
            case "rejected":
                return await self._rejected.page(request.output, request.after)
            case "resend" if record := self._store.records.of(OutputRecord).get(request.output):
                sink = self._manager.make_sink(record)
                return await self._rejected.resend(request.output, sink, request.after, request.only_id)
            case "discard":
                return await self._rejected.discard(request.output, request.only_id)
            case "retire":
                await self._manager.retire(request.output)
            case _:
                raise NotFound(f"output {request.output} was just deleted; see `dualplane output list`")
        return None
