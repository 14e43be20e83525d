"""Finds the brokers' programs, and says how to install those that are missing."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

NATS = "nats-server"
RABBITMQ = "rabbitmq-server"

# Often missing from an ordinary user's PATH.
_SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/sbin", "/opt/homebrew/sbin", "/opt/homebrew/bin")
# Debian and Fedora; conda; Homebrew.
_RELEASE_FOLDERS = ("lib/rabbitmq/bin", "lib/rabbitmq/sbin", "libexec")
_ERLANG_FOLDERS = ("bin", "opt/erlang/bin", "opt/erlang@*/bin")
_ROOT_INSTALL_COMMANDS = {
    "apt-get": ("apt-get update", "apt-get install -y {packages}"),
    "dnf": ("dnf install -y {packages}",),
}


@dataclass(frozen=True)
class RabbitmqPrograms:
    """Where RabbitMQ's start script and its Erlang are."""

    server: Path
    erlang_bin: Path
    """Has `erl` and `epmd`."""


def find_nats() -> Path | None:
    return _find(NATS)


def find_rabbitmq() -> RabbitmqPrograms | None:
    found = _find(RABBITMQ)
    if found is None:
        return None
    # What is on PATH is often a wrapper that switches to the system's user or folder.
    prefixes = (found.parent.parent, found.resolve().parent.parent)
    release = (prefix / folder / RABBITMQ for prefix in prefixes for folder in _RELEASE_FOLDERS)
    server = _first_executable(release) or found
    # The nearest Erlang first: a release runs only on a few versions, and PATH may have another.
    own_erlang = (
        erl
        for prefix in server.resolve().parents[:-1]
        for folder in _ERLANG_FOLDERS
        for erl in sorted(prefix.glob(f"{folder}/erl"), reverse=True)
    )
    erl = _first_executable(own_erlang) or _which("erl")
    return None if erl is None else RabbitmqPrograms(server, erl.parent)


def missing_brokers() -> list[str]:
    return [name for name, found in ((NATS, find_nats()), (RABBITMQ, find_rabbitmq())) if found is None]


def install_hint() -> str:
    """The command that installs the missing brokers on this system, or both if none is missing."""
    missing = missing_brokers() or [NATS, RABBITMQ]
    if wrong := [variable for variable in map(_variable, missing) if _names_no_program(variable)]:
        return f"unset {' '.join(wrong)}"
    packages = " ".join(missing)
    sudo = "" if os.geteuid() == 0 else "sudo "
    for manager, commands in _ROOT_INSTALL_COMMANDS.items():
        if shutil.which(manager):
            return " && ".join(sudo + command.format(packages=packages) for command in commands)
    return f"brew install {packages.replace(RABBITMQ, 'rabbitmq')}"


def _variable(program: str) -> str:
    return f"DUALPLANE_{program.upper().replace('-', '_')}"


def _names_no_program(variable: str) -> bool:
    return bool(os.environ.get(variable)) and _which(os.environ[variable]) is None


def _find(program: str) -> Path | None:
    return _which(os.environ.get(_variable(program)) or program)


def _which(program: str) -> Path | None:
    found = shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), *_SYSTEM_FOLDERS]))
    return None if found is None else Path(found).absolute()


def _first_executable(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if shutil.which(path)), None)
