"""A service whose whole work is to decide from the store."""

import math
from typing import ClassVar

from dualplane.runtime.control.plane import ControlPlane
from dualplane.runtime.control.store import Store
from dualplane.runtime.service.actor import MailboxMessage
from dualplane.runtime.service.base import Service
from dualplane.runtime.service.timing import now_s, until_next_tick_s
from dualplane.schemas.control.heartbeat import Heartbeat
from dualplane.schemas.errors import Unavailable

_EARLY_S = 0.05


class StoreService(Service[MailboxMessage]):
    """A service with a copy of the store. It is ready only while it can read the store."""

    steady_refresh_s: ClassVar[float] = 10.0
    """Between readings of the store while nobody tells of a change."""

    def __init__(self, name: str, control: ControlPlane) -> None:
        super().__init__(name, control)
        self._store = Store(control)
        self._outage: str | None = None
        """Why its last round could not use the store."""
        self._refresh_due_s = -math.inf

    def _note_change(self) -> None:
        """The next round reads the store, however late it comes."""
        self._refresh_due_s = -math.inf
        self.pace.quicken()

    def _note_outage(self, error: Unavailable) -> None:
        self._outage = str(error)
        self._note_change()

    async def _refresh_if_due(self) -> bool:
        """Whether it has read the store."""
        if not self.pace.is_quick and now_s() < self._refresh_due_s:
            return False
        self._refresh_due_s = now_s() + until_next_tick_s(self.steady_refresh_s) - _EARLY_S
        await self._store.refresh()
        self._outage = None
        return True

    async def check_ready(self) -> None:
        await super().check_ready()
        await self._store.refresh()

    def heartbeat(self) -> Heartbeat:
        return super().heartbeat().model_copy(update={"store_outage": self._outage})
