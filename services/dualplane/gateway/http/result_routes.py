"""The subscriber's routes."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, WebSocket

from dualplane.gateway.auth.access import Authenticator, Caller
from dualplane.gateway.auth.broker_users import BrokerCredentials
from dualplane.gateway.http.dependencies import Host, Scoped, TheCaller, provide
from dualplane.gateway.http.errors import error_for, error_response
from dualplane.gateway.http.sockets import serve_socket
from dualplane.gateway.state.subscriptions import SubscriptionService
from dualplane.gateway.status.service import StatusService
from dualplane.runtime.delivery.subscriber import Subscriber
from dualplane.schemas.api.bodies import Cursor, Subscribe, SubscriptionLocation, TokenInfo, Transfer
from dualplane.schemas.api.status import SubscriptionList
from dualplane.schemas.errors import DualplaneError
from dualplane.schemas.names import checked, name_of, stream_pattern, tenant_of

Reports = Annotated[StatusService, provide(StatusService)]
Subscriptions = Annotated[SubscriptionService, provide(SubscriptionService)]
Credentials = Annotated[BrokerCredentials, provide(BrokerCredentials)]
Auth = Annotated[Authenticator, provide(Authenticator)]

router = APIRouter(tags=["results"])
sockets = APIRouter()

_SUBSCRIPTION = "/subscriptions/{tenant}/{name}"


@router.get("/subscriptions")
async def list_subscriptions(reports: Reports, caller: TheCaller) -> SubscriptionList:
    """The durable ones, each with its owner, backlog and reader. A tenant's token sees only that tenant's."""
    if caller.tenant is None:
        caller.require_admin()
    return await reports.subscriptions(caller)


@router.post("/subscriptions")
async def subscribe(
    wanted: Subscribe, subscriptions: Subscriptions, credentials: Credentials, caller: TheCaller, host: Host
) -> SubscriptionLocation:
    """Makes a queue for each tenant that the pattern covers, and says where they are."""
    feeds, reader = await subscriptions.open(_permitted(wanted, caller), caller)
    broker = await credentials.issue(caller, [feed.queue.tenant for feed in feeds], host)
    return SubscriptionLocation(broker=broker, feeds=feeds, reader=reader)


@router.put(_SUBSCRIPTION + "/cursor", status_code=204)
async def save_cursor(subscription: Scoped, cursor: Cursor, subscriptions: Subscriptions, caller: TheCaller) -> None:
    """Records where the reader stopped, so that the next one is not shown a result again."""
    caller.require("subscribe", tenant_of(subscription))
    await subscriptions.save_cursor(subscription, cursor.positions, caller)


@router.delete(_SUBSCRIPTION, status_code=204)
async def delete_subscription(
    subscription: Scoped, subscriptions: Subscriptions, caller: TheCaller, force: bool = False
) -> None:
    """Without `force`, refused while results are waiting."""
    caller.require("subscribe", tenant_of(subscription))
    await subscriptions.delete(subscription, caller, force=force)


@router.put(_SUBSCRIPTION + "/owner")
async def transfer_subscription(
    subscription: Scoped, to: Transfer, subscriptions: Subscriptions, caller: TheCaller
) -> TokenInfo:
    """Gives it to another token, with its backlog, and disconnects the last owner from the broker."""
    caller.require_admin(tenant_of(subscription))
    return await subscriptions.transfer(subscription, to.token, caller)


@sockets.websocket("/results")
async def results(
    socket: WebSocket, subscriptions: Subscriptions, authenticator: Auth, caller: TheCaller, pattern: str = "*"
) -> None:
    """One JSON result in each text message. Never durable: a socket cannot say what its reader has handled."""
    try:
        wanted = _permitted(Subscribe(pattern=checked(stream_pattern, pattern)), caller)
        subscriber = await subscriptions.open_subscriber(wanted)
    except DualplaneError as error:
        await socket.send_denial_response(error_response(error_for(caller, error)))
        return
    try:
        parts = partial(_forward, subscriber, socket), partial(_until_closed, socket)
        await serve_socket(socket, caller, authenticator, *parts)
    finally:
        await subscriber.close()


async def _forward(subscriber: Subscriber, socket: WebSocket) -> None:
    async for result in subscriber:
        await socket.send_text(result.model_dump_json())


async def _until_closed(socket: WebSocket) -> None:
    while (await socket.receive())["type"] != "websocket.disconnect":
        pass


def _permitted(wanted: Subscribe, caller: Caller) -> Subscribe:
    """To a tenant's token, `*` is that tenant."""
    if tenant_of(wanted.pattern) == "*" and caller.tenant is not None:
        wanted = wanted.model_copy(update={"pattern": f"{caller.tenant}/{name_of(wanted.pattern)}"})
    caller.require("subscribe", tenant_of(wanted.pattern))
    return wanted
