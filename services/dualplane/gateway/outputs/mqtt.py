"""Publishes to an MQTT broker with QoS 1, over a connection that is made again for ever."""

import asyncio
import contextlib
import logging
import random
import secrets
import ssl

import aiomqtt

from dualplane.gateway.outputs.parcels import Parcel
from dualplane.gateway.outputs.sink import CALL_TIMEOUT_S, Undelivered, describe, pause_s
from dualplane.runtime.timing import first_to_end, wait_until
from dualplane.schemas.names import name_of, tenant_of
from dualplane.schemas.outputs import OutputSpec

_DEFAULT_PREFIX = "dualplane"
_KEEPALIVE_S = 15
_GOODBYE_S = 1.0
_MAX_BACKOFF_STEPS = 4
_LOGIN_REFUSED = (4, 5, 134, 135)  # As MQTT 3.1.1 and 5 number them.
_ESCAPES = str.maketrans({character: f"%{ord(character):02X}" for character in "%+#/"})

_quiet = logging.Logger("mqtt", logging.CRITICAL + 1)  # We report what it would, in our own words.


def topic_of(prefix: str, parcel: Parcel) -> str:
    levels = (tenant_of(parcel.stream), name_of(parcel.stream), parcel.type)
    return "/".join([prefix, *(level.translate(_ESCAPES) for level in levels)])


def _stop_if_cancelled() -> None:
    """aiomqtt waits with `wait_for`, which on Python 3.11 swallows a cancellation that coincides with the answer."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


class Mqtt:
    def __init__(self, spec: OutputSpec, tls: ssl.SSLContext) -> None:
        self.trouble: str | None = None
        self._endpoint = spec.endpoint
        self._prefix = spec.topic or _DEFAULT_PREFIX
        self._tls = tls if self._endpoint.is_tls else None
        self._client: aiomqtt.Client | None = None
        self._broken = asyncio.Event()
        self._failures = 0

    async def run(self) -> None:
        while True:
            try:
                await self._probe()
                await self._stay_connected()
            except (aiomqtt.MqttError, OSError) as error:
                is_login = isinstance(error, aiomqtt.MqttCodeError) and error.rc in _LOGIN_REFUSED
                self.trouble = "it refuses the login; check username and password" if is_login else describe(error)
            _stop_if_cancelled()
            self._failures += 1
            await asyncio.sleep(pause_s(min(self._failures, _MAX_BACKOFF_STEPS), random.random()))

    async def send(self, parcel: Parcel) -> None:
        await wait_until(lambda: self._client is not None, CALL_TIMEOUT_S)
        client, broken = self._client, self._broken
        if client is None:
            raise Undelivered(self.trouble or describe(TimeoutError()))

        async def fail_when_broken() -> None:
            await broken.wait()
            raise aiomqtt.MqttError

        try:
            await first_to_end(client.publish(topic_of(self._prefix, parcel), parcel.body, qos=1), fail_when_broken())
        except aiomqtt.MqttError as error:
            broken.set()
            raise Undelivered(describe(error)) from None

    async def _probe(self) -> None:
        """aiomqtt connects in the loop's shared threads, which hosts that do not answer would use up."""
        async with asyncio.timeout(CALL_TIMEOUT_S):
            _, writer = await asyncio.open_connection(self._endpoint.host, self._endpoint.port, ssl=self._tls)
        writer.transport.abort()

    async def _stay_connected(self) -> None:
        client = aiomqtt.Client(
            self._endpoint.host,
            self._endpoint.port,
            username=self._endpoint.username,
            password=self._endpoint.password,
            identifier=f"dualplane{secrets.token_hex(7)}",
            tls_context=self._tls,
            timeout=CALL_TIMEOUT_S,
            keepalive=_KEEPALIVE_S,
            logger=_quiet,
        )
        self._broken = broken = asyncio.Event()

        async def until_disconnected() -> None:
            async for _ in client.messages:
                pass

        async def until_broken() -> None:
            await broken.wait()

        # Not `async with`: that leaves a half-made connection open, and a failed goodbye would hide a cancellation.
        try:
            await client.__aenter__()
            _stop_if_cancelled()
            self._client, self.trouble, self._failures = client, None, 0
            await first_to_end(until_disconnected(), until_broken())
        finally:
            self._client = None
            broken.set()
            with contextlib.suppress(aiomqtt.MqttError, OSError):
                async with asyncio.timeout(_GOODBYE_S):
                    await client.__aexit__(None, None, None)
