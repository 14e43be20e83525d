"""The control plane in memory."""

import asyncio
from collections.abc import Callable

from dualplane.runtime.control.nats.users import ADMIN, STORE_OWNER, may_hear, may_send, may_use_store
from dualplane.runtime.control.plane import Changes, Conflict, Entry, Subject
from dualplane.schemas.errors import Unavailable


class MemoryNats:
    """A NATS server in memory: its clients and its store."""

    def __init__(self) -> None:
        self.clients: list[MemoryControlPlane] = []
        self.entries: dict[str, Entry] = {}
        """In the order of their revisions."""
        self.first_revision = 1
        self.revision = 1

    def lose_store(self) -> None:
        self.entries = {}
        self.first_revision = self.revision = self.revision + 1


class MemoryControlPlane:
    """The `ControlPlane` of a `MemoryNats`. What NATS would forbid the role raises here, so tests notice."""

    def __init__(self, server: MemoryNats, role: str = ADMIN) -> None:
        self._server = server
        self._role = role
        self.server_host: str | None = None
        self.refusals: list[str] = []
        self.warnings: list[str] = []
        self._subscriptions: dict[Subject, list[Callable[[bytes, str], None]]] = {}

    async def connect(self) -> None:
        self._server.clients.append(self)

    async def close(self) -> None:
        if self.connected:
            self._server.clients.remove(self)

    async def ping(self) -> None:
        await self.round_trip()

    async def publish(self, subject: Subject, data: bytes) -> None:
        self._require(may_send(self._role, subject), subject)
        if self.connected:
            for client in self._server.clients:
                if subject in client._subscriptions:
                    client.carry(subject, data, self._role)

    async def subscribe(self, subject: Subject, receive: Callable[[bytes], None]) -> None:
        await self.subscribe_with_sender(subject, lambda data, _: receive(data))

    async def subscribe_with_sender(self, subject: Subject, receive: Callable[[bytes, str], None]) -> None:
        self._require(may_hear(self._role, subject), subject)
        self._subscriptions.setdefault(subject, []).append(receive)

    async def write(self, key: str, value: bytes | None, expected: int | None) -> int:
        self._require(may_use_store(self._role, key), key)
        await self.round_trip()
        server = self._server
        if expected != (server.entries[key].revision if key in server.entries else None):
            raise Conflict(f"{key} was changed by someone else meanwhile; try again")
        server.revision += 1
        server.entries.pop(key, None)
        server.entries[key] = Entry(key, value, server.revision)
        return server.revision

    async def forget(self, key: str, revision: int) -> None:
        self._require(self._role in (ADMIN, STORE_OWNER), key)
        await self.round_trip()
        if key in self._server.entries and self._server.entries[key].revision <= revision:
            del self._server.entries[key]

    async def start_new_file(self) -> int:
        await self.round_trip()
        return self._server.revision

    async def changes(self, since: int) -> Changes:
        self._require(may_use_store(self._role), "the store")
        await self.round_trip()
        server = self._server
        entries = [entry for entry in server.entries.values() if entry.revision > since]
        return Changes(entries, server.revision, from_start=since < server.first_revision)

    @property
    def connected(self) -> bool:
        return self in self._server.clients

    def carry(self, subject: Subject, data: bytes, sender: str) -> None:
        """The way from the server to this client."""
        asyncio.get_running_loop().call_soon(self.deliver, subject, data, sender)

    def deliver(self, subject: Subject, data: bytes, sender: str) -> None:
        if self.connected:
            for receive in self._subscriptions[subject]:
                receive(data, sender)

    async def round_trip(self) -> None:
        await asyncio.sleep(0)
        if not self.connected:
            raise Unavailable("the control plane is out of reach")

    def _require(self, is_permitted: bool, what: object) -> None:
        if not is_permitted:
            raise RuntimeError(f"runtime/control/nats/users.py does not let the {self._role} use {what} in this way")
