"""Replacing the first admin token, and removing the broker's users whose token is gone, with several gateways."""

import contextlib
import dataclasses

import msgpack
import pytest

from dualplane.runtime.control.plane import Changes
from dualplane.schemas.api.bodies import TokenRequest
from dualplane.schemas.errors import Forbidden, InvalidInput, Unauthorized, Unavailable
from tests.support.services.gateways import FIRST_TOKEN, Gateways

SECOND, THIRD = "the-second-admin-token", "the-third-admin-token"


@pytest.fixture
def gateways(tmp_path):
    return Gateways(tmp_path)


async def working(gateway, *tokens):
    await gateway.writer.refresh()
    found = []
    for token in tokens:
        with contextlib.suppress(Unauthorized):
            found.append(gateway.authenticator.identify(token).token)
    return found


async def rotate(gateway, token=FIRST_TOKEN):
    return (await gateway.tokens.rotate_admin(gateway.authenticator.identify(token))).token


async def create(gateway, role="producer", tenant=None):
    return await gateway.tokens.create(TokenRequest(role=role, tenant=tenant), gateway.authenticator.first_admin)


async def log_in(gateway, token):
    return (await gateway.credentials.issue(gateway.authenticator.identify(token), ["default"], "host")).username


async def test_a_replaced_token_stays_dead_on_every_gateway_whatever_each_is_set_to(gateways):
    one, two = await gateways.start("one"), await gateways.start("two")
    await log_in(one, FIRST_TOKEN)
    rotated = await rotate(one)
    assert await gateways.broker.users() == []
    for gateway in (one, two, await gateways.start("one"), await gateways.start("new")):
        assert await working(gateway, FIRST_TOKEN, rotated) == [rotated]

    await log_in(two, rotated)
    await gateways.start("two", SECOND)
    assert await gateways.broker.users() == []
    for gateway in (one, await gateways.start("one"), await gateways.start("two", rotated)):
        assert await working(gateway, FIRST_TOKEN, rotated, SECOND) == [SECOND]
    with pytest.raises(Unauthorized, match="replaced; use the new one, or set a new DUALPLANE_ADMIN_TOKEN"):
        one.authenticator.identify(rotated)

    kept = [entry.value or b"" for entry in gateways.nats.entries.values()]
    kept += [path.read_bytes() for path in gateways.folder.rglob("*") if path.is_file()]
    assert not any(token.encode() in each for token in (FIRST_TOKEN, rotated, SECOND) for each in kept)


async def test_a_lost_store_brings_no_replaced_token_back(gateways):
    running = await gateways.start("one")
    rotated = await rotate(running)
    gateways.nats.lose_store()
    assert await working(await gateways.start("one"), FIRST_TOKEN, rotated) == [rotated]

    gateways.nats.lose_store()
    unaware = await gateways.start("new")
    assert await working(running, FIRST_TOKEN, rotated) == [rotated]
    await running.admin_token.reconcile()
    assert await working(unaware, FIRST_TOKEN, rotated) == [rotated]


async def test_the_file_for_the_boxs_tools_follows_the_token_also_after_a_failed_write(gateways):
    (file := gateways.folder / "token").write_text(f"{FIRST_TOKEN}\n")
    gateway = await gateways.start("one", SECOND, admin_token_file=file)
    assert (file.read_text(), file.stat().st_mode & 0o777) == (SECOND, 0o600)
    assert await working(await gateways.start("two"), FIRST_TOKEN, SECOND) == [SECOND]

    (obstacle := gateways.folder / "token.new").mkdir()
    rotated = await rotate(gateway, SECOND)
    with pytest.raises(Unavailable, match="cannot write"):
        await gateway.admin_token.reconcile()
    obstacle.rmdir()
    await gateway.admin_token.reconcile()
    assert file.read_text() == rotated
    assert await working(await gateways.start("one", None, admin_token_file=file), SECOND, rotated) == [rotated]


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        (None, "needs DUALPLANE_ADMIN_TOKEN"),
        (" ", "is empty"),
        ("secret", "too easy"),
        ("ab" * 20, "too easy"),
        ("0123456789/abcdef=", "cannot send"),
    ],
)
async def test_a_weak_value_is_refused_and_replaces_nothing(gateways, value, fault):
    gateway = await gateways.start("one")
    with pytest.raises(InvalidInput, match=fault):
        await gateways.start("one", value)
    assert await working(gateway, FIRST_TOKEN) == [FIRST_TOKEN]


async def test_another_admin_of_the_cluster_may_rotate_and_a_tenants_may_not(gateways):
    gateway = await gateways.start("one")
    with pytest.raises(Forbidden):
        await rotate(gateway, (await create(gateway, "admin", "default")).token)
    rotated = await rotate(gateway, spare := (await create(gateway, "admin")).token)
    assert await working(gateway, FIRST_TOKEN, rotated, spare) == [rotated, spare]


async def test_the_new_token_is_told_even_if_the_broker_is_down(gateways, monkeypatch):
    async def down(_):
        raise Unavailable("cannot reach RabbitMQ")

    gateway = await gateways.start("one")
    former = await log_in(gateway, FIRST_TOKEN)
    with monkeypatch.context() as patch:
        patch.setattr(gateways.broker, "revoke", down)
        rotated = await gateway.tokens.rotate_admin(gateway.authenticator.identify(FIRST_TOKEN))
    assert (rotated.pending, await gateways.broker.users()) == ("cannot reach RabbitMQ", [former])
    await gateway.broker_users.reconcile()
    assert (await gateways.broker.users(), await working(gateway, rotated.token)) == ([], [rotated.token])


async def test_after_the_store_is_lost_its_tokens_users_go_and_nobody_elses(gateways):
    gateway, strangers = (
        await gateways.start("one"),
        ["admin-tools", "monitoring", "token-0123456789abc", "token-service"],
    )
    for user in strangers:
        await gateways.broker.add_user(user, "password")
    await create(gateway)
    admin = await log_in(gateway, FIRST_TOKEN)
    gateways.nats.lose_store()
    later = await create(gateway)
    await gateway.broker_users.reconcile()
    assert await gateways.broker.users() == sorted([*strangers, admin, later.username])


async def test_no_user_goes_because_the_store_is_down_stale_or_unreadable(gateways, monkeypatch):
    one, two = await gateways.start("one"), await gateways.start("two")
    created = await create(one)
    users = sorted([created.username, await log_in(one, await rotate(one))])

    async def nothing_new(since):
        return Changes([], since, from_start=False)

    with monkeypatch.context() as patch:
        patch.setattr(two.writer._store._control, "changes", nothing_new)
        await two.broker_users.reconcile()
    await two.writer._store._control.close()
    with pytest.raises(Unavailable):
        await two.broker_users.reconcile()
    key = f"token/{created.id}"
    gateways.nats.entries[key] = dataclasses.replace(
        gateways.nats.entries[key], value=msgpack.packb({"kind": "token", "v": 99})
    )
    await gateways.start("three")
    assert await gateways.broker.users() == users


async def test_a_token_that_another_gateway_makes_meanwhile_keeps_its_user(gateways, monkeypatch):
    one, two = await gateways.start("one"), await gateways.start("two")
    list_users, made = gateways.broker.users, []

    async def create_and_list():
        made.append(await create(one))
        return await list_users()

    monkeypatch.setattr(gateways.broker, "users", create_and_list)
    await two.broker_users.reconcile()
    assert await list_users() == [made[0].username]
