"""Connections to RabbitMQ, made on demand, and its errors in dualplane's terms."""

import asyncio
import contextlib
import logging
import ssl
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Literal

import aio_pika
import aiormq.abc
from aio_pika.abc import AbstractConnection
from aiormq import exceptions as amqp
from aiormq.abc import AbstractChannel
from yarl import URL

from dualplane.runtime.addresses import without_credentials
from dualplane.runtime.data import Full, Locked, Missing
from dualplane.runtime.rabbit import layout
from dualplane.schemas.errors import DualplaneError, Forbidden, InvalidInput, Unauthorized, Unavailable

CALL_TIMEOUT_S = 15.0
_CONNECT_TIMEOUT_S = 5.0
_CLOSE_TIMEOUT_S = 3.0

# Or Python would print their tracebacks, for outages that we handle, in programs that have set up no logging.
for _library in ("aio_pika", "aiormq"):
    logging.getLogger(_library).addHandler(logging.NullHandler())

Purpose = Literal["publish", "consume"]
"""A broker alarm stops reading from connections that publish, so acks need one of their own."""


def parse_urls(urls: str) -> list[URL]:
    with contextlib.suppress(ValueError):
        parsed = [URL(url.strip()) for url in urls.split(",")]
        if all(url.scheme in ("amqp", "amqps") and url.host for url in parsed):
            return parsed
    raise InvalidInput("the broker's address must read amqp://USER:PASSWORD@HOST:PORT; check DUALPLANE_AMQP_URL")


class Connections:
    def __init__(
        self,
        urls: str,
        *,
        heartbeat_s: int,
        login: tuple[str, str] | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._urls = parse_urls(urls)
        if login:
            self._urls = [url.with_user(login[0]).with_password(login[1]) for url in self._urls]
        self._where = without_credentials(urls)
        self._heartbeat_s = heartbeat_s
        self._tls = tls
        self._open: dict[tuple[str, Purpose], AbstractConnection] = {}
        self._shared: dict[str, AbstractChannel] = {}
        self._sharing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._connecting: defaultdict[tuple[str, Purpose], asyncio.Lock] = defaultdict(asyncio.Lock)

    async def channel(self, tenant: str, purpose: Purpose) -> AbstractChannel:
        """A new channel. Call it inside `call`."""
        key = (tenant, purpose)
        async with self._connecting[key]:
            connection = self._open.get(key)
            if connection is None or connection.transport is None or connection.transport.connection.is_closed:
                connection = self._open[key] = await self._connect(tenant)
        assert connection.transport is not None
        # aio-pika's own transport: its wrappers would add a task and a copy to every frame.
        return await connection.transport.connection.channel(publisher_confirms=purpose == "publish")

    async def shared_channel(self, tenant: str) -> AbstractChannel:
        """For publishing that needs no lease. Call it inside `call`."""
        async with self._sharing[tenant]:
            if tenant not in self._shared or self._shared[tenant].is_closed:
                self._shared[tenant] = await self.channel(tenant, "publish")
            return self._shared[tenant]

    async def _connect(self, tenant: str) -> AbstractConnection:
        for attempts_left in reversed(range(len(self._urls))):
            url = self._urls[0].with_path(f"/{layout.vhost(tenant)}").update_query(heartbeat=self._heartbeat_s)
            try:
                return await aio_pika.connect(url, timeout=_CONNECT_TIMEOUT_S, ssl_context=self._tls)
            except (OSError, TimeoutError):
                self._urls.append(self._urls.pop(0))
                if not attempts_left:
                    raise
        raise AssertionError("there is always one address")

    @contextlib.asynccontextmanager
    async def call(self) -> AsyncIterator[None]:
        """Gives the broker calls inside a deadline, and translates their errors."""
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                yield
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            # aiormq ends the calls on a closing connection by cancelling them.
            raise Unavailable(f"the connection to RabbitMQ at {self._where} closed") from None
        except DualplaneError:
            raise
        except Exception as error:  # noqa: BLE001 - aiormq can raise even a bare Exception as it closes.
            raise self._translate(error) from None

    def _translate(self, error: Exception) -> DualplaneError:
        text = str(error)
        match error:
            case amqp.PublishError() | amqp.ChannelNotFoundEntity():
                return Missing("the queue does not exist on the broker")
            case amqp.DeliveryError():
                return Full("the queue is full")
            case amqp.ChannelAccessRefused() if "exclusive" in text:
                return Locked("someone else holds the queue")
            case amqp.ChannelAccessRefused():
                return Forbidden("RabbitMQ does not let this token use that queue")
            case amqp.ProbableAuthenticationError():
                return Unauthorized(f"RabbitMQ at {self._where} refused the credentials; check or renew them")
            case amqp.InvalidFrameError() | amqp.ConnectionClosed() if "Connection.Close" in text or "vhost" in text:
                return Missing("RabbitMQ has no such tenant, or does not let this token use it")
        return Unavailable(
            f"cannot reach RabbitMQ at {self._where} ({text or 'no answer'}); check that it runs and its address"
        )

    async def close_channel(self, channel: AbstractChannel) -> None:
        try:
            async with self.call(), asyncio.timeout(_CLOSE_TIMEOUT_S):
                await channel.close()
        except DualplaneError:
            # Or the broker might keep a lock that nobody here knows of.
            await self._close(channel.connection)

    async def close(self) -> None:
        connections, self._open = self._open, {}
        await asyncio.gather(*(self._close(connection) for connection in connections.values()))

    async def _close(self, connection: AbstractConnection | aiormq.abc.AbstractConnection) -> None:
        with contextlib.suppress(DualplaneError):
            async with self.call(), asyncio.timeout(_CLOSE_TIMEOUT_S):
                await connection.close()
