"""A connection to a cluster: the gateway says where things are, and frames and results go through the broker."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable
from datetime import date
from pathlib import Path
from typing import Literal

from dualplane.client.gateway import MODEL_TIMEOUT_S, GatewayClient, route
from dualplane.client.history import BEHIND, Names, Order, When, history_query
from dualplane.client.images import Channels, Image, encoded
from dualplane.client.jobs import Jobs
from dualplane.client.stream import GatewayRunManager, Stream, reporting_blockage
from dualplane.policy.streams.overload import Throttle
from dualplane.runtime.data.brokers import DataPlanes, close_all
from dualplane.runtime.delivery.producer import Producer
from dualplane.runtime.delivery.subscriber import Subscriber, subscriber_for
from dualplane.runtime.net.addresses import apply_lanes
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api import bodies
from dualplane.schemas.api.history import MAX_EVENTS_A_PAGE, Counts, EventPage, Outcomes, StoredEvent, Uptime
from dualplane.schemas.api.status import Explanation, Status, SubscriptionList, SubscriptionStatus
from dualplane.schemas.api.usage import Period, UsageReport
from dualplane.schemas.errors import DualplaneError, InvalidInput, NotFound, validated
from dualplane.schemas.names import checked, scoped_name, subscription_name, tenant_of
from dualplane.schemas.site.spec import Delivery
from dualplane.schemas.wire.results import Event, Result

log = logging.getLogger(__name__)

PlanesFactory = Callable[[bodies.Broker], DataPlanes]

_HEARTBEAT_S = 10  # Generous, since the user's code shares our event loop.

_STATUS_TIMEOUT_S = 10.0
"""The gateway answers from memory, so one that takes longer is stuck."""
_PICTURE_LAG_S = 60.0
"""The picture of an older event is not waited for."""


@contextlib.asynccontextmanager
async def connect(
    url: str | None = None, token: str | None = None, *, tls_ca: Path | str | None = None, lanes: str | None = None
) -> AsyncIterator["Cluster"]:
    """Connects to a cluster, for an `async with` block.

    The arguments default to `DUALPLANE_URL`, `DUALPLANE_TOKEN`, `DUALPLANE_TLS_CA` and `DUALPLANE_LANES`.
    """
    async with contextlib.aclosing(Cluster(GatewayClient(url, token, tls_ca), lanes=lanes)) as cluster:
        yield cluster


class Cluster:
    """A cluster, as `connect` yields it. Its calls raise a `DualplaneError` that names the cause and the fix."""

    def __init__(
        self,
        gateway: GatewayClient,
        make_planes: PlanesFactory | None = None,
        *,
        lanes: str | None = None,
        throttle: type[Throttle] = Throttle,
    ) -> None:
        self.jobs = Jobs(gateway)
        self._gateway = gateway
        self._make_planes = make_planes or self._rabbit_planes
        self._lanes = lanes or os.environ.get("DUALPLANE_LANES")
        self._throttle = throttle
        self._planes: dict[bodies.Broker, DataPlanes] = {}

    @contextlib.asynccontextmanager
    async def publish(
        self,
        stream: str,
        *,
        model: str | None = None,
        delivery: Delivery | None = None,
        fps: float | None = None,
        deadline: float | str | None = None,
        priority: int | None = None,
        min_fps: float | None = None,
        track: bool | None = None,
    ) -> AsyncIterator[Stream]:
        """Opens a stream for sending, and yields it once a worker is ready for it.

        `stream` is `TENANT/NAME`. One that does not exist is created, and then needs a `model`. Raises `Refused` if
        the options contradict the site file, if the cluster has no capacity, or if the stream has another producer.
        """
        name = checked(scoped_name, stream)
        options = validated(
            bodies.StreamOptions,
            model=model,
            delivery=delivery,
            fps=fps,
            deadline=deadline,
            priority=priority,
            min_fps=min_fps,
            track=track,
        )
        location = await self._gateway.ask(
            bodies.StreamLocation, "PUT", route("streams", name), options, timeout_s=MODEL_TIMEOUT_S
        )
        planes, run_manager = self._planes_of(location.broker), GatewayRunManager(name, self._gateway)
        producer = Producer(name, location.queue, planes, run_manager, throttle=self._throttle)
        await producer.open()
        async with contextlib.aclosing(producer), reporting_blockage(producer, self._gateway):
            yield Stream(producer, "lossless" if location.queue.lossless else "live")

    @contextlib.asynccontextmanager
    async def subscribe(self, pattern: str, *, durable: str | None = None) -> AsyncIterator[AsyncIterator[Result]]:
        """Yields an iterator over the results of the streams that match `pattern`, such as `shop/*`.

        It gives each frame's outcome once and in order, from now on. With a name as `durable`, results also collect
        while nobody reads. The next reader carries on after the last result taken, or, if this block ends with an
        exception, a little before it.
        """
        wanted = validated(bodies.Subscribe, pattern=pattern, durable=durable)
        location = await self._gateway.ask(bodies.SubscriptionLocation, "POST", "subscriptions", wanted)

        async def ask(again: bodies.Subscribe) -> list[bodies.Feed]:
            return (await self._gateway.ask(bodies.SubscriptionLocation, "POST", "subscriptions", again)).feeds

        subscriber = subscriber_for(wanted, location.feeds, location.reader, self._planes_of(location.broker), ask)
        await subscriber.open()
        all_handled = False
        try:
            yield subscriber
            all_handled = True
            if durable is not None:
                await self._save_cursors(durable, subscriber)
        finally:
            await subscriber.close(all_handled=all_handled)

    async def infer(self, image: Image, *, model: str, tenant: str | None = None, channels: Channels = "bgr") -> Result:
        """Runs a model on one image, outside any stream. The image is as for `Stream.send`."""
        data = await asyncio.to_thread(encoded, image, channels)
        query = {"model": model} | ({"tenant": tenant} if tenant else {})
        return await self._gateway.ask(Result, "POST", "infer", data, query=query, timeout_s=MODEL_TIMEOUT_S)

    async def status(self) -> Status:
        """The workers, streams, subscriptions and problems, as `dualplane status --json` prints them."""
        return await self._gateway.ask(Status, "GET", "status", timeout_s=_STATUS_TIMEOUT_S)

    async def subscriptions(self) -> list[SubscriptionStatus]:
        """The durable subscriptions, each with its backlog, its reader and its owner."""
        return (await self._gateway.ask(SubscriptionList, "GET", "subscriptions")).subscriptions

    async def explain(self, stream: str) -> Explanation:
        """Why a stream runs where it does, where its time goes, why frames were shed, and its last moves."""
        path = route("streams", checked(scoped_name, stream), "explanation")
        return await self._gateway.ask(Explanation, "GET", path)

    async def usage(
        self, *, since: date | str | None = None, until: date | str | None = None, by_day: bool = False
    ) -> UsageReport:
        """Each tenant's device-seconds, frames and bytes. The days are UTC and inclusive; by default this month's."""
        period = validated(Period, since=since, until=until, by_day=by_day)
        return await self._gateway.ask(
            UsageReport, "GET", "usage", query=period.model_dump(mode="json", exclude_none=True)
        )

    async def events(
        self,
        stream: str | None = None,
        *,
        since: When = None,
        until: When = None,
        type: Names = None,
        zone: Names = None,
        line: Names = None,
        label: Names = None,
        muted: bool = False,
        order: Order = "newest",
        limit: int | None = None,
    ) -> AsyncIterator[StoredEvent]:
        """Iterates over the stored events of the streams that match `stream`: all of them, or the first `limit`.

        A time is a `datetime`, a whole `date`, an age, a Unix time, or text such as `03:10`, `yesterday` or `2h`.
        Without a time zone it is in the site's. `muted` adds those that a zone's cool-down held back.
        """
        filters = {"type": type, "zone": zone, "line": line, "label": label}
        query, count = history_query(stream, since, until, **filters, muted=muted, order=order), 0
        while count != limit:
            query["limit"] = str(MAX_EVENTS_A_PAGE if limit is None else min(limit - count, MAX_EVENTS_A_PAGE))
            page = await self._gateway.ask(EventPage, "GET", "events", query=query)
            if page.behind and not count:
                log.warning(BEHIND)
            for event in page.events:
                yield event
            if page.next is None:
                return
            query["cursor"], count = page.next, count + len(page.events)

    async def event_page(
        self,
        stream: str | None = None,
        *,
        since: When = None,
        until: When = None,
        type: Names = None,
        zone: Names = None,
        line: Names = None,
        label: Names = None,
        muted: bool = False,
        order: Order = "newest",
        limit: int = 100,
        cursor: str | None = None,
    ) -> EventPage:
        """One page of `events`. For the next, give its `next` as `cursor`, and the other arguments as before."""
        filters = {"type": type, "zone": zone, "line": line, "label": label}
        query = history_query(stream, since, until, **filters, muted=muted, order=order, limit=limit, cursor=cursor)
        return await self._gateway.ask(EventPage, "GET", "events", query=query)

    async def picture(self, event: Event, *, stream: str | None = None) -> bytes:
        """A JPEG of the event's frame. An event from `subscribe` also needs its result's `stream`."""
        if isinstance(event, StoredEvent):
            stream = event.stream
        if stream is None:
            raise InvalidInput("this event does not name its stream; add stream=result.stream")
        if event.picture is None:
            raise NotFound("this event has no picture; look at `event.picture` first")
        is_old = isinstance(event, StoredEvent) and wall_s() - event.captured_at > _PICTURE_LAG_S
        path = route("pictures", f"{tenant_of(checked(scoped_name, stream))}/{event.picture}")
        return await self._gateway.call("GET", path, query={"wait_s": "0"} if is_old else None)

    async def counts(
        self,
        stream: str | None = None,
        *,
        since: When = None,
        until: When = None,
        by: Literal["hour", "day"] = "hour",
        zone: Names = None,
        line: Names = None,
        label: Names = None,
        total: bool = False,
    ) -> Counts:
        """Visits and crossings, by default today's. A figure is None, and not zero, if nothing was watched then.

        `total` adds up the zones and lines of one name over all the streams.
        """
        query = history_query(stream, since, until, by=by, zone=zone, line=line, label=label, total=total)
        return await self._gateway.ask(Counts, "GET", "counts", query=query)

    async def uptime(self, stream: str | None = None, *, since: When = None, until: When = None) -> Uptime:
        """For how long each stream was up, and when and why it was down. By default, today."""
        return await self._gateway.ask(Uptime, "GET", "uptime", query=history_query(stream, since, until))

    async def outcomes(
        self,
        stream: str | None = None,
        *,
        since: When = None,
        until: When = None,
        by: Literal["total", "stream", "minute"] = "stream",
    ) -> Outcomes:
        """How many frames had each status. By default, today."""
        return await self._gateway.ask(Outcomes, "GET", "outcomes", query=history_query(stream, since, until, by=by))

    async def delete_stream(self, stream: str, *, force: bool = False) -> None:
        """Deletes the stream `TENANT/NAME`. Without `force`, it is refused while lossless frames are waiting."""
        await self._gateway.call("DELETE", route("streams", checked(scoped_name, stream)), query={"force": force})

    async def delete_subscription(self, subscription: str, *, force: bool = False) -> None:
        """Deletes the durable subscription `TENANT/NAME`. Without `force`, it must have no backlog and no reader."""
        path = route("subscriptions", checked(scoped_name, subscription))
        await self._gateway.call("DELETE", path, query={"force": force})

    async def aclose(self) -> None:
        """Closes every connection. `connect` does this at the end of its block."""
        await asyncio.gather(*map(close_all, self._planes.values()))
        await self._gateway.aclose()

    async def _save_cursors(self, durable: str, subscriber: Subscriber) -> None:
        for tenant in subscriber.tenants:
            cursor = bodies.Cursor.model_construct(positions=subscriber.sequencer.cursor(tenant))
            try:
                await self._gateway.call(
                    "PUT", route("subscriptions", subscription_name(tenant, durable), "cursor"), cursor
                )
            except DualplaneError as error:
                log.warning("the next reader of %s may see a few results again: %s", durable, error)

    def _planes_of(self, broker: bodies.Broker) -> DataPlanes:
        if broker not in self._planes:
            self._planes[broker] = self._make_planes(broker)
        return self._planes[broker]

    def _rabbit_planes(self, broker: bodies.Broker) -> DataPlanes:
        from dualplane.runtime.data.rabbit.plane import rabbit_planes  # Only now, since many programs need no broker.

        urls, login = apply_lanes(broker.url, self._lanes), (broker.username, self._gateway.token)
        return rabbit_planes(urls, heartbeat_s=_HEARTBEAT_S, login=login, tls=self._gateway.tls)
