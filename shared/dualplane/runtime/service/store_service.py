"""A service whose whole work is to decide from the store."""

from dualplane.runtime.control.plane import ControlPlane
from dualplane.runtime.control.store import Store
from dualplane.runtime.service.actor import MailboxMessage
from dualplane.runtime.service.base import Service
from dualplane.schemas.control.heartbeat import Heartbeat


class StoreService(Service[MailboxMessage]):
    """A service with a copy of the store. It is ready only while it can read the store."""

    def __init__(self, name: str, control: ControlPlane) -> None:
        super().__init__(name, control)
        self._store = Store(control)
        self._outage: str | None = None
        """Why its last round could not use the store."""

    async def check_ready(self) -> None:
        await super().check_ready()
        await self._store.refresh()

    def heartbeat(self) -> Heartbeat:
        return super().heartbeat().model_copy(update={"store_outage": self._outage})
