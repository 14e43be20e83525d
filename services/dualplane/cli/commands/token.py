"""`dualplane token`: create, list, revoke and rotate tokens."""

from datetime import UTC, datetime
from typing import Annotated
from urllib.parse import quote

import typer

from dualplane.cli.gateway_calls import ask_gateway, without_secret
from dualplane.cli.terminal import Json, report_reply, say, table
from dualplane.schemas.api.bodies import CreatedToken, RotatedToken, TokenInfo, TokenList, TokenRequest
from dualplane.schemas.errors import validated
from dualplane.schemas.records.cluster import Role

app = typer.Typer(no_args_is_help=True, help="Create, list, revoke and rotate tokens.")


@app.command()
def create(
    role: Annotated[Role, typer.Option(help="What the token may do.")],
    name: Annotated[str | None, typer.Argument(help="A name to show in the list.")] = None,
    tenant: Annotated[
        str | None, typer.Option(help="By default every tenant for an admin, and `default` for other roles.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Create a token and print it. Only its hash is stored."""
    created = ask_gateway(CreatedToken, "POST", "tokens", validated(TokenRequest, name=name, role=role, tenant=tenant))
    report_reply(created, created.token, as_json=as_json)
    if not as_json:
        say(f"created {_described(created)}; it cannot be shown again. Its AMQP user is {created.username}")


@app.command("list")
def list_tokens(as_json: Json = False) -> None:
    """List the tokens that were created. The cluster's first admin token is not among them."""
    listed = ask_gateway(TokenList, "GET", "tokens")
    rows = [
        (t.id, t.name, t.role, t.tenant or "*", f"{datetime.fromtimestamp(t.created_at, UTC):%Y-%m-%d %H:%M} UTC")
        for t in listed.tokens
    ]
    report_reply(listed, table(("ID", "NAME", "ROLE", "TENANT", "CREATED"), rows), as_json=as_json)


@app.command()
def revoke(
    which: Annotated[str, typer.Argument(metavar="ID_OR_NAME", help="The token's id or name, or the token itself.")],
    as_json: Json = False,
) -> None:
    """Revoke a token, and end its open connections."""
    revoked = ask_gateway(TokenInfo, "DELETE", f"tokens/{quote(without_secret(which), safe='')}")
    report_reply(revoked, f"revoked {_described(revoked)}", as_json=as_json)


@app.command("rotate-admin")
def rotate_admin(as_json: Json = False) -> None:
    """Replace the cluster's first admin token, and print the new one. The old one never works again."""
    rotated = ask_gateway(RotatedToken, "POST", "admin-token")
    report_reply(rotated, rotated.token, as_json=as_json)
    if as_json:
        return
    say("replaced the admin token; give the new one to whatever used the old one, such as DUALPLANE_TOKEN")
    if rotated.pending:
        say(f"RabbitMQ takes the old one until the gateway reaches it: {rotated.pending}")


def _described(token: TokenInfo) -> str:
    return f"{token.role} token {token.id} for {f'tenant {token.tenant}' if token.tenant else 'the whole cluster'}"
