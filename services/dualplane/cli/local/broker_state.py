"""What the private brokers keep between runs, and the lock that gives their folder one owner."""

import contextlib
import fcntl
import os
import secrets
import time
from pathlib import Path
from typing import Literal, Self

import psutil
from pydantic import BaseModel, Field, ValidationError, field_validator

from dualplane.cli.local import orphan_killer
from dualplane.cli.local.ports import free_port, port_is_free, reserve_port
from dualplane.runtime.control.nats.users import ADMIN, ROLES
from dualplane.runtime.files.writing import make_folder, write_private
from dualplane.schemas.errors import Unavailable

_STATE_FILE = "brokers.json"
_LOCK_FILE = "brokers.lock"
_LOCK_DEADLINE_S = orphan_killer.GRACE_S + 5
_POLL_S = 0.05


def _new_secret() -> str:
    return secrets.token_hex(24)  # Needs no quoting in a URL or in a configuration file.


class Ports(BaseModel):
    """The brokers' ports on loopback."""

    nats: int = Field(default_factory=free_port, ge=1, le=65535)
    amqp: int = Field(default_factory=free_port, ge=1, le=65535)
    management: int = Field(default_factory=free_port, ge=1, le=65535)
    distribution: int = Field(default_factory=free_port, ge=1, le=65535)
    epmd: int = Field(default_factory=free_port, ge=1, le=65535)

    def without_taken(self) -> Self:
        kept = {name: port for name, port in self if port_is_free(port)}
        for port in kept.values():
            reserve_port(port)  # This fails while the previous run is still ending, which is no reason to move.
        return self.model_validate(kept)


class BrokerState(BaseModel):
    """What `brokers.json` holds: the brokers' passwords and ports."""

    version: Literal[1, 2] = 2
    """Version 1 had one password for NATS, which is dropped."""
    user: str = "dualplane"
    nats_passwords: dict[str, str] = Field(default={}, validate_default=True, repr=False)
    """By role."""
    amqp_password: str = Field(default_factory=_new_secret, repr=False)
    erlang_cookie: str = Field(default_factory=_new_secret, repr=False)
    node_name: str = "dualplane@localhost"
    """RabbitMQ's data is tied to this, so it leaves out the machine's name, which may change."""
    ports: Ports = Field(default_factory=Ports)

    @field_validator("nats_passwords")
    @classmethod
    def _one_for_each_role(cls, known: dict[str, str]) -> dict[str, str]:
        return {role: known.get(role) or _new_secret() for role in (ADMIN, *ROLES)}


def prepare_state(folder: Path) -> BrokerState:
    """The saved state or a new one, with ports that are free now. The caller holds the lock."""
    path = folder / _STATE_FILE
    try:
        state = BrokerState.model_validate_json(path.read_bytes()) if path.exists() else BrokerState()
    except ValidationError:
        raise Unavailable(
            f"{path} is damaged or from a newer dualplane; upgrade, or delete that file to get new passwords"
        ) from None
    state.version, state.ports = 2, state.ports.without_taken()
    write_private(path, state.model_dump_json(indent=2) + "\n")
    return state


def lock_folder(folder: Path) -> int:
    """A descriptor that holds the lock. The brokers inherit it, so it lasts until the last one is gone."""
    make_folder(folder)
    folder.chmod(0o700)
    with contextlib.ExitStack() as on_failure:
        lock = os.open(folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        on_failure.callback(os.close, lock)
        deadline_s = time.monotonic() + _LOCK_DEADLINE_S
        while not _try_lock(lock):
            # The brokers of an owner that was killed are on their way out, and worth waiting for.
            owner = os.pread(lock, 32, 0).decode(errors="replace").strip()
            if owner.isdecimal() and psutil.pid_exists(int(owner)):
                raise Unavailable(f"{folder} is in use by process {owner}; stop it or use another folder")
            if time.monotonic() > deadline_s:
                raise Unavailable(f"brokers of an earlier run still use {folder}; stop them first")
            time.sleep(_POLL_S)
        os.ftruncate(lock, 0)
        os.pwrite(lock, f"{os.getpid()}\n".encode(), 0)
        on_failure.pop_all()
    return lock


def _try_lock(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
