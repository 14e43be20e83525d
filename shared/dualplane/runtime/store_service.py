"""A service whose whole work is to decide from the store."""

from dualplane.runtime.actor import Letter
from dualplane.runtime.control import ControlPlane
from dualplane.runtime.service import Service
from dualplane.runtime.store import Store
from dualplane.schemas.heartbeat import Heartbeat


class StoreService(Service[Letter]):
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
