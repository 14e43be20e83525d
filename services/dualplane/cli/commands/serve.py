"""`dualplane serve` runs one service in this process, and `nats-users` prints the NATS users that services need."""

import asyncio
import ctypes
import faulthandler
import gc
import logging
import os
import signal
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import typer
from pydantic import ValidationError
from pydantic_settings import CliPositionalArg, SettingsError

from dualplane.runtime.control.nats.users import ROLES, accounts_block
from dualplane.runtime.service.logs import TEXT, JsonLines, configure_logging
from dualplane.runtime.service.settings import Settings
from dualplane.schemas.errors import InvalidInput, first_mistake, suggest
from dualplane.worker.models.watchdog import MustRestart

if TYPE_CHECKING:
    from dualplane.worker.pipeline import SchedulingPolicy

log = logging.getLogger(__name__)

_STUCK_LOOP_S = 120
_M_ARENA_MAX = -8


class _Arguments(Settings):
    """Runs one service. Each flag can also be a variable: --nats-url is DUALPLANE_NATS_URL."""

    service: CliPositionalArg[str]
    """extender, gateway, history, ingest, migrator, outputs, predictor, runner, scheduler or worker."""


def serve(context: typer.Context) -> None:
    """Run one service, set by DUALPLANE_* variables or flags."""
    run_service(context.args)


def run_service(words: list[str], scheduling: "SchedulingPolicy | None" = None) -> None:
    # Before NumPy loads: its own pool would take a thread for each core, beside our slots.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _keep_one_heap()
    if find_spec("sniffio") is None:  # httpcore would search the path for it several times in each request.
        sys.modules["sniffio"] = None  # type: ignore[assignment]
    arguments = _parse(words)
    import uvloop  # After the flags, so that `--help` needs no extra.

    as_text = arguments.log_format == "text" if arguments.log_format else sys.stderr.isatty()
    configure_logging(arguments.log_level, TEXT if as_text else JsonLines(arguments.service, arguments.name))
    try:
        uvloop.run(_serve(arguments.service, arguments, scheduling))
    except MustRestart as error:
        log.critical("%s", error)
        os._exit(1)  # An ordinary exit would wait for the thread that hangs.


def _keep_one_heap() -> None:
    """glibc would give each thread a heap of its own, which stays as large as it ever was."""
    if sys.platform == "linux" and "MALLOC_ARENA_MAX" not in os.environ:
        getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)(_M_ARENA_MAX, 1)


def _parse(words: list[str]) -> _Arguments:
    flags: dict[str, Any] = {
        "_cli_parse_args": words,
        "_cli_prog_name": "dualplane serve",
        "_cli_kebab_case": True,
        "_cli_hide_none_type": True,
        "_cli_exit_on_error": False,
    }
    try:
        arguments = _Arguments(**flags)
        if arguments.secrets_dir:
            if not arguments.secrets_dir.is_dir():
                raise InvalidInput(f"there is no folder {arguments.secrets_dir}; check DUALPLANE_SECRETS_DIR")
            arguments = _Arguments(**flags, _secrets_dir=arguments.secrets_dir)
    except OSError as error:
        raise InvalidInput(f"cannot read {error.filename} ({error.strerror}); check its permissions") from None
    except ValidationError as error:
        raise _bad_setting(first_mistake(error)) from None
    except SettingsError as error:
        # Up to the first flag only: what follows a misspelt one may be a password.
        problem = str(error).removeprefix("error parsing CLI: ")
        head, dashes, rest = problem.partition(" --")
        raise InvalidInput(f"{head}{dashes}{rest.split(' ')[0].split('=')[0]}; see `dualplane serve --help`") from None
    if arguments.service not in ROLES:
        raise InvalidInput(f"there is no service {arguments.service!r}; {suggest(arguments.service, ROLES)}")
    return arguments


def _bad_setting(mistake: InvalidInput) -> InvalidInput:
    key = mistake.path[0] if mistake.path else ""
    if key not in Settings.model_fields:
        return mistake
    return InvalidInput(f"--{key.replace('_', '-')} or DUALPLANE_{key.upper()}{str(mistake).removeprefix(key)}")


async def _serve(role: str, settings: Settings, scheduling: "SchedulingPolicy | None") -> None:
    from dualplane.cli.assembly import RealPlanes, assemble, run_until

    async with assemble(role, settings, RealPlanes(settings), scheduling) as service:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        _end_if_loop_sticks()
        gc.freeze()  # Or each full collection would walk all that was imported, while frames wait.
        await run_until(service, stop, settings)


def _end_if_loop_sticks() -> None:
    """For a call that hangs with the GIL held, where no Python code could notice. It also prints where."""
    faulthandler.dump_traceback_later(_STUCK_LOOP_S, exit=True)
    asyncio.get_running_loop().call_later(_STUCK_LOOP_S / 6, _end_if_loop_sticks)


def nats_users() -> None:
    """Print the part of NATS's configuration that gives each role its own user; see docs/guides/own-brokers.md."""
    print(accounts_block(), end="")
