"""`dualplane tail`: prints results as they come."""

import asyncio
import contextlib
from typing import Annotated

import typer

from dualplane.cli.output import Json, report_result, say
from dualplane.client import connect
from dualplane.schemas.errors import suggest
from dualplane.schemas.names import matches, stream_pattern

_DURABLE_HELP = (
    "Read the durable subscription of this name, which is made if need be. "
    "This consumes it: no other reader gets what is printed."
)


def tail(
    pattern: Annotated[str, typer.Argument(help="Such as 'retail/*', or '*' for every stream.")],
    count: Annotated[int | None, typer.Option(min=1, help="Stop after so many results.")] = None,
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
