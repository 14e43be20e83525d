"""The control plane on NATS and a JetStream key-value bucket."""

import asyncio
import contextlib
import itertools
import logging
import re
import ssl
import time
from collections.abc import AsyncIterator, Callable

import nats.errors
import nats.js.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import KeyValueConfig, StorageType

from dualplane.runtime.addresses import without_credentials
from dualplane.runtime.control import Changes, Conflict, Entry, Subject
from dualplane.runtime.nats_backlog import Write, read_backlog
from dualplane.runtime.timing import backoff
from dualplane.schemas.errors import InvalidInput, Unauthorized, Unavailable
from dualplane.schemas.limits import KIB, MIB

log = logging.getLogger(__name__)

_CALL_TIMEOUT_S = 3.0
_CONNECT_TIMEOUT_S = 5.0
_ERA_KEY = "era"
_FILLER_KEY = "filler"
_FILLER_BYTES = 128 * KIB
_LARGEST_FILE_BYTES = 8 * MIB
_WRONG_LAST_SEQUENCE = (10071, 10164)
_MADE_BY_ANOTHER = (10058, 10065)
_PENDING_MESSAGES = 10_000
_MOST_ONE_BY_ONE = 100


class NatsControlPlane:
    """Reads by asking for what follows a sequence number, since a watcher can lag 20 s after a restart.

    A bucket numbers its writes from 1. The era key holds when it was made, and that time goes into
    the high bits of every revision, so that revisions keep rising when a lost bucket is made again.
    """

    def __init__(self, urls: str, *, namespace: str = "dualplane", tls: ssl.SSLContext | None = None) -> None:
        self._tls = tls if "tls://" in urls else None  # The client would take a context as a demand for TLS.
        self._urls = urls
        self._namespace = namespace
        self._client = Client()
        self._js = self._client.jetstream(timeout=_CALL_TIMEOUT_S)
        self._era: int | None = None
        self._bucket_is_whole = False
        self._last_error: Exception | None = None

    async def connect(self) -> None:
        where = without_credentials(self._urls)
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                await self._client.connect(
                    servers=[url.strip() for url in self._urls.split(",")],
                    max_reconnect_attempts=-1,
                    reconnect_time_wait=0.25,  # type: ignore[arg-type]  # It is only slept.
                    ping_interval=2,
                    max_outstanding_pings=3,
                    tls=self._tls,
                    error_cb=self._on_error,
                    disconnected_cb=self._on_disconnect,
                )
        except (TimeoutError, OSError, nats.errors.Error) as error:
            cause = self._last_error or error
            if "authorization" in str(cause).lower():
                raise Unauthorized(f"NATS at {where} refused the credentials; check DUALPLANE_NATS_URL") from None
            if self._last_error is None and isinstance(error, nats.errors.Error):
                raise InvalidInput("DUALPLANE_NATS_URL must read nats://USER:PASSWORD@HOST:PORT") from None
            raise Unavailable(
                f"cannot reach NATS at {where} ({str(cause) or 'no answer'}); start it or check DUALPLANE_NATS_URL"
            ) from None

    @property
    def connected(self) -> bool:
        return self._client.is_connected

    @property
    def server_host(self) -> str | None:
        return self._client.connected_url.hostname if self._client.connected_url else None

    async def _on_error(self, error: Exception) -> None:
        if _cancellations() and not self._client.is_connected:
            raise asyncio.CancelledError  # Or the client would go on trying for ever.
        if self._client.is_reconnecting and type(error) is not type(self._last_error):
            log.warning("NATS is out of reach, and will be retried: %s", error)
        self._last_error = error

    async def _on_disconnect(self) -> None:
        self._bucket_is_whole = False  # The server may come back without its store.

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError, OSError, RuntimeError, nats.errors.Error):
            async with asyncio.timeout(_CALL_TIMEOUT_S):
                await self._client.close()

    async def publish(self, subject: Subject, data: bytes) -> None:
        if not self._client.is_connected:
            return  # The client would buffer it, and a stale heartbeat is worse than none.
        try:
            await self._client.publish(self._subject(subject), data)
        except nats.errors.Error as error:
            log.warning("a message to %s was not sent: %s", "/".join(subject), error)

    async def subscribe(self, subject: Subject, receive: Callable[[bytes], None]) -> None:
        async def on_message(message: Msg) -> None:
            receive(message.data)

        async with self._call():
            await self._client.subscribe(self._subject(subject), cb=on_message, pending_msgs_limit=_PENDING_MESSAGES)
            await self._client.flush()

    async def write(self, key: str, value: bytes | None, expected: int | None) -> int:
        async with self._call():
            era = self._era or await self._read_era()
            if expected is not None and expected < era:
                raise Conflict(f"{key} was read from a store that has since been lost; try again")
            return era + await self._write(key, value, 0 if expected is None else expected - era)

    async def forget(self, key: str, revision: int) -> None:
        async with self._call():
            if revision > (era := await self._read_era()):
                await self._js.purge_stream(self._stream, seq=revision - era + 1, subject=self._key_subject(key))

    async def start_new_file(self) -> int:
        """NATS has no call for that, so we fill the present one."""
        for _ in range(_LARGEST_FILE_BYTES // _FILLER_BYTES + 1):
            async with self._call():
                await self._js.publish(self._key_subject(_FILLER_KEY), bytes(_FILLER_BYTES))
        async with self._call():
            era = await self._read_era()
            ack = await self._js.publish(self._key_subject(_FILLER_KEY), b"", headers={"KV-Operation": "DEL"})
            stored = await self._js.get_msg(self._stream, subject=self._key_subject(_ERA_KEY))
            with contextlib.suppress(Conflict):  # Another gateway has just done the same.
                await self._write(_ERA_KEY, stored.data, stored.seq or 0)
        return era + ack.seq

    async def changes(self, since: int) -> Changes:
        async with self._call():
            era = await self._read_era()
        sequence = max(since - era, 0)
        latest: dict[str, Entry] = {}
        async for write in self._writes_after(sequence):
            sequence, key = write.sequence, _unescape(write.subject.removeprefix(self._key_subject("")))
            latest.pop(key, None)
            latest[key] = Entry(key, write.value, era + sequence)
        latest.pop(_ERA_KEY, None)
        latest.pop(_FILLER_KEY, None)
        return Changes(list(latest.values()), era + sequence, from_start=since < era)

    async def _write(self, key: str, value: bytes | None, expected_sequence: int) -> int:
        headers = {"Nats-Expected-Last-Subject-Sequence": str(expected_sequence)}
        if value is None:
            headers["KV-Operation"] = "DEL"
        try:
            ack = await self._js.publish(self._key_subject(key), value or b"", headers=headers)
        except nats.js.errors.APIError as error:
            if error.err_code in _WRONG_LAST_SEQUENCE:
                raise Conflict(f"{key} was changed by someone else meanwhile; try again") from None
            raise
        return ack.seq

    async def _writes_after(self, sequence: int) -> AsyncIterator[Write]:
        for count in itertools.count(1):
            if not (write := await self._next_write(sequence + 1)):
                return
            yield write
            sequence = write.sequence
            if count % _MOST_ONE_BY_ONE == 0:
                async with self._call():
                    backlog = await read_backlog(self._js, self._stream, sequence + 1)
                for write in backlog:
                    yield write
                    sequence = write.sequence

    async def _next_write(self, sequence: int) -> Write | None:
        async with self._call():
            with contextlib.suppress(nats.js.errors.NotFoundError):
                everything = self._key_subject("") + ">"
                message = await self._js.get_msg(self._stream, seq=sequence, subject=everything, next=True)
                assert message.seq is not None
                return Write.of(message, message.seq)
        return None

    async def _read_era(self) -> int:
        while True:
            if not self._bucket_is_whole:
                await self._make_bucket_whole()
            try:
                message = await self._js.get_msg(self._stream, subject=self._key_subject(_ERA_KEY))
            except nats.js.errors.NotFoundError:
                self._bucket_is_whole = False
            else:
                self._era = int(message.data or b"0")
                return self._era

    async def _make_bucket_whole(self) -> None:
        """By writing: NATS 2.9 crashes on a read of a bucket that another client is just creating."""
        era = max(int(time.time()) << 31, (self._era or 0) + (1 << 31))
        for pause_s in backoff(0.01):
            try:
                with contextlib.suppress(Conflict):  # It has its era already.
                    await self._write(_ERA_KEY, str(era).encode(), 0)
            except nats.js.errors.NoStreamResponseError:
                await self._create_bucket()
                await asyncio.sleep(pause_s)
            else:
                self._bucket_is_whole = True
                return

    async def _create_bucket(self) -> None:
        # A cluster tells its clients of all its members.
        replicas = 3 if len(self._client.servers) >= 3 else 1
        try:
            await self._js.create_key_value(
                KeyValueConfig(bucket=self._namespace, history=1, storage=StorageType.FILE, replicas=replicas)
            )
        except nats.js.errors.APIError as error:
            if error.err_code not in _MADE_BY_ANOTHER:
                raise

    @contextlib.asynccontextmanager
    async def _call(self) -> AsyncIterator[None]:
        if not self._client.is_connected:
            raise Unavailable("NATS is out of reach; running streams carry on, but nothing can be changed")
        try:
            async with asyncio.timeout(2 * _CALL_TIMEOUT_S):
                before = _cancellations()
                try:
                    yield
                finally:
                    if _cancellations() > before:
                        raise asyncio.CancelledError
        except (TimeoutError, nats.errors.Error) as error:
            raise Unavailable(
                f"the store in NATS did not answer ({str(error) or 'timeout'}); check that JetStream is on"
            ) from None

    @property
    def _stream(self) -> str:
        return f"KV_{self._namespace}"

    def _key_subject(self, key: str) -> str:
        return f"$KV.{self._namespace}.{_escape(key)}"

    def _subject(self, subject: Subject) -> str:
        return ".".join([self._namespace, *map(_escape, subject)])


def _cancellations() -> int:
    """The client waits with `wait_for`, which on Python 3.11 swallows a cancellation that comes with the answer."""
    task = asyncio.current_task()
    return task.cancelling() if task else 0


def _escape(text: str) -> str:
    """Keys allow few characters, and '.', '*' and '>' have meanings in subjects."""
    return re.sub(rb"[^A-Za-z0-9_/-]", lambda match: b"=%02X" % match[0][0], text.encode()).decode()


def _unescape(word: str) -> str:
    raw = re.sub(rb"=([0-9A-F]{2})", lambda match: bytes([int(match[1], 16)]), word.encode())
    return raw.decode(errors="replace")
