"""RabbitMQ itself holds a token to its role and its tenant, whatever client it is used with."""

import contextlib
from urllib.parse import urlsplit

import httpx
import pika
import pytest
from pika.exceptions import AMQPConnectionError, ChannelClosedByBroker, ConnectionClosedByBroker

from dualplane.client import Forbidden, Unauthorized, blocking
from dualplane.schemas.wire.queues import durable_queue, frame_queue, preview_queue
from tests.support.commands import json_lines, one_error, run
from tests.support.samples.models import jpeg

pytestmark = [pytest.mark.brokers, pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")]

FRAMES = frame_queue("shop/cam", "lossless").name
RESULTS = durable_queue("shop/kept", "shop/*").name


def create(env, role, tenant="shop"):
    [created] = json_lines(run("token", "create", "--role", role, "--tenant", tenant, "--json", env=env))
    return created


@pytest.fixture(scope="module")
def tokens(env):
    return {role: create(env, role) for role in ("producer", "subscriber")}


@pytest.fixture(scope="module")
def log_in(env, tokens):
    headers = {"Authorization": f"Bearer {env['DUALPLANE_TOKEN']}"}
    with httpx.Client(base_url=env["DUALPLANE_URL"], headers=headers, trust_env=False, timeout=90) as http:
        owner = {"Authorization": f"Bearer {tokens['subscriber']['token']}"}
        http.post("/v1/subscriptions", json={"pattern": "shop/*", "durable": "kept"}, headers=owner)
        opened = http.put("/v1/streams/shop/cam", json={"model": "colours", "delivery": "lossless"})
    address = urlsplit(opened.json()["broker"]["url"])

    def connect(token, vhost="dualplane.shop"):
        credentials = pika.PlainCredentials(token["username"], token["token"])
        return pika.BlockingConnection(pika.ConnectionParameters(address.hostname, address.port, vhost, credentials))

    return connect


def allowed(connection):
    attempts = {
        "send frames": lambda channel: channel.basic_publish("dualplane.frames", "nowhere", b""),
        "read frames": lambda channel: channel.basic_consume(FRAMES, print),
        "purge frames": lambda channel: channel.queue_purge(FRAMES),
        "take the worker's lease": lambda channel: channel.basic_get(f"{FRAMES}.consumer"),
        "read results": lambda channel: channel.basic_cancel(channel.basic_consume(RESULTS, print)),
        "forge results": lambda channel: channel.basic_publish("dualplane.results", "cam", b""),
        "write to any queue": lambda channel: channel.basic_publish("", RESULTS, b""),
        "declare": lambda channel: channel.queue_declare("", exclusive=True),
        "bind": lambda channel: channel.queue_bind(RESULTS, "dualplane.frames", FRAMES),
        "delete": lambda channel: channel.queue_delete(RESULTS),
    }
    succeeded = set()
    with connection:
        for name, attempt in attempts.items():
            channel = connection.channel()
            channel.confirm_delivery()
            with contextlib.suppress(ChannelClosedByBroker):
                attempt(channel)
                succeeded.add(name)
    return succeeded


def test_no_token_can_read_the_gateways_previews_on_the_broker(log_in, tokens):
    for token in tokens.values():
        with log_in(token) as connection, pytest.raises(ChannelClosedByBroker, match="ACCESS_REFUSED"):
            connection.channel().basic_consume(preview_queue("shop", "a" * 32).name, print)


def test_a_plain_client_can_do_only_its_roles_work(log_in, tokens):
    assert allowed(log_in(tokens["producer"])) == {"send frames"}
    assert allowed(log_in(tokens["subscriber"])) == {"read results"}


def test_a_subscription_changes_hands_with_its_backlog_and_its_last_owner_keeps_no_right(env, log_in, tokens):
    old, new = tokens["subscriber"], create(env, "subscriber")
    queue = durable_queue("shop/handed", "shop/handed").name
    with blocking.connect(env["DUALPLANE_URL"], old["token"]) as reader:
        with reader.subscribe("shop/handed", durable="handed"):
            pass
        with (
            reader.subscribe("shop/handed") as live,
            blocking.connect(env["DUALPLANE_URL"], env["DUALPLANE_TOKEN"]) as admin,
        ):
            with admin.publish("shop/handed", model="colours", delivery="lossless") as stream:
                stream.send(jpeg())
                assert live.get(timeout_s=60).seq == 0
                assert allowed(log_in(new)) == set()
                plain = log_in(old)
                (channel := plain.channel()).basic_cancel(channel.basic_consume(queue, print))

                done = run("subscription", "transfer", "shop/handed", "--to", new["token"], env=env)
                assert done.stdout == f"subscription shop/handed now belongs to the token {new['id']}\n"
                with pytest.raises(ConnectionClosedByBroker):
                    plain.sleep(60)
                stream.send(jpeg())
            assert live.get(timeout_s=60).seq == 1
        with pytest.raises(Forbidden, match=f"belongs to the token {new['id']}"):
            reader.delete_subscription("shop/handed", force=True)
    with log_in(old) as connection, pytest.raises(ChannelClosedByBroker, match="ACCESS_REFUSED"):
        connection.channel().queue_purge(queue)
    with blocking.connect(env["DUALPLANE_URL"], new["token"]) as reader:
        with reader.subscribe("shop/handed", durable="handed") as results:
            assert [results.get(timeout_s=60).seq for _ in range(2)] == [0, 1]
        [row] = [line for line in run("subscription", "list", env=env).stdout.splitlines() if "shop/handed" in line]
        assert row.split()[-1] == new["id"]
        reader.delete_subscription("shop/handed", force=True)


@pytest.mark.parametrize("vhost", ["dualplane.yard", "dualplane.default", "/"])
def test_a_plain_client_cannot_enter_another_tenant(log_in, tokens, vhost):
    for token in tokens.values():
        with pytest.raises(AMQPConnectionError, match="NOT_ALLOWED"):
            log_in(token, vhost)


def test_guest_and_an_empty_password_fail(log_in, tokens):
    for token in ({"username": "guest", "token": "guest"}, tokens["producer"] | {"token": ""}):
        with pytest.raises(AMQPConnectionError, match="ACCESS_REFUSED"):
            log_in(token)


@pytest.mark.usefixtures("log_in")
def test_the_sdk_works_with_these_rights_and_no_others(env, tokens):
    producing, reading = (blocking.connect(env["DUALPLANE_URL"], tokens[role]["token"]) for role in tokens)
    with producing as producer, reading as reader, reader.subscribe("*") as results:
        with producer.publish("shop/cam") as stream:
            stream.send(jpeg())
        assert results.get(timeout_s=60).status == producer.infer(jpeg(), model="colours").status == "ok"
        for forbidden in (producer.publish("yard/cam", model="colours"), reader.subscribe("yard/*")):
            with pytest.raises(Forbidden, match="tenant yard"), forbidden:
                pass


def test_revoking_ends_open_connections_and_refuses_new_ones(env, log_in):
    token = create(env, "admin")
    plain = log_in(token)
    with blocking.connect(env["DUALPLANE_URL"], token["token"]) as cluster:
        with cluster.subscribe("shop/quiet") as results, cluster.publish("shop/cam") as stream:
            assert token["id"] in run("token", "list", env=env).stdout
            assert token["id"] in run("token", "revoke", token["token"], env=env).stdout

            with pytest.raises(ConnectionClosedByBroker):
                plain.sleep(60)
            with pytest.raises(Unauthorized):
                results.get(timeout_s=60)
            with pytest.raises(Unauthorized):
                stream.send(jpeg())
        with pytest.raises(Unauthorized, match="revoked"):
            cluster.status()
    with pytest.raises(AMQPConnectionError, match="ACCESS_REFUSED"):
        log_in(token)
    assert "no token has that id" in one_error(run("token", "revoke", token["id"], env=env))
