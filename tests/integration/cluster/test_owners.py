"""Whose a subscription is. tests/contract/test_users.py has what the broker makes of a permission."""

import asyncio

import pytest

from dualplane.gateway.auth.ownership import PermissionChange, change_to, check_room_to_own
from dualplane.gateway.state.subscriptions import OpenedFeeds
from dualplane.runtime.data.plane import Permission
from dualplane.schemas.api.bodies import Subscribe, TokenRequest
from dualplane.schemas.errors import Forbidden, Refused
from tests.support.api import bearer, create
from tests.support.services.gateways import Gateways
from tests.support.sites import BASE, apply


def reading(*words):
    return Permission(frozenset(["subscribe"]), frozenset(words))


async def ask(http, token, durable="counter", pattern="shop/*"):
    body = {"pattern": pattern, "durable": durable}
    return await http.post("/v1/subscriptions", json=body, headers=token and bearer(token))


async def owners(http):
    return {each["name"]: each["owner"] for each in (await http.get("/v1/subscriptions")).json()["subscriptions"]}


async def on_broker(local, *tokens):
    [held] = await local.broker.permissions()
    return [held[token["username"], "shop"].subscriptions for token in tokens]


async def transfer(http, to, by=None, name="shop/counter"):
    return await http.put(f"/v1/subscriptions/{name}/owner", json={"token": to}, headers=by and bearer(by))


@pytest.fixture
async def pair(http):
    return [await create(http, "subscriber", "shop", name=name) for name in ("ann", "bob")]


async def test_a_subscription_is_its_makers_until_it_is_transferred_or_that_token_is_revoked(local, http, pair):
    ann, bob = pair
    boss, producer = await create(http, "admin", "shop"), await create(http, "producer", "shop")
    assert [(await ask(http, token)).status_code for token in (ann, boss, None, ann)] == [200] * 4
    for reply in (
        await ask(http, bob),
        await ask(http, bob, pattern="shop/other"),
        await http.put("/v1/subscriptions/shop/counter/cursor", json={"positions": []}, headers=bearer(bob)),
        await http.delete("/v1/subscriptions/shop/counter?force=true", headers=bearer(bob)),
    ):
        assert reply.status_code == 403
        assert reply.json()["error"] == (
            "subscription shop/counter belongs to the token ann; use that token or another name, "
            f"or have an admin run `dualplane subscription transfer shop/counter --to {bob['id']}`"
        )
    assert (await owners(http), await on_broker(local, *pair)) == ({"shop/counter": "ann"}, [{"counter"}, set()])

    stranger = await create(http, "subscriber", "default")
    refused = [
        await transfer(http, "bob", bob),
        await transfer(http, producer["id"]),
        await transfer(http, stranger["id"]),
    ]
    assert [reply.status_code for reply in refused] == [403, 400, 404]
    assert (await transfer(http, "bob", boss)).json()["id"] == bob["id"]
    assert await on_broker(local, *pair) == [set(), {"counter"}]
    assert [(await ask(http, token)).status_code for token in pair] == [403, 200]

    await http.delete("/v1/tokens/bob")
    assert await owners(http) == {"shop/counter": None}
    assert ((await ask(http, ann)).status_code, await owners(http)) == (200, {"shop/counter": "ann"})


async def test_one_of_the_site_file_goes_to_the_first_subscriber_to_ask_or_to_the_named_one(local, folder, http, pair):
    ann, bob = pair
    site = BASE + "subscriptions: {shop/counter: {}, shop/audit: {owner: eve}}"
    await apply(local, folder, site)
    assert (await ask(http, None)).status_code == 200
    assert (await owners(http), await on_broker(local, *pair)) == (
        {"shop/audit": "eve", "shop/counter": None},
        [set()] * 2,
    )
    assert [(await ask(http, token)).status_code for token in (bob, ann)] == [200, 403]
    assert "change its owner in the site file" in (await ask(http, ann, "audit")).json()["error"]
    assert (await transfer(http, "ann", name="shop/audit")).status_code == 409
    assert (await apply(local, folder, site)).changes == []

    for _ in range(2):  # The name stays reserved while its token is replaced.
        eve = await create(http, "subscriber", "shop", name="eve")
        assert await on_broker(local, eve, bob) == [{"audit"}, {"counter"}]
        await http.delete("/v1/tokens/eve")
        assert (await ask(http, ann, "audit")).status_code == 403
    await apply(local, folder, site.replace("counter: {}", "counter: {owner: ann}"))
    assert await on_broker(local, *pair) == [{"counter"}, set()]


async def test_an_admins_subscription_is_no_subscribers_to_take_in_a_later_tenant_either(local, folder, http, pair):
    await ask(http, None, "all", "*")
    await apply(local, folder, BASE.replace("shop: {}", "shop: {}, yard: {}"))
    for token in (pair[0], await create(http, "subscriber", "yard")):
        assert "belongs to the cluster's admin" in (await ask(http, token, "all", "*")).json()["error"]


async def test_the_last_owner_of_a_name_has_no_right_to_its_next_subscription(local, http, pair):
    await ask(http, pair[0])
    assert (await http.delete("/v1/subscriptions/shop/counter", headers=bearer(pair[0]))).status_code == 204
    assert (await ask(http, pair[1])).status_code == 200
    assert await on_broker(local, *pair) == [set(), {"counter"}]


async def test_of_two_tokens_that_ask_two_gateways_at_once_one_gets_it(tmp_path):
    gateways = Gateways(tmp_path)
    started = [await gateways.start(name) for name in ("one", "two")]
    admin, wanted = started[0].authenticator.first_admin, Subscribe(pattern="default/*", durable="counter")
    made = [await gateway.tokens.create(TokenRequest(role="subscriber"), admin) for gateway in started]
    asking = [
        gateway.subscriptions.open(wanted, gateway.authenticator.identify(each.token))
        for gateway, each in zip(started, made, strict=True)
    ]
    answers = await asyncio.gather(*asking, return_exceptions=True)
    assert {type(answer) for answer in answers} == {OpenedFeeds, Forbidden}


MANY = [f"{number:098}" for number in range(41)]


@pytest.mark.parametrize(
    ("held", "existing", "change"),
    [
        ([reading("a")], {"a"}, None),
        ([reading("a"), Permission()], {"a"}, (reading("a"), False)),
        ([None], {"a"}, (reading("a"), True)),
        ([reading("a", "theirs")], {"a", "theirs"}, (reading("a"), True)),
        ([reading("newer")], None, (reading("a", "newer"), False)),
        ([reading("a", "deleted")], {"a"}, None),
        ([reading("a", *MANY)], {"a"}, (reading("a"), True)),
    ],
)
def test_connections_end_only_when_a_right_is_taken_away(held, existing, change):
    assert change_to(reading("a"), held, existing) == (change and PermissionChange(*change))


def test_a_token_has_no_more_subscriptions_than_the_broker_can_list():
    check_room_to_own(f"shop/{number:098}" for number in range(240))
    with pytest.raises(Refused, match="several tokens"):
        check_room_to_own(f"shop/{number:098}" for number in range(241))
