"""Stands in for the player of a camera whose secrets cannot be opened."""

import asyncio
import logging
from collections.abc import Callable

from dualplane.ingest.player import Player
from dualplane.runtime.control.keys import Keys
from dualplane.runtime.control.sealing import CannotOpen, unseal
from dualplane.runtime.data.brokers import DataPlanes
from dualplane.schemas.control.messages import StreamAssignment

log = logging.getLogger(__name__)

_RETRY_S = 1.0


class KeylessPlayer(Player):
    """Reports why, until the key's file appears or is put back."""

    def __init__(
        self, assignment: StreamAssignment, planes: DataPlanes, keys: Keys, on_key: Callable[[], None]
    ) -> None:
        super().__init__(assignment, planes)
        self._keys = keys
        self._on_key = on_key

    def follow(self, assignment: StreamAssignment) -> bool:
        return False

    async def run(self) -> None:
        while True:
            try:
                unseal(self.assignment, self._keys)
            except CannotOpen as error:
                if str(error) != self._reason:
                    log.error(
                        "%s cannot be read: %s", self.assignment.stream, error, extra={"stream": self.assignment.stream}
                    )
                self._state, self._reason = "failed", str(error)
                await asyncio.sleep(_RETRY_S)
            else:
                return self._on_key()
