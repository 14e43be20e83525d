"""The commands, and how the process ends."""

import contextlib
import logging
import os
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from dualplane.cli.commands import apply, camera, demo, model, publish, serve, status, tail, token, up, worker
from dualplane.cli.output import say
from dualplane.runtime.logs import configure_logging
from dualplane.schemas.errors import DualplaneError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command()(up.up)
app.command(add_help_option=False, context_settings=serve.PASS_FLAGS_ON)(serve.serve)
app.command()(apply.apply)
app.command()(status.status)
app.command()(publish.publish)
app.command()(tail.tail)
app.add_typer(camera.app, name="camera")
app.add_typer(model.app, name="model")
app.add_typer(token.app, name="token")
app.add_typer(worker.app, name="worker")


def _show_version(asked: bool) -> None:
    if asked:
        print(version("dualplane"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """One inference cluster for camera streams. Client commands read DUALPLANE_URL and DUALPLANE_TOKEN."""


def main() -> None:
    configure_logging("warning", logging.Formatter("dualplane: %(message)s"))
    _treat_endings_as_ctrl_c()
    try:
        app(prog_name="dualplane")
    except DualplaneError as error:
        say(f"error: {error}")
        sys.exit(1)
    except ModuleNotFoundError as error:
        say(f"error: this needs the package {error.name}; install dualplane with the extra cpu or gpu")
        sys.exit(1)
    finally:
        _flush_quietly()


def _treat_endings_as_ctrl_c() -> None:
    """So that there is one way out, and it cleans up."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.
    for ending in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, ending) and signal.getsignal(getattr(signal, ending)) != signal.SIG_IGN:
            signal.signal(getattr(signal, ending), lambda *_: signal.raise_signal(signal.SIGINT))


def _flush_quietly() -> None:
    """After `| head` has closed the pipe, Python would complain as it exits."""
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
