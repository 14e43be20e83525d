"""`dualplane up`: a cluster on this machine, in the foreground."""

import asyncio
import contextlib
import shlex
import time
from pathlib import Path
from typing import Annotated

import typer

from dualplane.cli.commands.apply import apply_and_report
from dualplane.cli.site import LocalSite
from dualplane.cli.terminal import say, stderr
from dualplane.runtime.files.writing import write_private
from dualplane.runtime.net.addresses import DEFAULT_PORT

_TOKEN_CHECK_S = 1.0


def up(
    file: Annotated[Path | None, typer.Option("--file", "-f", help="A site file to apply.")] = None,
    folder: Annotated[Path, typer.Option("--dir", help="The folder for state and logs.")] = Path(".dualplane"),
    port: Annotated[int, typer.Option(min=0, max=65535, help="The gateway's port; 0 for any.")] = DEFAULT_PORT,
    workers: Annotated[int, typer.Option(min=0, max=64, help="How many workers share the cores.")] = 2,
) -> None:
    """Run private brokers and every service on this machine, until Ctrl-C."""
    from dualplane.cli.local.cluster import LocalCluster, stop_undisturbed

    site = LocalSite.read(file) if file else None
    cluster = LocalCluster(folder, port=port, workers=workers)
    client_env = folder / "client.env"
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        cluster.brokers.reserve()
        stack.callback(cluster.brokers.stop)
        client_env.unlink(missing_ok=True)  # Its presence means "ready", and a killed run leaves it behind.
        if site:
            site.prefetch()
        with stderr.status("starting the brokers and the services"):
            stack.enter_context(cluster.running())
        if site:
            asyncio.run(apply_and_report(site, cluster.gateway()))
        token = cluster.token
        _write_client_env(client_env, cluster.url, token)
        stack.callback(client_env.unlink, missing_ok=True)
        stack.callback(stop_undisturbed)
        if cluster.given_token not in (None, token):
            say("the token in DUALPLANE_ADMIN_TOKEN has been replaced, and stays invalid; unset it, or set a new one")
        say(f"dualplane is ready at {cluster.url}. Ctrl-C stops it. In another terminal:")
        say(f"  export $(cat {shlex.quote(str(client_env))}) && dualplane status")
        say(f"The dashboard is at {cluster.url}/; log in with the token in that file.")
        while True:
            time.sleep(_TOKEN_CHECK_S)
            with contextlib.suppress(OSError):  # On a full disk, it is tried again.
                if (current := cluster.token) != token:
                    _write_client_env(client_env, cluster.url, current)
                    token = current
                    say(f"the admin token was replaced; {client_env} has the new one")


def _write_client_env(path: Path, url: str, token: str) -> None:
    write_private(path, f"DUALPLANE_URL={url}\nDUALPLANE_TOKEN={token}\n")
