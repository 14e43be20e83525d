"""The control plane on NATS and a JetStream key-value bucket."""

import asyncio
import base64
import contextlib
import itertools
import json
import logging
import math
import re
import ssl
import time
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import nats.errors
import nats.js.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import DiscardPolicy, StorageType, StreamConfig

from dualplane.runtime.control.nats import subjects
from dualplane.runtime.control.nats.sync import StoreSyncer, can_sync_itself
from dualplane.runtime.control.nats.users import ADMIN, PROBE_KEY, READERS, ROLES, STORE_OWNER, user_name
from dualplane.runtime.control.plane import Changes, Conflict, Entry, Subject
from dualplane.runtime.net.addresses import without_credentials
from dualplane.runtime.service.timing import backoff, now_s
from dualplane.schemas.errors import InvalidInput, Unauthorized, Unavailable
from dualplane.schemas.limits import KIB, MIB

log = logging.getLogger(__name__)

_MAX_ONE_BY_ONE = 20
_PARALLEL_RANGES = 32

_CALL_TIMEOUT_S = 3.0
_CONNECT_TIMEOUT_S = 5.0
_ERA_KEY = "era"
_FILLER_KEY = "filler"
_FILLER_BYTES = 128 * KIB
_LARGEST_FILE_BYTES = 8 * MIB
_WRONG_LAST_SEQUENCE = (10071, 10164)
_STREAM_EXISTS = (10058, 10065)
_PENDING_MESSAGES = 10_000
_COPIED_AT_ONCE = 100
_NO_SUCH_SEQUENCE = 2**62
_PROBE_TIMEOUTS_S = (0.25, 0.5, 1.0, 2.0)
_REFUSAL_SHOWN_S = 20.0
_MAX_REFUSALS = 8
_REFUSAL = re.compile(r'permissions violation for (publish|subscription) to "([^"]*)"', re.IGNORECASE)


class _Write(NamedTuple):
    """One message of the bucket's stream."""

    sequence: int
    subject: str
    value: bytes | None
    """None for a deletion."""


