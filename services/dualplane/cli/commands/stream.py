"""`dualplane stream`."""

import json
from typing import Annotated

import typer

from dualplane.cli.output import Json, report, report_json
from dualplane.client.blocking import connect
from dualplane.schemas.names import checked, scoped_name

app = typer.Typer(no_args_is_help=True, help="Delete streams.")


@app.command()
def delete(
    stream: Annotated[str, typer.Argument(help="TENANT/NAME, as `dualplane status` shows it.")],
    force: Annotated[bool, typer.Option("--force", help="Also discard what has yet to be delivered.")] = False,
    as_json: Json = False,
) -> None:
    """Delete a stream. If the site file has it, remove it there too, or the next `apply` brings it back."""
    name = checked(scoped_name, stream)
    with connect() as cluster:
        cluster.delete_stream(name, force=force)
    if as_json:
        report_json(json.dumps({"deleted": name}))
    else:
        report(f"deleted stream {name}")
