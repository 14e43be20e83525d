"""The frames that a camera has sent and nobody has taken yet. Pure.

A frame is numbered as it comes in, so one that is skipped leaves a gap that its sender reports.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from dualplane.schemas.wire.frames import Origin

_LIVE_S = 0.5
_MOST_BYTES = 32 * 2**20
_MOST_FRAMES = 256


@dataclass(frozen=True)
class BufferedFrame:
    """A sampled frame or a change of the camera's state, with its number in the run."""

    seq: int
    image: bytes = field(repr=False)
    captured_at: float
    origin: Origin


class CameraBuffer:
    """A bounded queue of frames. A camera cannot wait, so the oldest are skipped."""

    def __init__(self, *, live: bool, on_put: Callable[[], None] = lambda: None) -> None:
        self.sampled = 0
        self.sampled_at = 0.0
        self.skipped = 0
        self._live = live
        self._on_put = on_put
        self._waiting: deque[tuple[float, BufferedFrame]] = deque()

    @property
    def waiting(self) -> list[BufferedFrame]:
        return [frame for _, frame in self._waiting]

    def put(self, image: bytes, captured_at: float, origin: Origin, now_s: float) -> None:
        self._waiting.append((now_s, BufferedFrame(self.sampled, image, captured_at, origin)))
        self.sampled, self.sampled_at = self.sampled + 1, captured_at
        self._on_put()
        if not (self._is_overfull() or (self._live and now_s - self._waiting[0][0] > _LIVE_S)):
            return
        # A change of state stays, and so does the last image, which any `still` after it refers to.
        last = next((each for _, each in reversed(self._waiting) if each.image), None)
        droppable = deque((at, each) for at, each in self._waiting if not each.origin.camera_state and each is not last)
        while self._is_overfull() or (self._live and droppable and now_s - droppable[0][0] > _LIVE_S):
            self._waiting.remove(droppable.popleft() if droppable else self._waiting[0])
            self.skipped += 1

    def take(self) -> BufferedFrame | None:
        return self._waiting.popleft()[1] if self._waiting else None

    def take_without_images(self) -> list[BufferedFrame]:
        """All up to the next image."""
        taken = []
        while self._waiting and not self._waiting[0][1].image:
            taken.append(self._waiting.popleft()[1])
        return taken

    def forget(self, before: int) -> None:
        """Removes frames that are sent or on disk, without counting them as skipped."""
        while self._waiting and self._waiting[0][1].seq < before:
            self._waiting.popleft()

    def _is_overfull(self) -> bool:
        return len(self._waiting) > _MOST_FRAMES or sum(len(each.image) for _, each in self._waiting) > _MOST_BYTES
