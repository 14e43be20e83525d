"""What a stream's owner leaves on the broker for the next one."""

from typing import ClassVar

from dualplane.schemas.codec import Message, Value
from dualplane.schemas.results import Detection
from dualplane.schemas.tracks import TrackerState
from dualplane.schemas.zones import WatchState


class Scene(Value):
    """What the model last saw, weak detections included. It holds for the `still` frames that follow."""

    detections: list[Detection]
    threshold: float
    width: int | None
    height: int | None


class Baton(Message):
    """The owner let go in good order. Every frame of `run` below `next_seq` has a confirmed outcome."""

    kind: ClassVar[str] = "baton"
    run: str | None = None
    next_seq: int = 0
    tracker: TrackerState | None = None
    scene: Scene | None = None
    watching: WatchState = WatchState()
    fps: float = 0.0
    bytes_per_s: float = 0.0


class Suspicion(Message):
    """Left before a frame is run alone, and withdrawn after. If the next owner finds it, the frame killed this one."""

    kind: ClassVar[str] = "suspicion"
    run: str
    seq: int
    deaths: int
