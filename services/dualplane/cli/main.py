"""The table of commands, and how errors and signals end the process."""

import contextlib
import logging
import os
import pkgutil
import signal
import sys
from typing import Annotated, NoReturn

import typer
from pydantic import ValidationError

from dualplane.runtime.service.logs import configure_logging
from dualplane.schemas.errors import DISK_FULL_ERRORS, DualplaneError, first_mistake
from dualplane.schemas.refusals import unwritable

COMMANDS = {
    "demo": "demo:demo",
    "up": "up:up",
    "serve": "serve:serve",
    "apply": "apply:apply",
    "status": "status:status",
    "events": "history:events",
    "counts": "history:counts",
    "uptime": "history:uptime",
    "stream": "streams:stream_app",
    "subscription": "streams:subscription_app",
    "explain": "status:explain",
    "usage": "status:usage",
    "doctor": "doctor:doctor",
    "publish": "publish:publish",
    "tail": "streams:tail",
    "output": "output:app",
    "job": "job:app",
    "trace": "trace:app",
    "camera": "publish:camera_app",
    "model": "model:app",
    "token": "token:app",
    "worker": "worker:app",
    "nats-users": "serve:nats_users",
}
"""Where each is in `commands`, as `MODULE:NAME`: a function or, if it has subcommands, a Typer app."""

_PASS_FLAGS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


def _app_for(words: list[str]) -> typer.Typer:
    """Imports only the command that is named, which saves each service and client time and memory."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name in words[:1] if words and words[0] in COMMANDS else COMMANDS:
        command = pkgutil.resolve_name(f"dualplane.cli.commands.{COMMANDS[name]}")
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        elif name == "serve":  # Its flags are the settings, which it parses itself.
            app.command(name, add_help_option=False, context_settings=_PASS_FLAGS_ON)(command)
        else:
            app.command(name)(command)
    return app


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("dualplane"))
        raise typer.Exit


def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """One inference cluster for camera streams. Client commands read DUALPLANE_URL and DUALPLANE_TOKEN."""


def main() -> None:
    # httpx would import its own command line, and with that Click, Pygments and much of Rich.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    configure_logging("warning", logging.Formatter("dualplane: %(message)s"))
    _treat_signals_as_ctrl_c()
    try:
        _app_for(sys.argv[1:])(prog_name="dualplane")
    except DualplaneError as error:
        _fail(str(error))
    except ValidationError as error:
        _fail(str(first_mistake(error)))
    except UnicodeEncodeError as error:
        _fail(f"a name {unwritable(error)}")
    except ModuleNotFoundError as error:
        _fail(f"this needs the package {error.name}; install dualplane with the extra cpu or gpu")
    except OSError as error:
        if error.errno not in DISK_FULL_ERRORS:
            raise
        _fail(f"cannot write {error.filename or 'a file'}, because its disk is full; make room on it")
    finally:
        _flush_quietly()


def _fail(message: str) -> NoReturn:
    from dualplane.cli.terminal import say  # Only now, since a service has no other use for Rich.

    say(f"error: {message}")
    sys.exit(1)


def _treat_signals_as_ctrl_c() -> None:
    """So that there is one way out, and it cleans up."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda *_: signal.raise_signal(signal.SIGINT))


def _flush_quietly() -> None:
    """After `| head` has closed the pipe, Python would complain as it exits."""
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
