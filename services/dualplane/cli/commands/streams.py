"""`dualplane stream`, `subscription` and `tail`: delete streams, manage subscriptions, and print results."""

import asyncio
import contextlib
from typing import Annotated

import typer

from dualplane.cli.gateway_calls import ask_gateway, without_secret
from dualplane.cli.terminal import Json, report_reply, say
from dualplane.cli.views.results import report_result
from dualplane.cli.views.tables import subscriptions_table
from dualplane.client import blocking, connect
from dualplane.client.gateway import route
from dualplane.schemas.api.bodies import TokenInfo, Transfer
from dualplane.schemas.api.status import SubscriptionList
from dualplane.schemas.errors import suggest
from dualplane.schemas.names import checked, matches, scoped_name, stream_pattern

stream_app = typer.Typer(no_args_is_help=True, help="Delete streams.")

subscription_app = typer.Typer(no_args_is_help=True, help="List, transfer and delete durable subscriptions.")

_DURABLE_HELP = (
    "Read the durable subscription of this name, which is created if need be. "
    "This consumes it: no other reader gets what is printed."
)


@stream_app.command("delete")
def delete_stream(
    stream: Annotated[str, typer.Argument(help="TENANT/NAME, as `dualplane status` shows it.")],
    force: Annotated[bool, typer.Option("--force", help="Also discard what has not been delivered yet.")] = False,
    as_json: Json = False,
) -> None:
    """Delete a stream. If the site file has it, remove it there too, or the next `apply` brings it back."""
    name = checked(scoped_name, stream)
    with blocking.connect() as cluster:
        cluster.delete_stream(name, force=force)
    report_reply({"deleted": name}, f"deleted stream {name}", as_json=as_json)


@subscription_app.command("list")
def list_subscriptions(as_json: Json = False) -> None:
    """List the durable subscriptions, each with its backlog, its reader and its owner."""
    with blocking.connect() as cluster:
        subscriptions = cluster.subscriptions()
    text = subscriptions_table(subscriptions) if subscriptions else "no durable subscriptions"
    report_reply(SubscriptionList(subscriptions=subscriptions), text, as_json=as_json)


@subscription_app.command()
def transfer(
    subscription: Annotated[str, typer.Argument(help="TENANT/NAME, as `dualplane subscription list` shows it.")],
    to: Annotated[str, typer.Option(metavar="ID_OR_NAME", help="A token, as `dualplane token list` shows it.")],
    as_json: Json = False,
) -> None:
    """Give a subscription to another token, with its backlog. The last owner is disconnected from the broker."""
    name = checked(scoped_name, subscription)
    token = ask_gateway(TokenInfo, "PUT", route("subscriptions", name, "owner"), Transfer(token=without_secret(to)))
    report_reply(
        {"transferred": name, "owner": token.name or token.id},
        f"subscription {name} now belongs to the token {token.name or token.id}",
        as_json=as_json,
    )


@subscription_app.command("delete")
def delete_subscription(
    subscription: Annotated[str, typer.Argument(help="TENANT/NAME, as `dualplane subscription list` shows it.")],
    force: Annotated[bool, typer.Option("--force", help="Also discard its backlog, and cut off its reader.")] = False,
    as_json: Json = False,
) -> None:
    """Delete a subscription. If the site file has it, remove it there too, or the next `apply` brings it back."""
    name = checked(scoped_name, subscription)
    with blocking.connect() as cluster:
        cluster.delete_subscription(name, force=force)
    report_reply({"deleted": name}, f"deleted subscription {name}", as_json=as_json)


def tail(
    pattern: Annotated[str, typer.Argument(help="The streams, such as 'retail/*', or '*' for every stream.")],
    count: Annotated[int | None, typer.Option(min=1, help="Stop after this many results.")] = None,
    durable: Annotated[str | None, typer.Option(help=_DURABLE_HELP)] = None,
    as_json: Json = False,
) -> None:
    """Print one result a line, with the local time at which its frame was captured, until Ctrl-C."""
    asyncio.run(_tail(pattern, count, durable, as_json))


async def _tail(pattern: str, count: int | None, durable: str | None, as_json: bool) -> None:
    async with connect() as cluster, cluster.subscribe(pattern, durable=durable) as results:
        names = [stream.name for stream in (await cluster.status()).streams]
        if not any(matches(stream_pattern(pattern), name) for name in names):
            say(f"waiting, since no stream matches {pattern} yet; {suggest(stream_pattern(pattern), names)}")
        # Ctrl-C lands between results, so the subscription can close in good order.
        with contextlib.suppress(asyncio.CancelledError):
            printed = 0
            async for result in results:
                report_result(result, as_json=as_json)
                printed += 1
                if printed == count:
                    break
        if task := asyncio.current_task():
            task.uncancel()