class NatsControlPlane:
    """The `ControlPlane` of a real cluster.

    It reads by asking for what follows a sequence number, since a watcher can lag 20 s after a restart.
    A bucket numbers its writes from 1. The era key holds when it was made, and that time goes into
    the high bits of every revision, so that revisions keep rising when a lost bucket is made again.
    """

    def __init__(
        self,
        urls: str,
        *,
        role: str = ADMIN,
        namespace: str = subjects.NAMESPACE,
        tls: ssl.SSLContext | None = None,
        store_dir: Path | None = None,
    ) -> None:
        """With `store_dir`, it syncs the server's files after each write."""
        self._tls = tls if "tls://" in urls else None  # The client would take a context as a demand for TLS.
        self._urls = urls
        self._role = role
        self._namespace = namespace
        self._stream = subjects.stream_name(namespace)
        self._user_role = next((each for each in (ADMIN, *ROLES) if f"//{user_name(each)}:" in urls), None)
        self._read_subject = subjects.read_subject(namespace, imported=self._user_role in READERS)
        self._syncer = StoreSyncer(store_dir, self._stream) if store_dir else None
        self._client = Client()
        self._js = self._client.jetstream(timeout=_CALL_TIMEOUT_S)
        self._era: int | None = None
        self._bucket_is_ready = False
        self._preparing = asyncio.Lock()
        self._may_be_unsynced = True
        self._last_error: Exception | None = None
        self._was_login_refused = False
        """At any try. Another may only show that the server hung up."""
        self._refused_until_s: dict[str, float] = {}

    async def connect(self) -> None:
        where = without_credentials(self._urls)
        if self._user_role not in (None, ADMIN, self._role):
            raise Unauthorized(
                f"DUALPLANE_NATS_URL has the {self._user_role}'s user; give this service {user_name(self._role)}"
            )
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                await self._client.connect(
                    servers=[url.strip() for url in self._urls.split(",")],
                    max_reconnect_attempts=-1,
                    reconnect_time_wait=0.25,  # type: ignore[arg-type]  # It is only slept.
                    ping_interval=4,
                    max_outstanding_pings=1,
                    tls=self._tls,
                    error_cb=self._on_error,
                    disconnected_cb=self._on_disconnect,
                )
        except (TimeoutError, OSError, nats.errors.Error) as error:
            cause = self._last_error or error
            if self._was_login_refused or _is_login_refusal(error):
                raise Unauthorized(
                    f"NATS at {where} refused the credentials; check DUALPLANE_NATS_URL, or join this box again"
                ) from None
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

    @property
    def refusals(self) -> list[str]:
        return [refusal for refusal, until_s in self._refused_until_s.items() if now_s() < until_s]

    @property
    def warnings(self) -> list[str]:
        version = self._client.connected_server_version
        if not self.connected or self._syncer or can_sync_itself((version.major, version.minor)):
            return []
        return [
            f"version {version.major}.{version.minor} syncs only every two minutes, so a power cut can undo changes; "
            "run 2.10 or later with `sync_interval: always`"
        ]

    def _record_refusal(self, action: str, subject: str) -> None:
        verb = "publish" if action == "publish" else "subscribe"
        refusal = f"NATS does not let it {verb} to {subject}; give NATS the users that `dualplane nats-users` prints"
        self._refused_until_s = {each: self._refused_until_s[each] for each in self.refusals}
        if refusal not in self._refused_until_s:
            if len(self._refused_until_s) >= _MAX_REFUSALS:
                return
            log.error("%s", refusal)
        # A subscription is tried again only on the next connection.
        self._refused_until_s[refusal] = now_s() + _REFUSAL_SHOWN_S if verb == "publish" else math.inf

    async def _on_error(self, error: Exception) -> None:
        if refused := _REFUSAL.search(str(error)):
            self._record_refusal(refused[1].lower(), refused[2])
        if _cancellations() and not self._client.is_connected:
            raise asyncio.CancelledError  # Or the client would go on trying for ever.
        if self._client.is_reconnecting and type(error) is not type(self._last_error):
            log.warning("NATS is out of reach, and will be retried: %s", error)
        self._last_error = error
        self._was_login_refused |= _is_login_refusal(error)

    async def _on_disconnect(self) -> None:
        self._bucket_is_ready = False  # The server may come back without its store.
        self._refused_until_s.clear()

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError, OSError, RuntimeError, nats.errors.Error):
            async with asyncio.timeout(_CALL_TIMEOUT_S):
                await self._client.close()

    async def ping(self) -> None:
        async with self._call():
            for _ in range(2):  # The client's first ping overtakes what it has buffered.
                await self._client.flush()

    async def publish(self, subject: Subject, data: bytes) -> None:
        if not self._client.is_connected:
            return  # The client would buffer it, and a stale heartbeat is worse than none.
        try:
            await self._client.publish(self._subject(self._user_role or self._role, subject), data)
        except nats.errors.Error as error:
            log.warning("a message to %s was not sent: %s", "/".join(subject), error)

    async def subscribe(self, subject: Subject, receive: Callable[[bytes], None]) -> None:
        await self.subscribe_with_sender(subject, lambda data, _: receive(data))

    async def subscribe_with_sender(self, subject: Subject, receive: Callable[[bytes, str], None]) -> None:
        async def on_message(message: Msg) -> None:
            receive(message.data, message.subject.split(".", 2)[1])

        async with self._call():
            await self._client.subscribe(
                self._subject("*", subject), cb=on_message, pending_msgs_limit=_PENDING_MESSAGES
            )
        await self.ping()

    async def write(self, key: str, value: bytes | None, expected: int | None) -> int:
        era = self._era or await self._read_era()
        if expected is not None and expected < era:
            raise Conflict(f"{key} was read from a store that has since been lost; try again")
        try:
            async with self._call():
                sequence = await self._write(key, value, 0 if expected is None else expected - era)
                await self._sync()
        except BaseException:
            self._may_be_unsynced = True
            raise
        return era + sequence

    async def forget(self, key: str, revision: int) -> None:
        async with self._call():
            if revision > (era := await self._read_era()):
                await self._js.purge_stream(self._stream, seq=revision - era + 1, subject=self._key_subject(key))

    async def start_new_file(self) -> int:
        """NATS has no call for that, so we fill the present one."""
        for _ in range(_LARGEST_FILE_BYTES // _FILLER_BYTES + 1):
            async with self._call():
                await self._js.publish(self._key_subject(_FILLER_KEY), bytes(_FILLER_BYTES))
        era = await self._read_era()
        async with self._call():
            ack = await self._js.publish(self._key_subject(_FILLER_KEY), b"", headers={"KV-Operation": "DEL"})
            stored = await self._js.get_msg(self._stream, subject=self._key_subject(_ERA_KEY))
            with contextlib.suppress(Conflict):  # Another gateway has just done the same.
                await self._write(_ERA_KEY, stored.data, stored.seq or 0)
        return era + ack.seq

    async def changes(self, since: int) -> Changes:
        era = await self._read_era()
        sequence = max(since - era, 0)
        latest: dict[str, Entry] = {}
        for write in await self._writes_after(sequence):
            sequence, key = write.sequence, subjects.key_of(write.subject)
            if not subjects.is_first_format(write.subject):
                latest.pop(key, None)
                latest[key] = Entry(key, write.value, era + sequence)
        await self._sync_unconfirmed_write()
        latest.pop(_ERA_KEY, None)
        latest.pop(_FILLER_KEY, None)
        return Changes(list(latest.values()), era + sequence, from_start=since < era)

    async def _sync(self) -> None:
        if self._syncer:
            await self._syncer.sync()

    async def _sync_unconfirmed_write(self) -> None:
        """A write that failed, or whose process died, may be stored but not synced. Its retry would write nothing."""
        if self._may_be_unsynced:
            self._may_be_unsynced = False
            try:
                async with self._call():
                    await self._sync()
            except BaseException:
                self._may_be_unsynced = True
                raise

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

    async def _read(self, request: Mapping[str, object]) -> _Write | None:
        async with self._call():
            reply = await self._client.request(self._read_subject, json.dumps(request).encode(), _CALL_TIMEOUT_S)
            return _parse_write(reply.data)

    async def _read_last(self, subject: str) -> _Write | None:
        return await self._read({"last_by_subj": subject})

    async def _writes_after(self, sequence: int) -> list[_Write]:
        """Every later write, in order. A long backlog is read in parallel ranges, or it would slow every start.

        It uses no consumer: whoever may make one can have NATS deliver stored messages to any subject.
        """
        writes: list[_Write] = []
        while True:
            for _ in range(_MAX_ONE_BY_ONE):
                if not (write := await self._read_next(sequence)):
                    return writes
                writes.append(write)
                sequence = write.sequence
            if (last := await self._read_last(">")) and last.sequence > sequence:
                span = last.sequence - sequence
                bounds = sorted({sequence + span * part // _PARALLEL_RANGES for part in range(_PARALLEL_RANGES + 1)})
                ranges = [asyncio.create_task(self._read_range(*each)) for each in itertools.pairwise(bounds)]
                try:
                    writes += itertools.chain(*await asyncio.gather(*ranges))
                finally:
                    for task in ranges:
                        task.cancel()
                sequence = last.sequence

    async def _read_range(self, after: int, last: int) -> list[_Write]:
        writes: list[_Write] = []
        while after < last and (write := await self._read_next(after)) and write.sequence <= last:
            writes.append(write)
            after = write.sequence
        return writes

    async def _read_next(self, sequence: int) -> _Write | None:
        return await self._read({"seq": sequence + 1, "next_by_subj": ">"})

    async def _read_era(self) -> int:
        for _ in range(2):
            async with self._preparing:
                if not self._bucket_is_ready:
                    await (self._prepare_bucket() if self._role in (STORE_OWNER, ADMIN) else self._wait_for_bucket())
                    self._bucket_is_ready = True
            if stored := await self._read_last(self._key_subject(_ERA_KEY)):
                self._era = int(stored.value or b"0")
                return self._era
            self._bucket_is_ready = False
        raise self._no_store()

    async def _bucket_exists(self, timeout_s: float) -> bool:
        """By writing: NATS 2.9 crashes on a read of a bucket that another client is just creating."""
        headers = {"Nats-Expected-Last-Subject-Sequence": str(_NO_SUCH_SEQUENCE)}
        try:
            await self._client.request(self._key_subject(PROBE_KEY), timeout=timeout_s, headers=headers)
        except nats.errors.NoRespondersError:
            return False
        return True

    async def _wait_for_bucket(self) -> None:
        for timeout_s in _PROBE_TIMEOUTS_S:
            next_try_s = now_s() + timeout_s
            async with self._call():
                with contextlib.suppress(TimeoutError):  # To another account, 2.9 does not say that nobody listens.
                    if await self._bucket_exists(timeout_s) and await self._read_last(self._key_subject(_ERA_KEY)):
                        return
            await asyncio.sleep(next_try_s - now_s())
        raise self._no_store()

    def _no_store(self) -> Unavailable:
        return Unavailable(next(iter(self.refusals), "the store in NATS is not ready; start a gateway, which makes it"))

    async def _prepare_bucket(self) -> None:
        """Any step can be cut short, or taken by two gateways at once. The era comes last, and lets the others in."""
        async with self._call():
            for pause_s in backoff(0.01):
                if await self._bucket_exists(_CALL_TIMEOUT_S):
                    break
                await self._create_bucket()
                await asyncio.sleep(pause_s)
        first_format = subjects.key_prefix(self._namespace) + "*"
        has_first_format = await self._read_last(first_format) is not None
        if not await self._read_last(self._key_subject(_ERA_KEY)):
            era = await self._copy_first_format() if has_first_format else None
            era = era or str(max(int(time.time()) << 31, (self._era or 0) + (1 << 31))).encode()
            await self._write_if_new(_ERA_KEY, era)
        if has_first_format:
            async with self._call():
                await self._sync()
                await self._js.purge_stream(self._stream, subject=first_format)
        self._may_be_unsynced = True

    async def _copy_first_format(self) -> bytes | None:
        """Returns its era. The order is kept, since some decisions compare revisions."""
        async with self._call():
            config = (await self._js.stream_info(self._stream)).config
            await self._js.update_stream(config.evolve(allow_rollup_hdrs=False))
        writes = await self._writes_after(0)
        old = [write for write in writes if subjects.is_first_format(write.subject)]
        values = {subjects.key_of(write.subject): write.value for write in old}
        era, keys = values.pop(_ERA_KEY, None), list(values)
        for start in range(0, len(keys), _COPIED_AT_ONCE):
            copies = (self._write_if_new(key, values[key]) for key in keys[start : start + _COPIED_AT_ONCE])
            for error in filter(None, await asyncio.gather(*copies, return_exceptions=True)):
                raise error
        log.info("brought %d records to the present format", len(keys))
        return era

    async def _write_if_new(self, key: str, value: bytes | None) -> None:
        async with self._call():
            with contextlib.suppress(Conflict):
                await self._write(key, value, 0)

    async def _create_bucket(self) -> None:
        config = StreamConfig(
            name=self._stream,
            subjects=[subjects.key_prefix(self._namespace) + ">"],
            max_msgs_per_subject=1,
            discard=DiscardPolicy.NEW,
            deny_delete=True,
            allow_rollup_hdrs=False,  # Unlike in a usual bucket: with that header, a write to any key purges all.
            storage=StorageType.FILE,
            num_replicas=3 if len(self._client.servers) >= 3 else 1,  # A cluster tells its clients of all its members.
        )
        try:
            await self._js.add_stream(config)
        except nats.js.errors.APIError as error:
            if error.err_code not in _STREAM_EXISTS:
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
            if refusals := self.refusals:
                raise Unavailable(refusals[-1]) from None
            raise Unavailable(
                f"the store in NATS did not answer ({str(error) or 'timeout'}); check that JetStream is on"
            ) from None

    def _key_subject(self, key: str) -> str:
        return subjects.key_subject(self._namespace, key)

    def _subject(self, sender: str, subject: Subject) -> str:
        return subjects.message_subject(self._namespace, sender, map(subjects.escape, subject))


def _cancellations() -> int:
    """The client waits with `wait_for`, which on Python 3.11 swallows a cancellation that comes with the answer."""
    task = asyncio.current_task()
    return task.cancelling() if task else 0


def _parse_write(reply: bytes) -> _Write | None:
    answer = json.loads(reply)
    if error := answer.get("error"):
        if error.get("code") == 404:
            return None
        raise nats.js.errors.APIError(error.get("code"), error.get("description"), error.get("err_code"))
    message = answer["message"]
    deleted = b"KV-Operation" in base64.b64decode(message.get("hdrs", ""))
    return _Write(message["seq"], message["subject"], None if deleted else base64.b64decode(message.get("data", "")))


def _is_login_refusal(error: Exception) -> bool:
    return "authorization" in str(error).lower()
