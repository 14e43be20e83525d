"""`dualplane worker`: empty a worker without a gap, and bring it back."""

import asyncio
import contextlib
import json
from typing import Annotated

import typer

from dualplane.cli.gateway_calls import ask_gateway
from dualplane.cli.terminal import Json, progress_bars, report
from dualplane.client.gateway import GatewayClient
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.api.bodies import Drain
from dualplane.schemas.errors import Unavailable
from dualplane.schemas.names import checked, plain_name

app = typer.Typer(no_args_is_help=True, help="Drain, resume and forget workers.")

Name = Annotated[str, typer.Argument(help="As `dualplane status` shows it.")]

_POLL_S = 0.2


@app.command()
def drain(
    name: Name,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for it to be empty.")] = 600,
    as_json: Json = False,
) -> None:
    """Move every stream off a worker, and wait until it is empty. It gets none until it is resumed."""
    state = asyncio.run(_drain(checked(plain_name, name), timeout))
    report(state.model_dump_json() if as_json else f"{name} is drained, and can be stopped")


@app.command()
def resume(name: Name, as_json: Json = False) -> None:
    """Let a drained worker take streams again."""
    state = ask_gateway(Drain, "DELETE", f"workers/{checked(plain_name, name)}/drain")
    report(state.model_dump_json() if as_json else f"{name} takes streams again")


@app.command()
def forget(name: Name, as_json: Json = False) -> None:
    """Stop reporting a worker, or another service, that has gone silent for good."""
    asyncio.run(_forget(checked(plain_name, name)))
    report(json.dumps({"forgotten": name}) if as_json else f"{name} is forgotten")


async def _forget(name: str) -> None:
    async with contextlib.aclosing(GatewayClient()) as gateway:
        await gateway.call("DELETE", f"workers/{name}")


async def _drain(name: str, timeout_s: float) -> Drain:
    give_up_s = now_s() + timeout_s
    async with contextlib.aclosing(GatewayClient()) as gateway:
        state = first = await gateway.ask(Drain, "PUT", f"workers/{name}/drain")
        with progress_bars(in_bytes=False) as progress:
            while state.streams:
                progress(f"draining {name}", first.streams - state.streams, first.streams)
                if now_s() > give_up_s:
                    raise Unavailable(
                        f"{name} still has {state.streams} streams, and drains on; see `dualplane status`"
                    )
                await asyncio.sleep(_POLL_S)
                state = await gateway.ask(Drain, "GET", f"workers/{name}/drain")
    return state
