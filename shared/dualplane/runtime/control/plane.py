"""The control plane as services see it: best-effort messages, and a store written by compare-and-set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from dualplane.schemas.errors import Refused

Subject = tuple[str, ...]
"""Where a message goes, as words of any text, which each plane escapes. `nats/users.py` says who may use which."""

HEARTBEATS: Subject = ("heartbeats",)
SCHEDULERS: Subject = ("schedulers",)
STORE_CHANGES: Subject = ("store",)
PREVIEW_WATCHES: Subject = ("previews",)
ATTEMPT_CHECKS: Subject = ("attempts",)


def inbox(role: str, name: str) -> Subject:
    return ("inbox", role, name)


def checkup_requests(role: str, name: str) -> Subject:
    return ("examine", role, name)


def worker_requests(worker: str) -> Subject:
    """Separate from its inbox, like the next two, so that only a scheduler can send it assignments."""
    return ("questions", worker)


def releases(worker: str) -> Subject:
    return ("releases", worker)


def handovers(worker: str) -> Subject:
    return ("handovers", worker)


def output_replies(gateway: str) -> Subject:
    return ("outputs", gateway)


def attempt_verdicts(runner: str) -> Subject:
    return ("verdicts", runner)


class Conflict(Refused):
    """Someone else wrote the key first."""


@dataclass(frozen=True)
class Entry:
    """The last write to one key of the store."""

    key: str
    value: bytes | None
    """None once the key is deleted."""
    revision: int


@dataclass(frozen=True)
class Changes:
    """What was written to the store after a given revision."""

    entries: list[Entry]
    """The latest entry of each key that changed, oldest first."""
    revision: int
    from_start: bool
    """The entries are all there is. After the first read, this means that the store was lost."""


class ControlPlane(Protocol):
    """A connection for messages and for the store.

    Revisions rise with every write to any key, and keep rising if the store is lost.
    The store's methods raise `Unavailable` at their deadline; a write may then have been applied.
    """

    @property
    def connected(self) -> bool: ...

    @property
    def server_host(self) -> str | None:
        """The host of the server that it is connected to."""

    @property
    def refusals(self) -> list[str]:
        """What the server has lately not permitted, each with its fix."""

    @property
    def warnings(self) -> list[str]:
        """What is unsafe about the server, each with its fix."""

    async def connect(self) -> None:
        """Raises if the first attempt fails. Afterwards the plane reconnects by itself, for ever."""

    async def close(self) -> None: ...

    async def ping(self) -> None:
        """Returns once the server has all that was published before, or raises `Unavailable`."""

    async def publish(self, subject: Subject, data: bytes) -> None:
        """Never raises and never queues: while the plane is down, the message is lost."""

    async def subscribe(self, subject: Subject, receive: Callable[[bytes], None]) -> None: ...

    async def subscribe_with_sender(self, subject: Subject, receive: Callable[[bytes, str], None]) -> None:
        """`receive` also gets the sender's role, which the server vouches for."""

    async def write(self, key: str, value: bytes | None, expected: int | None) -> int:
        """Writes, or deletes with None, and returns the new revision once that is on disk.

        Raises `Conflict` unless `expected` is the key's last revision, a deletion's included,
        or None for a key that was never written.
        """

    async def forget(self, key: str, revision: int) -> None:
        """Removes the tombstone of a key that was deleted at `revision`. A later write stays."""

    async def start_new_file(self) -> int:
        """Returns a revision. Once no key's last write is that old, nothing that was overwritten before is on disk."""

    async def changes(self, since: int) -> Changes: ...
