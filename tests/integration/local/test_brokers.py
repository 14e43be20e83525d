import asyncio
import contextlib
import json
import os
import socket
from pathlib import Path
from urllib.parse import urlsplit

import aio_pika
import httpx
import nats
import psutil
import pytest

from dualplane.cli.local.brokers import Brokers
from dualplane.cli.local.nats_server import NatsServer
from dualplane.runtime.http.client import CONNECTION_LIMITS
from dualplane.schemas.errors import Unavailable

pytestmark = pytest.mark.brokers

QUEUE_TYPES = ("classic", "quorum")


@pytest.fixture(scope="module")
def brokers(tmp_path_factory):
    """In an awkward folder, given by a relative path, under variables that would break RabbitMQ."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("brokers"))
        patch.setenv("RABBITMQ_NODE_PORT", "not a port")
        patch.setenv("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", "+nonsense")
        private = Brokers(Path("Zoë's brokers"))
        private.start()
    with private:
        yield private


def children():
    return {process.pid for process in psutil.Process().children(recursive=True)}


def processes_in(folder):
    return [p for p in psutil.process_iter(["cwd"]) if (p.info["cwd"] or "").startswith(str(folder))]


def admin_api(brokers):
    url = urlsplit(brokers.amqp_url)
    login = (url.username, url.password)
    return httpx.Client(
        base_url=f"{brokers.amqp_admin_url}/api", auth=login, limits=CONNECTION_LIMITS, trust_env=False, timeout=30
    )


async def store(brokers, body):
    async with await aio_pika.connect(brokers.amqp_url) as connection:
        channel = await connection.channel()
        for kind in QUEUE_TYPES:
            await channel.declare_queue(kind, durable=True, arguments={"x-queue-type": kind})
            message = aio_pika.Message(body, delivery_mode=aio_pika.DeliveryMode.PERSISTENT)
            await channel.default_exchange.publish(message, kind)
    async with await nats.connect(brokers.nats_url) as client:
        bucket = await client.jetstream().create_key_value(bucket="kept", history=5)
        await bucket.put("key", body)


async def declare_and_kill(brokers, name):
    async with await aio_pika.connect(brokers.amqp_url) as connection:
        await (await connection.channel()).declare_queue(name, durable=True, arguments={"x-queue-type": "quorum"})
    brokers.rabbitmq.kill()


async def pass_through(brokers, name, body):
    async with await aio_pika.connect(brokers.amqp_url) as connection, asyncio.timeout(60):
        channel = await connection.channel()
        await channel.default_exchange.publish(aio_pika.Message(body), name)
        return (await (await channel.get_queue(name)).get(timeout=30)).body


async def fetch(brokers, count):
    async with await aio_pika.connect(brokers.amqp_url) as connection:
        channel = await connection.channel()
        queues = [await channel.get_queue(kind) for kind in QUEUE_TYPES]
        queued = [[(await queue.get(timeout=30)).body for _ in range(count)] for queue in queues]
    async with await nats.connect(brokers.nats_url) as client:
        bucket = await client.jetstream().key_value("kept")
        return [*queued, [entry.value for entry in await bucket.history("key")]]


def test_everything_listens_on_loopback_only(brokers):
    listeners = [
        connection.laddr
        for process in processes_in(brokers.dir)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    saved = json.loads((brokers.dir / "brokers.json").read_text())
    assert {address.port for address in listeners} == set(saved["ports"].values())
    assert {address.ip for address in listeners} <= {"127.0.0.1", "::1"}
    assert psutil.Process(brokers.rabbitmq.pid).name() == "beam.smp"
    assert psutil.Process(brokers.nats.pid).name() == "nats-server"


def test_passwords_are_only_in_private_files(brokers):
    assert brokers.dir.stat().st_mode & 0o777 == 0o700
    commands = [" ".join(process.cmdline()) for process in processes_in(brokers.dir)]
    for url in (brokers.nats_url, brokers.amqp_url):
        password = urlsplit(url).password
        assert not any(password in command for command in commands)
        files = [path for path in brokers.dir.rglob("*") if path.is_file()]
        holders = [path for path in files if password.encode() in path.read_bytes()]
        assert {path.stat().st_mode & 0o777 for path in holders} == {0o600}
        assert {path.name for path in holders} <= {"brokers.json", "nats.conf"}


def test_the_one_user_administers_rabbitmq(brokers):
    with admin_api(brokers) as api:
        api.put("/users/visitor", json={"password": "welcome", "tags": ""}).raise_for_status()
        api.delete("/users/visitor").raise_for_status()
        api.put("/queues/%2F/listed", json={"durable": True}).raise_for_status()
        assert [(user["name"], user["tags"]) for user in api.get("/users").json()] == [("dualplane", ["administrator"])]
        assert [vhost["name"] for vhost in api.get("/vhosts").json()] == ["/"]
        assert [permission["user"] for permission in api.get("/permissions").json()] == ["dualplane"]
        assert "listed" in [queue["name"] for queue in api.get("/queues").json()]


async def test_nats_wants_the_password_and_takes_large_messages(brokers):
    async with await nats.connect(brokers.nats_url) as client:
        assert client.max_payload == 8 * 1024 * 1024
    with socket.create_connection(("127.0.0.1", urlsplit(brokers.nats_url).port), 30) as stranger:
        stranger.sendall(b"CONNECT {}\r\nPING\r\n")
        assert b"Authorization Violation" in stranger.makefile("rb").read()


def test_a_folder_has_one_owner(brokers):
    with pytest.raises(Unavailable, match=f"in use by process {os.getpid()}"):
        Brokers(brokers.dir).start()
    assert brokers.rabbitmq.poll() is None


@pytest.mark.slow
def test_data_survives_a_stop_a_taken_port_and_a_kill(brokers):
    asyncio.run(store(brokers, b"before the stop"))
    amqp_url, old = brokers.amqp_url, urlsplit(brokers.nats_url)
    brokers.stop()
    assert brokers.rabbitmq.poll() == 0
    assert not {"beam.smp", "epmd", "nats-server"} & {process.name() for process in processes_in(brokers.dir)}
    with socket.create_server(("127.0.0.1", old.port)):
        brokers.start()
    new = urlsplit(brokers.nats_url)
    assert (brokers.amqp_url, new.password) == (amqp_url, old.password)
    assert new.port != old.port

    asyncio.run(store(brokers, b"before the kill"))
    asyncio.run(declare_and_kill(brokers, "newborn"))
    brokers.nats.kill()
    for server in (brokers.nats, brokers.rabbitmq):
        assert server.poll() == -9
        server.start()
    assert asyncio.run(fetch(brokers, 2)) == [[b"before the stop", b"before the kill"]] * 3
    assert asyncio.run(pass_through(brokers, "newborn", b"it works")) == b"it works"


@contextlib.contextmanager
def leaves_no_process():
    before = children()
    yield
    assert children() <= before


@pytest.mark.slow
def test_another_server_on_the_amqp_port_is_not_taken_for_rabbitmq(tmp_path):
    brokers = Brokers(tmp_path, disposable=True)
    brokers.reserve()
    address = ("127.0.0.1", urlsplit(brokers.amqp_url).port)
    exits = pytest.raises(Unavailable, match="rabbitmq-server exited")
    with leaves_no_process(), socket.create_server(address, backlog=4096), exits, brokers:
        pytest.fail("it counted as ready")


def test_a_broker_that_exits_gives_one_line_and_its_log(tmp_path, monkeypatch):
    monkeypatch.setenv("DUALPLANE_NATS_SERVER", "false")
    with leaves_no_process(), pytest.raises(Unavailable) as caught:
        Brokers(tmp_path).start()
    assert str(caught.value) == f"nats-server exited with status 1 while starting; see {tmp_path}/nats.log"


def test_ctrl_c_during_the_start_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(NatsServer, "wait_until_ready", interrupt)
    for _ in range(2):  # The second start shows that the folder was released.
        with leaves_no_process(), pytest.raises(KeyboardInterrupt):
            Brokers(tmp_path).start()


@pytest.mark.parametrize("text", ['{"version": 3}', '{"nats_password": "hunter2'])
def test_state_that_cannot_be_read_is_refused_and_kept(tmp_path, text):
    (tmp_path / "brokers.json").write_text(text)
    with pytest.raises(Unavailable, match="damaged or from a newer dualplane") as caught:
        Brokers(tmp_path).start()
    assert "hunter2" not in str(caught.value)
    assert (tmp_path / "brokers.json").read_text() == text


def test_a_folder_that_cannot_be_made_gives_one_line(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Unavailable, match=r"cannot run the brokers in .*: Not a directory"):
        Brokers(tmp_path / "file" / "brokers").start()
