"""What a camera has seen and the broker has not yet taken. A camera cannot wait, so the oldest goes. Pure."""

from collections import deque
from dataclasses import dataclass, field

from dualplane.schemas.frames import Origin

_LIVE_S = 0.5
_MOST_BYTES = 32 * 2**20
_MOST_SIGHTINGS = 256


@dataclass(frozen=True)
class Sighting:
    image: bytes = field(repr=False)
    captured_at: float
    origin: Origin


class Backlog:
    def __init__(self, *, live: bool) -> None:
        self.skipped = 0
        self._live = live
        self._waiting: deque[tuple[float, Sighting]] = deque()

    def put(self, sighting: Sighting, now_s: float) -> None:
        self._waiting.append((now_s, sighting))
        if self._live:
            self._drop_stale(now_s)
        while len(self._waiting) > _MOST_SIGHTINGS or sum(len(each.image) for _, each in self._waiting) > _MOST_BYTES:
            self._waiting.remove(next((e for e in self._waiting if not e[1].origin.camera_state), self._waiting[0]))
            self.skipped += 1

    def take(self) -> Sighting | None:
        return self._waiting.popleft()[1] if self._waiting else None

    def _drop_stale(self, now_s: float) -> None:
        """A change of state stays, and so does the last image, which any `still` after it refers to."""
        last_image = next((each for _, each in reversed(self._waiting) if each.image), None)
        kept = deque(
            (put_s, each)
            for put_s, each in self._waiting
            if now_s - put_s <= _LIVE_S or each.origin.camera_state or each is last_image
        )
        self.skipped += len(self._waiting) - len(kept)
        self._waiting = kept
