"""Publishes to an MQTT broker with QoS 1, over a connection that is made again for ever."""

import asyncio
import contextlib
import logging
import random
import secrets
import ssl
from typing import Any

import aiomqtt
from paho.mqtt.reasoncodes import ReasonCode

from dualplane.outputs import sink
from dualplane.outputs.sink import CALL_TIMEOUT_S, TRIES_IF_BROKEN, OutputMessage, SendFailed, describe_failure
from dualplane.runtime.service.timing import first_to_end, wait_for_any, wait_until
from dualplane.schemas.names import name_of, tenant_of
from dualplane.schemas.site.outputs import DEFAULT_TOPIC, OutputSpec

log = logging.getLogger(__name__)

_KEEPALIVE_S = 15
_DISCONNECT_S = 1.0
_MAX_BACKOFF_STEPS = 4
_LOGIN_REFUSED = (4, 5, 134, 135)  # As MQTT 3.1.1 and 5 number them.
_WRONG_LOGIN = "it refuses the login; check username and password"
_VERSION_REFUSED = (1, 132)
_FIRST_FAILURE_CODE = 128
_CODE_OFFSET = 2  # In a PUBACK, after the packet's id.
_QUOTA_EXCEEDED = 151
_REJECTIONS = {
    135: "its access list forbids the topic; allow the output's user to publish there",
    144: "it does not accept the topic's name; change the output's topic",
    149: "it finds the message too large; raise its limit",
    153: "it does not accept the payload's format; see its log",
}
_HANG_UPS_BEFORE_FALLBACK = 2  # One may be a restart, and MQTT 3.1.1 hides what the broker refuses.
_ESCAPES = str.maketrans({character: f"%{ord(character):02X}" for character in "%+#/"})

_quiet = logging.Logger("mqtt", logging.CRITICAL + 1)  # We report what it would, in our own words.


def topic_of(prefix: str, stream: str, *more: str) -> str:
    levels = (tenant_of(stream), name_of(stream), *more)
    return "/".join([prefix, *(level.translate(_ESCAPES) for level in levels)])


def refusal(code: int) -> SendFailed:
    """For a reason code of MQTT 5. An access list goes by topic, so what it forbids must not hold up the rest."""
    if code in _REJECTIONS:
        return SendFailed(_REJECTIONS[code], tries=1)
    if code == _QUOTA_EXCEEDED:
        return SendFailed("its quota is used up; raise it, or check that its subscribers keep up")
    return SendFailed(f"it answers with the reason code {code}; see its log", tries=TRIES_IF_BROKEN)


class _ReasonCodeClient(aiomqtt.Client):
    """Keeps the reason codes, which aiomqtt throws away."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.connect_code = 0
        self.publish_code = 0
        self.disconnect_code = 0
        self.hung_up = asyncio.Event()
        self._handle_ack = self._client._handle_pubackcomp
        self._client._handle_pubackcomp = self._take_publish_code  # type: ignore[method-assign]

    def _take_publish_code(self, cmd: Any) -> Any:
        """Before paho, which hangs up on a code that MQTT does not list for a PUBACK. Mosquitto sends 149."""
        packet = self._client._in_packet["packet"]
        self.publish_code = packet[_CODE_OFFSET] if len(packet) > _CODE_OFFSET else 0
        if self.publish_code >= _FIRST_FAILURE_CODE:
            packet[_CODE_OFFSET] = _FIRST_FAILURE_CODE
        return self._handle_ack(cmd)

    def _on_connect(
        self, client: Any, userdata: Any, flags: Any, reason_code: ReasonCode, properties: Any = None
    ) -> None:
        self.connect_code = reason_code.value
        super()._on_connect(client, userdata, flags, reason_code, properties)

    def _on_disconnect(
        self, client: Any, userdata: Any, flags: Any, reason_code: ReasonCode, properties: Any = None
    ) -> None:
        self.disconnect_code = self.disconnect_code or reason_code.value
        self.hung_up.set()
        super()._on_disconnect(client, userdata, flags, reason_code, properties)


class _HungUp(aiomqtt.MqttError):
    """The broker closed the connection without answering the login."""


def _stop_if_cancelled() -> None:
    """aiomqtt waits with `wait_for`, which on Python 3.11 swallows a cancellation that coincides with the answer."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


