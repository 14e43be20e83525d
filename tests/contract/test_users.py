"""The broker's users, and what RabbitMQ itself lets each of them read."""

import secrets
from urllib.parse import urlsplit

import httpx
import pika
import pytest
from pika.exceptions import ChannelClosedByBroker, ConnectionClosedByBroker

from dualplane.runtime.data.plane import Permission
from dualplane.runtime.data.rabbit import layout
from dualplane.runtime.http.client import CONNECTION_LIMITS
from dualplane.schemas.names import job_stream
from dualplane.schemas.site.outputs import Selection
from dualplane.schemas.wire.queues import (
    durable_queue,
    durable_queue_id,
    frame_queue,
    history_queue,
    preview_queue,
    selection_queue,
    temporary_queue,
)

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")
on_rabbit = pytest.mark.parametrize("kind", [pytest.param("real", marks=pytest.mark.brokers)])

PRODUCER = Permission(frozenset(["produce"]))
ADMIN = Permission(frozenset(["produce", "subscribe"]), None)
OUTPUTS = Permission(frozenset(["read_outputs"]))
HISTORY = Permission(frozenset(["read_history"]))


def subscriber(*names):
    return Permission(frozenset(["subscribe"]), frozenset(durable_queue_id(f"any/{name}") for name in names))


@pytest.fixture
async def user(data):
    await data.topology.add_user(name := f"token-{secrets.token_hex(6)}", "password")
    yield name
    await data.topology.revoke(name)


@pytest.fixture
def api(brokers):
    login = urlsplit(brokers.amqp_url)
    auth = (login.username, login.password)
    with httpx.Client(
        base_url=f"{brokers.amqp_admin_url}/api/", auth=auth, limits=CONNECTION_LIMITS, trust_env=False, timeout=60
    ) as client:
        yield client


def log_in(brokers, user, tenant):
    address, credentials = urlsplit(brokers.amqp_url), pika.PlainCredentials(user, "password")
    parameters = pika.ConnectionParameters(address.hostname, address.port, layout.vhost(tenant), credentials)
    return pika.BlockingConnection(parameters)


def readable(connection, names):
    """Purging, getting and consuming are all allowed, or none is."""
    attempts = (
        lambda channel, name: channel.queue_purge(name),
        lambda channel, name: channel.basic_get(name),
        lambda channel, name: channel.basic_cancel(channel.basic_consume(name, print)),
    )
    allowed = [set() for _ in attempts]
    with connection:
        for name in names:
            for attempt, found in zip(attempts, allowed, strict=True):
                try:
                    attempt(connection.channel(), name)
                except ChannelClosedByBroker as error:  # A queue with one active consumer refuses any `get`, later.
                    if "ACCESS_REFUSED" in error.reply_text:
                        continue
                found.add(name)
    assert allowed[0] == allowed[1] == allowed[2]
    return allowed[0]


async def test_a_permission_is_listed_as_it_was_set_until_its_user_is_revoked(data, user):
    for permission in (Permission(), PRODUCER, OUTPUTS, HISTORY, subscriber(), subscriber("a", "zählung 1.b"), ADMIN):
        await data.topology.permit(user, data.tenant, permission, disconnect=permission == ADMIN)
        assert await data.topology.permissions(user) == [{(user, data.tenant): permission}]
    assert (await data.topology.permissions())[0][user, data.tenant] == ADMIN
    assert user in await data.topology.users()
    await data.topology.revoke(user)
    assert (await data.topology.permissions(user), user in await data.topology.users()) == ([{}], False)


@on_rabbit
async def test_each_role_reads_its_own_queues_and_no_other(data, user, brokers):
    tenant, job = data.tenant, job_stream(data.tenant, "0123456789ab")
    every = f"{tenant}/*"
    own, other = durable_queue(f"{tenant}/a.b", every), durable_queue(f"{tenant}/a_b", every)
    passing, frames = temporary_queue(every, "1", user), frame_queue(f"{tenant}/cam", "live")
    history = history_queue(tenant, "pictures")
    queues = [
        *(own, other, passing, frames, history),
        *(temporary_queue(every, "1", f"{user}0"), temporary_queue(every, "1"), preview_queue(tenant, "1")),
        *(
            durable_queue(job, job),
            frame_queue(job, "live"),
            selection_queue(f"{tenant}/out", Selection(pattern=every, send="results")),
        ),
        selection_queue(f"{tenant}/out", Selection(pattern=every, events=(), send="events", number=1)),
    ]
    for queue in queues:
        await data.topology.declare(queue)
    names = [name for queue in queues for name in (queue.name, *layout.auxiliary_queues(queue))]
    subscribers = {passing.name, own.name, layout.consumer_lock(own)}
    for permission, expected in (
        (PRODUCER, {layout.producer_lock(frames)}),
        (OUTPUTS, {name for queue in queues[-2:] for name in (queue.name, layout.consumer_lock(queue))}),
        (HISTORY, {history.name, *layout.auxiliary_queues(history)}),
        (subscriber("a.b", "a"), subscribers),
        (ADMIN, {*subscribers, other.name, layout.consumer_lock(other), layout.producer_lock(frames)}),
    ):
        await data.topology.permit(user, tenant, permission, disconnect=False)
        assert readable(log_in(brokers, user, tenant), names) == expected


@on_rabbit
async def test_what_the_first_release_granted_is_recognised_and_ends_with_its_connections(data, user, brokers, api):
    await data.topology.declare(queue := durable_queue(f"{data.tenant}/theirs", f"{data.tenant}/*"))
    wide = {"configure": "^$", "write": "^()$", "read": r"^((subscription|passing)\..*)$"}
    api.put(f"permissions/{layout.vhost(data.tenant)}/{user}", json=wide).raise_for_status()
    connection = log_in(brokers, user, data.tenant)
    connection.channel().queue_purge(queue.name)
    assert await data.topology.permissions(user) == [{(user, data.tenant): None}]

    await data.topology.permit(user, data.tenant, subscriber(), disconnect=True)
    with pytest.raises(ConnectionClosedByBroker):
        connection.sleep(60)
    assert readable(log_in(brokers, user, data.tenant), [queue.name]) == set()


@on_rabbit
async def test_a_user_with_a_tag_or_another_virtual_host_is_not_ours(data, user, api):
    api.put(f"users/{user}", json={"password": "password", "tags": "monitoring"}).raise_for_status()
    assert user not in await data.topology.users()
    await data.topology.add_user(user, "password")
    api.put(f"permissions/%2F/{user}", json={"configure": "", "write": "", "read": ""}).raise_for_status()
    assert (user in await data.topology.users(), await data.topology.permissions(user)) == (False, [{}])


@on_rabbit
async def test_the_broker_takes_as_many_subscriptions_as_a_token_may_have(data, user):
    for length in (3, 100):  # With those that it has deleted, which stay for a while.
        most = subscriber(*(f"{number:0{length}x}"[:length] for number in range(28_000 // (length + 2))))
        await data.topology.permit(user, data.tenant, most, disconnect=False)
        assert await data.topology.permissions(user) == [{(user, data.tenant): most}]
