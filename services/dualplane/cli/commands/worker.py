"""`dualplane worker`: drain a worker, resume it, or forget one that is gone."""

import asyncio
from typing import Annotated

import typer

from dualplane.cli.gateway_calls import ask_gateway, with_gateway
from dualplane.cli.terminal import Json, progress_bars, report_reply
from dualplane.client.gateway import GatewayClient
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.api.bodies import Drain
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.names import checked, plain_name

app = typer.Typer(no_args_is_help=True, help="Drain, resume and forget workers.")

Name = Annotated[str, typer.Argument(help="Its name, as `dualplane status` shows it.")]

_POLL_S = 0.2


@app.command()
def drain(
    name: Name,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for it to be empty.")] = 600,
    as_json: Json = False,
) -> None:
    """Move every stream off a worker, and wait until it is empty. It gets none until it is resumed."""
    worker = checked(plain_name, name)
    state = with_gateway(lambda gateway: _drain(gateway, worker, timeout))
    report_reply(state, f"{name} is drained, and can be stopped", as_json=as_json)


@app.command()
def resume(name: Name, as_json: Json = False) -> None:
    """Let a drained worker take streams again."""
    state = ask_gateway(Drain, "DELETE", f"workers/{checked(plain_name, name)}/drain")
    report_reply(state, f"{name} takes streams again", as_json=as_json)


@app.command()
def forget(name: Name, as_json: Json = False) -> None:
    """Stop reporting a worker, or another service, that is gone for good."""
    path = f"workers/{checked(plain_name, name)}"
    with_gateway(lambda gateway: gateway.call("DELETE", path))
    report_reply({"forgotten": name}, f"{name} is forgotten", as_json=as_json)


async def _drain(gateway: GatewayClient, name: str, timeout_s: float) -> Drain:
    give_up_s = now_s() + timeout_s
    state = first = await gateway.ask(Drain, "PUT", f"workers/{name}/drain")
    with progress_bars(in_bytes=False) as progress:
        while state.streams:
            progress(f"draining {name}", first.streams - state.streams, first.streams)
            if now_s() > give_up_s:
                raise Unavailable(f"{name} still has {state.streams} streams and is draining; see `dualplane status`")
            await asyncio.sleep(_POLL_S)
            state = await gateway.ask(Drain, "GET", f"workers/{name}/drain")
    return state
