"""`dualplane subscription`."""

import json
from typing import Annotated

import typer

from dualplane.cli.asking import ask_gateway, without_secret
from dualplane.cli.output import Json, report, report_json
from dualplane.cli.views.subscriptions import print_subscriptions
from dualplane.client.blocking import connect
from dualplane.client.gateway import route
from dualplane.schemas.api.bodies import TokenInfo, Transfer
from dualplane.schemas.api.status import SubscriptionList
from dualplane.schemas.names import checked, scoped_name

app = typer.Typer(no_args_is_help=True, help="List, transfer and delete durable subscriptions.")


@app.command("list")
def list_subscriptions(as_json: Json = False) -> None:
    """List the durable subscriptions, each with its backlog, its reader and its owner."""
    with connect() as cluster:
        subscriptions = cluster.subscriptions()
    if as_json:
        report_json(SubscriptionList(subscriptions=subscriptions).model_dump_json())
    elif subscriptions:
        print_subscriptions(subscriptions)
    else:
        report("no durable subscriptions")


@app.command()
def transfer(
    subscription: Annotated[str, typer.Argument(help="TENANT/NAME, as `dualplane subscription list` shows it.")],
    to: Annotated[str, typer.Option(metavar="ID_OR_NAME", help="A token, as `dualplane token list` shows it.")],
    as_json: Json = False,
) -> None:
    """Give a subscription to another token, with its backlog. The last owner is disconnected from the broker."""
    name = checked(scoped_name, subscription)
    token = ask_gateway(TokenInfo, "PUT", route("subscriptions", name, "owner"), Transfer(token=without_secret(to)))
    if as_json:
        report_json(json.dumps({"transferred": name, "owner": token.name or token.id}))
    else:
        report(f"subscription {name} now belongs to the token {token.name or token.id}")


@app.command()
def delete(
    subscription: Annotated[str, typer.Argument(help="TENANT/NAME, as `dualplane subscription list` shows it.")],
    force: Annotated[bool, typer.Option("--force", help="Also discard its backlog, and cut off its reader.")] = False,
    as_json: Json = False,
) -> None:
    """Delete a subscription. If the site file has it, remove it there too, or the next `apply` brings it back."""
    name = checked(scoped_name, subscription)
    with connect() as cluster:
        cluster.delete_subscription(name, force=force)
    if as_json:
        report_json(json.dumps({"deleted": name}))
    else:
        report(f"deleted subscription {name}")
