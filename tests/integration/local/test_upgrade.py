"""What version 1 stored in clear, on a real NATS whose files are searched."""

import contextlib
import itertools
import secrets

import msgpack
import nats
import pytest
import yaml

from dualplane.gateway.controllers.store_cleanup import is_scrubbed, scrub
from dualplane.runtime.control.nats.plane import NatsControlPlane
from dualplane.runtime.control.nats.subjects import escape
from dualplane.runtime.control.store import Store
from dualplane.runtime.memory.control import MemoryControlPlane, MemoryNats
from dualplane.schemas.limits import MIB
from dualplane.schemas.records.cluster import RECORDS, ScrubRecord, StreamRecord
from tests.support.paths import PROJECT
from tests.support.secrets import KEYS, leaks
from tests.support.waiting import eventually

SAMPLES = yaml.safe_load((PROJECT / "tests/compatibility/v1/messages.yaml").read_text())
STORED = {each["kind"]: each for each in SAMPLES if each["kind"] in {kind.kind for kind in RECORDS} - {"scrub"}}
SECRETS = {"stream": ("spec", "password"), "output": ("spec", "password"), "job": ("work", "env")}


class Killed(Exception):
    pass


class Mortal:
    """A control plane whose gateway dies right after so many changes."""

    def __init__(self, control, changes):
        self._control, self._left = control, changes

    def __getattr__(self, name):
        async def call(*arguments):
            answer = await getattr(self._control, name)(*arguments)
            self._left -= name != "changes"
            if not self._left:
                raise Killed
            return answer

        return call


def with_secret(kind, name, mark):
    part, field = SECRETS[kind]
    secret = {field: {"TOKEN": mark} if field == "env" else mark}
    return msgpack.packb(STORED[kind] | {"name": name, part: STORED[kind][part] | secret})


async def store_as_version_1(control, *, current):
    """Returns the marks: of secrets that were changed, deleted, swept and, if `current`, still in use."""
    marks = []

    async def write(kind, name, expected=None):
        marks.append(f"mark-{secrets.token_hex(8)}")
        return await control.write(f"{kind}/{name}", with_secret(kind, name, marks[-1]), expected)

    for kind, sample in STORED.items():
        if kind not in SECRETS:
            await control.write(f"{kind}/{sample['name']}", msgpack.packb(sample), None)
            continue
        await control.write(f"{kind}/deleted", None, await write(kind, "deleted"))
        await control.forget(f"{kind}/swept", await control.write(f"{kind}/swept", None, await write(kind, "swept")))
        if current:
            await write(kind, "edited", await write(kind, "edited"))
    await control.write("later-kind/a", b"unknown", None)
    return marks


async def start_gateway(control):
    store = Store(control, KEYS)

    @contextlib.asynccontextmanager
    async def turn():
        await store.refresh()
        yield

    await store.refresh()
    await scrub(store, control, turn)
    return store


async def contents(control):
    await (store := Store(control, KEYS)).refresh()
    keys = {entry.key for entry in (await control.changes(0)).entries} - {"scrub/secrets"}
    return keys, {kind: dict(store.records.of(kind)) for kind in RECORDS if kind is not ScrubRecord}


class FirstBucket:
    """Writes to NATS as version 1 did, with so much between the records that they lie in several files."""

    def __init__(self, jetstream, namespace):
        self._jetstream, self._namespace, self._writes = jetstream, namespace, itertools.count()

    async def create(self):
        self._bucket = await self._jetstream.create_key_value(bucket=self._namespace, history=1)
        await self._bucket.put("era", str(1_700_000_000 << 31).encode())

    async def write(self, key, value, expected):
        # A key for each: NATS would compact a file of replaced values, and so erase the secrets by itself.
        if (number := next(self._writes)) % 6 == 0:
            await self._bucket.put(f"later-kind/busy-{number}", bytes(MIB))
        await (self._bucket.delete(escape(key)) if value is None else self._bucket.put(escape(key), value))

    async def forget(self, key, revision):
        await self._jetstream.purge_stream(f"KV_{self._namespace}", subject=f"$KV.{self._namespace}.{escape(key)}")


@pytest.fixture
async def bucket_and_control(brokers):
    namespace = f"test{secrets.token_hex(4)}"
    async with await nats.connect(brokers.nats_url) as client:
        await (bucket := FirstBucket(client.jetstream(), namespace)).create()
        await (control := NatsControlPlane(brokers.nats_url, namespace=namespace)).connect()
        yield bucket, control
        await control.close()
        await client.jetstream().delete_key_value(namespace)


@pytest.mark.brokers
@pytest.mark.parametrize(("current", "kills"), [(True, (1, 2, 1, 5)), (False, ())])
async def test_no_clear_secret_is_left_in_any_file_and_every_record_is_whole(
    brokers, bucket_and_control, current, kills
):
    (bucket, control), files = bucket_and_control, brokers.dir / "nats"
    marks = await store_as_version_1(bucket, current=current)
    await eventually(lambda: leaks(files, marks[-1:]))
    before = await contents(control)
    assert [stream.spec.password in marks for stream in before[1][StreamRecord].values()] == [True] * current
    await (reader := Store(control)).refresh()
    for changes in kills:
        with pytest.raises(Killed):
            await start_gateway(Mortal(control, changes))
        assert await contents(control) == before
    assert is_scrubbed(await start_gateway(control))
    assert leaks(files, marks) == {}
    assert await contents(control) == before
    seen = await control.changes(0)
    await start_gateway(control)
    assert await control.changes(0) == seen, "the next start has nothing to do"
    await reader.refresh()
    assert reader.records.was_deleted(StreamRecord, "deleted")
    assert all(each.sealed for each in reader.records.of(StreamRecord).values())


async def test_after_a_kill_at_any_step_the_next_start_writes_every_key_again():
    for changes in itertools.count(1):
        await (control := MemoryControlPlane(server := MemoryNats())).connect()
        await store_as_version_1(control, current=True)
        before, last_in_clear = await contents(control), server.revision
        try:
            await start_gateway(Mortal(control, changes))
        except Killed:
            assert await contents(control) == before
        else:
            break
        assert is_scrubbed(await start_gateway(control))
        assert min(entry.revision for entry in server.entries.values()) > last_in_clear
        assert await contents(control) == before
    assert changes > len(STORED)


async def test_a_secret_that_an_earlier_gateway_writes_later_is_sealed_too():
    await (control := MemoryControlPlane(server := MemoryNats())).connect()
    store = await start_gateway(control)
    await control.write("stream/late", with_secret("stream", "late", "marked"), None)
    await store.refresh()
    assert not is_scrubbed(store)
    assert is_scrubbed(await start_gateway(control))
    assert b"marked" not in server.entries["stream/late"].value
