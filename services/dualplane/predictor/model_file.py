"""The network in the predictor's folder."""

import asyncio
import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING

from dualplane.schemas.errors import InvalidInput

if TYPE_CHECKING:
    from dualplane.forecast.model import DurationModel

log = logging.getLogger(__name__)


class ModelFile:
    """The trained network on disk, which is loaded anew whenever its file changes."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "predictor" / "durations.onnx"
        self.model: DurationModel | None = None
        self.written_at = -math.inf
        """Of the model in use."""
        self.faults = 0
        self._seen: tuple[int, int, float] | None = None

    async def refresh(self) -> None:
        """Loads the file if it has changed, so one that is copied here is used too."""
        try:
            status = self.path.stat()
        except OSError:
            if self.model:
                log.warning("%s is gone, so the simple estimator predicts durations", self.path)
            self.model, self.written_at, self._seen = None, -math.inf, None
            return
        if self._seen != (seen := (status.st_ino, status.st_size, status.st_mtime)):
            self._seen = seen
            try:
                self.model, self.written_at = await asyncio.to_thread(load, self.path), status.st_mtime
                log.info("the network in %s predicts durations", self.path)
            except (OSError, InvalidInput) as error:
                self.give_up(error)

    def give_up(self, error: Exception) -> None:
        self.model, self.written_at = None, -math.inf
        self.faults += 1
        log.error("cannot use %s: %s; the simple estimator answers until it is replaced", self.path, error)


def load(path: Path) -> "DurationModel":
    from dualplane.forecast.model import DurationModel  # Only now, since ONNX Runtime is large.

    return DurationModel(path.read_bytes())