class MqttSink:
    """Publishes one message at a time, and waits for the broker's acknowledgement."""

    def __init__(self, spec: OutputSpec, tls: ssl.SSLContext) -> None:
        self.problem: str | None = None
        self._endpoint = spec.endpoint
        self._prefix = spec.topic or DEFAULT_TOPIC
        self._picture_prefix = spec.picture_topic
        self._tls = tls if self._endpoint.is_tls else None
        self._client: _ReasonCodeClient | None = None
        self._broken = asyncio.Event()
        self._failures = 0

    async def run(self) -> None:
        while True:
            try:
                await self._probe()
                await self._connect()
            except (aiomqtt.MqttError, OSError) as error:
                is_login = isinstance(error, aiomqtt.MqttCodeError) and error.rc in _LOGIN_REFUSED
                self.problem = _WRONG_LOGIN if is_login else describe_failure(error)
            _stop_if_cancelled()
            self._failures += 1
            await asyncio.sleep(sink.retry_pause_s(min(self._failures, _MAX_BACKOFF_STEPS), random.random()))

    async def send(self, message: OutputMessage) -> None:
        if self._picture_prefix and message.jpeg:  # First, so that whatever the event sets off finds it there.
            await self._publish(topic_of(self._picture_prefix, message.stream), message.jpeg)
        await self._publish(topic_of(self._prefix, message.stream, message.type), message.body)

    async def _publish(self, topic: str, payload: bytes) -> None:
        await wait_until(lambda: self._client is not None and not self._broken.is_set(), CALL_TIMEOUT_S)
        client, broken = self._client, self._broken
        if client is None:
            raise SendFailed(self.problem or describe_failure(TimeoutError()))

        async def fail_when_broken() -> None:
            await broken.wait()
            raise aiomqtt.MqttError

        try:
            await first_to_end(client.publish(topic, payload, qos=1), fail_when_broken())
        except aiomqtt.MqttError as error:
            broken.set()
            if client.disconnect_code in _REJECTIONS:
                raise refusal(client.disconnect_code) from None
            # Hanging up is the only way in which some brokers refuse a message.
            tries = TRIES_IF_BROKEN if client.hung_up.is_set() else None
            raise SendFailed(describe_failure(error), tries=tries) from None
        if client.publish_code >= _FIRST_FAILURE_CODE:
            raise refusal(client.publish_code)

    async def _probe(self) -> None:
        """aiomqtt connects in the loop's shared threads, which hosts that do not answer would use up."""
        async with asyncio.timeout(CALL_TIMEOUT_S):
            _, writer = await asyncio.open_connection(self._endpoint.host, self._endpoint.port, ssl=self._tls)
        writer.transport.abort()

    async def _connect(self) -> None:
        """Each connection tries MQTT 5 first. A broker without it says so, or hangs up."""
        for _ in range(_HANG_UPS_BEFORE_FALLBACK):
            try:
                await self._stay_connected(aiomqtt.ProtocolVersion.V5)
                return
            except _HungUp:
                continue
            except aiomqtt.MqttCodeError as error:
                if error.rc not in _VERSION_REFUSED:
                    raise
                break
        await self._stay_connected(aiomqtt.ProtocolVersion.V311)

    async def _stay_connected(self, version: aiomqtt.ProtocolVersion) -> None:
        client = _ReasonCodeClient(
            self._endpoint.host,
            self._endpoint.port,
            username=self._endpoint.username,
            password=self._endpoint.password,
            identifier=f"dualplane{secrets.token_hex(7)}",
            protocol=version,
            tls_context=self._tls,
            timeout=CALL_TIMEOUT_S,
            keepalive=_KEEPALIVE_S,
            logger=_quiet,
        )
        self._broken = broken = asyncio.Event()

        async def until_disconnected() -> None:
            async for _ in client.messages:
                pass

        # Not `async with`: that leaves a half-made connection open, and a failed disconnect would hide a cancellation.
        try:
            await first_to_end(client.__aenter__(), wait_for_any(client.hung_up))
            _stop_if_cancelled()
            if client.hung_up.is_set():
                raise aiomqtt.MqttCodeError(client.connect_code) if client.connect_code else _HungUp()
            if version != aiomqtt.ProtocolVersion.V5:
                log.info("an MQTT broker lacks version 5, so it cannot tell when its access list forbids a message")
            self._client, self.problem, self._failures = client, None, 0
            await first_to_end(until_disconnected(), wait_for_any(broken))
        finally:
            self._client = None
            broken.set()
            with contextlib.suppress(aiomqtt.MqttError, OSError):
                async with asyncio.timeout(_DISCONNECT_S):
                    await client.__aexit__(None, None, None)
