"""What each role's user can do on a real NATS, and how a store of the first format gets there."""

import asyncio
import contextlib
import json
import shutil
import subprocess
import sys

import nats
import pytest

from dualplane.cli.local.broker_programs import find_nats
from dualplane.cli.local.ports import free_port
from dualplane.runtime.control.nats.plane import NatsControlPlane
from dualplane.runtime.control.nats.subjects import escape, key_subject
from dualplane.runtime.control.nats.users import CHANNELS, READERS, ROLES
from dualplane.runtime.control.plane import HEARTBEATS, Conflict, inbox
from dualplane.runtime.service.base import Service
from dualplane.schemas.codec import decode, encode
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.errors import Unauthorized, Unavailable
from dualplane.schemas.records.cluster import RECORDS
from scripts import generate_schemas
from tests.support.brokers.nats import private_nats
from tests.support.waiting import eventually

pytestmark = pytest.mark.brokers

TOKEN = key_subject("dualplane", "token/a")
OTHERS = [role for role in ROLES if role != "gateway"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with private_nats(tmp_path_factory.mktemp("nats")) as running:
        yield running


@pytest.fixture
async def connect():
    async with contextlib.AsyncExitStack() as stack:

        async def connected(server, role):
            plane = NatsControlPlane(server.url_for(role), role=role)
            stack.push_async_callback(plane.close)
            await plane.connect()
            return plane

        yield connected


@contextlib.asynccontextmanager
async def plain_client(url):
    """With the list of what NATS has refused it."""
    refused = []

    async def note(error):
        refused.append(str(error))

    async with await nats.connect(url, error_cb=note) as client:
        yield client, refused


async def contents(plane):
    return {entry.key: entry.value for entry in (await plane.changes(0)).entries}


@pytest.fixture
async def gateway(server, connect):
    plane = await connect(server, "gateway")
    with contextlib.suppress(Conflict):
        await plane.write("token/a", b"kept", None)
    return plane


async def test_each_message_reaches_its_listeners_once_and_only_from_its_senders(server, connect):
    planes = {role: await connect(server, role) for role in ROLES}
    heard = []
    for channel in CHANNELS:
        subject = tuple(word.replace("*", "box.1") for word in channel.subject)
        for role, plane in planes.items():
            await plane.subscribe(subject, lambda data, role=role: heard.append((role, data.decode())))
        for role, plane in planes.items():
            await plane.publish(subject, f"{channel.subject} from {role}".encode())
            await plane.ping()
    expected = [
        (listener, f"{channel.subject} from {sender}")
        for channel in CHANNELS
        for listener in channel.listeners
        for sender in channel.senders
    ]
    await eventually(lambda: len(heard) >= len(expected))
    assert sorted(heard) == sorted(expected)
    assert {each for each in heard if each[1].startswith(str(inbox("worker", "*")))} == {
        ("worker", "('inbox', 'worker', '*') from scheduler")
    }


async def test_each_role_writes_only_its_own_kinds(server, gateway):
    for role in OTHERS:
        async with plain_client(server.url_for(role)) as (client, _):
            for record in RECORDS:
                await client.publish(key_subject("dualplane", f"{record.kind}/by-{role}"), b"")
            for _ in range(2):  # The first one's ping overtakes the buffered messages, which closing could lose.
                await client.flush()
    own = {f"{record.kind}/by-{role}" for role, records in READERS.items() for record in records}

    async def written():
        return {key for key in await contents(gateway) if "/by-" in key}

    async def all_are_stored():
        return await written() >= own

    await eventually(all_are_stored)
    assert await written() == own
    assert not {key.partition("/")[0] for key in own} & {"token", "tenant", "stream", "model", "image", "output"}


@pytest.mark.parametrize("role", ["worker", "runner"])
async def test_a_joined_box_can_ask_nothing_of_the_store_and_overhear_nobody(server, gateway, role):
    asks = ["dualplane.read", "$JS.API.STREAM.MSG.GET.KV_dualplane", "$JS.API.CONSUMER.CREATE.KV_dualplane", TOKEN]
    asks += ["dualplane.scheduler.inbox.worker.a", f"dualplane.{role}.inbox.worker.a", "_INBOX.a"]
    hears = [">", "_INBOX.>", "_R_.>", "$KV.>", "dualplane.>", "dualplane.*.inbox.ingest.*"]
    async with plain_client(server.url_for(role)) as (client, refused):
        for subject in asks:
            await client.publish(subject, b"{}")
        for subject in hears:
            await client.subscribe(subject)
        await eventually(lambda: len(refused) == len(asks) + len(hears))


async def test_no_reply_or_header_lets_a_role_change_what_is_not_its_own(server, gateway):
    own = key_subject("dualplane", "bookmark/mine")
    before = await contents(gateway)
    async with plain_client(server.url_for("ingest")) as (client, _):
        for reply in (TOKEN, "$JS.API.STREAM.PURGE.KV_dualplane", "$JS.API.STREAM.DELETE.KV_dualplane"):
            await client.publish(own, b"", reply=reply)
            await client.publish("dualplane.read", b'{"last_by_subj": ">"}', reply=reply)
        assert "error" in json.loads((await client.request(own, headers={"Nats-Rollup": "all"}, timeout=30)).data)
        await client.request("dualplane.read", b'{"seq": 1}', timeout=30)
        await client.request(own, b"last", timeout=30)
    assert await contents(gateway) == before | {"bookmark/mine": b"last"}


async def test_a_refusal_is_logged_and_reported_and_makes_the_service_unready(server, connect, gateway, caplog):
    class Meddler(Service):
        role = "worker"

    heartbeats = []
    await gateway.subscribe(HEARTBEATS, lambda data: heartbeats.append(decode(data, Heartbeat)))
    meddler = Meddler("a", await connect(server, "worker"))
    running = asyncio.create_task(meddler.run())
    await meddler.control.publish(inbox("ingest", "b"), b"")
    await eventually(lambda: heartbeats and heartbeats[-1].problems)
    running.cancel()
    refusal = "NATS does not let it publish to dualplane.worker.inbox.ingest.b"
    assert heartbeats[-1].problems[0].startswith(refusal)
    assert refusal in caplog.text
    with pytest.raises(Unavailable, match=refusal):
        await meddler.check_ready()


async def test_a_worker_cannot_pass_for_another_role(server, connect, gateway):
    class Listener(Service):
        role = "gateway"

    membership = await (listener := Listener("a", gateway)).keep_membership()
    worker = await connect(server, "worker")
    for role in ("scheduler", "worker"):
        await worker.publish(HEARTBEATS, encode(Heartbeat(role=role, name="b", host="box", pid=1)))
    await eventually(membership.members)
    assert ([member.heartbeat.role for member in membership.members()], listener.malformed) == (["worker"], 1)


async def test_another_roles_user_is_named_at_the_start(server):
    with pytest.raises(Unauthorized, match="has the worker's user; give this service dualplane-scheduler"):
        await NatsControlPlane(server.url_for("worker"), role="scheduler").connect()


async def test_a_folder_with_one_password_keeps_its_records_and_their_order_but_not_that_password(tmp_path, connect):
    port, era = free_port(), 1_700_000_000 << 31
    (tmp_path / "brokers.json").write_text(json.dumps({"version": 1, "nats_password": "old", "ports": {"nats": port}}))
    records = {f"stream/shop/door.{number}": b"%d" % number for number in range(150)} | {"token/revoked": None}
    options = ["--addr", "127.0.0.1", "--port", str(port), "--jetstream", "--store_dir", tmp_path / "nats"]
    with subprocess.Popen([find_nats(), *options], stderr=subprocess.DEVNULL) as old:  # noqa: ASYNC220
        try:
            async with await nats.connect(
                f"nats://127.0.0.1:{port}", reconnect_time_wait=0.05, error_cb=_ignore
            ) as client:
                bucket = await client.jetstream().create_key_value(bucket="dualplane", history=1)
                for key, value in {"era": b"%d" % era, **records}.items():
                    await (bucket.put(escape(key), value) if value else bucket.delete(escape(key)))
        finally:
            old.terminate()

    with private_nats(tmp_path) as server:
        waiting = asyncio.create_task((await connect(server, "scheduler")).changes(0))
        first, second = await connect(server, "gateway"), await connect(server, "gateway")
        for changes in await asyncio.gather(first.changes(0), second.changes(0), waiting):
            assert [(entry.key, entry.value) for entry in changes.entries] == list(records.items())
            assert era + len(records) < changes.entries[0].revision < era + 3 * len(records)
        async with plain_client(server.url) as (client, _):
            stream = await client.jetstream().stream_info("KV_dualplane")
        assert (stream.state.messages, stream.config.allow_rollup_hdrs or False) == (len(records) + 1, False)
        assert '"old"' not in (tmp_path / "brokers.json").read_text() + (tmp_path / "nats/nats.conf").read_text()


async def test_one_password_serves_every_role_and_a_scheduler_may_start_first(tmp_path):
    port = free_port()
    options = ["--addr", "127.0.0.1", "--port", str(port), "--jetstream", "--store_dir", tmp_path]
    planes = {role: NatsControlPlane(f"nats://me:secret@127.0.0.1:{port}", role=role) for role in ROLES}
    async with contextlib.AsyncExitStack() as stack:
        own = await asyncio.create_subprocess_exec(
            find_nats(), *options, "--user", "me", "--pass", "secret", stderr=subprocess.DEVNULL
        )
        stack.push_async_callback(own.wait)
        stack.callback(own.terminate)
        for plane in planes.values():
            stack.push_async_callback(plane.close)
            await plane.connect()
        heard = []
        await planes["worker"].subscribe(inbox("worker", "a"), heard.append)
        await planes["scheduler"].publish(inbox("worker", "a"), b"order")
        await asyncio.gather(planes["scheduler"].write("leader/a", b"1", None), planes["gateway"].changes(0))
        assert await contents(planes["ingest"]) == {"leader/a": b"1"}
        assert await eventually(lambda: heard) == [b"order"]


async def _ignore(_):
    pass


def test_compose_and_kubernetes_have_these_users_and_a_password_for_each(tmp_path):
    assert generate_schemas.NATS_USERS.read_text() == generate_schemas.nats_users()
    docker = generate_schemas.NATS_USERS.parent.parent
    tool = [sys.executable, "-B", docker / "tools/kubernetes_secrets.py"]
    secrets = {
        each["metadata"]["name"]: each["stringData"] for each in json.loads(subprocess.check_output(tool))["items"]
    }
    (tmp_path / "run/secrets").mkdir(parents=True)
    (tmp_path / "run/secrets/passwords.conf").write_text(secrets["secrets-nats-users"]["passwords.conf"])
    shutil.copytree(docker / "nats", tmp_path / "etc/dualplane")
    own = {role: secrets[f"secrets-{role}"]["nats_password"] for role in ("history", "outputs")}
    check = [find_nats(), "-t", "--config", tmp_path / "etc/dualplane/users.conf"]
    subprocess.run(check, check=True, env={f"DUALPLANE_{role.upper()}_PASSWORD": each for role, each in own.items()})
    for role, password in own.items():  # An earlier cluster's passwords.conf lacks them too.
        assert role.upper() not in secrets["secrets-nats-users"]["passwords.conf"]
        url = secrets[f"secrets-{role}"]["dualplane_nats_url"]
        assert url.startswith(f"nats://dualplane-{role}:{json.loads(password)}@")
    for role in set(ROLES) - {*own, "runner"}:
        assert secrets["secrets-nats-users"][role].startswith(f"nats://dualplane-{role}:")
