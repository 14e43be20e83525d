"""How far a stream has been answered, and what carries over from frame to frame. Pure."""

from dualplane.schemas.baton import Baton, Scene
from dualplane.schemas.results import OFFLINE, OK, STILL, Gap, Result
from dualplane.schemas.site import StreamSpec
from dualplane.schemas.zones import WatchState
from dualplane.vision.events.watching import watch
from dualplane.vision.tracking import Tracker

_NOBODY = WatchState()


class Progress:
    def __init__(self, baton: Baton | None) -> None:
        baton = baton or Baton()
        self._run = baton.run
        self._next_seq = baton.next_seq
        self._tracker = Tracker(baton.tracker) if baton.tracker else None
        self._scene = baton.scene
        self._watching = baton.watching

    def answered_before(self, run: str) -> int:
        return self._next_seq if run == self._run else 0

    def settle(self, outcome: Result | Gap, spec: StreamSpec, track_above: float | None) -> Result | Gap:
        """Takes each outcome once, in order. With `track_above`, a result's detections include the weak ones."""
        if outcome.run != self._run:
            self._run = outcome.run
            self._forget()
        if isinstance(outcome, Gap):
            self._next_seq = outcome.before
            return outcome
        self._next_seq = outcome.seq + 1
        if outcome.status == OK and track_above is None:
            self._forget()
        elif outcome.status == OK and track_above is not None:
            self._scene = Scene.model_construct(
                detections=outcome.detections, threshold=track_above, width=outcome.width, height=outcome.height
            )
            return self._follow(outcome, self._scene, spec)
        elif outcome.status == STILL and self._scene:
            # Nothing has moved, so it is as if the last frame were seen again: tracks stay alive, and time passes.
            return outcome.model_copy(update={"events": self._follow(outcome, self._scene, spec).events})
        elif outcome.status == OFFLINE:  # Time in which nothing was seen counts for no dwell and no absence.
            self._watching = self._watching.model_copy(update={"captured_at": None})
        return outcome

    def baton(self, fps: float, bytes_per_s: float) -> Baton:
        return Baton(
            run=self._run,
            next_seq=self._next_seq,
            tracker=self._tracker.state() if self._tracker else None,
            scene=self._scene,
            watching=self._watching,
            fps=fps,
            bytes_per_s=bytes_per_s,
        )

    def _follow(self, result: Result, scene: Scene, spec: StreamSpec) -> Result:
        self._tracker = self._tracker or Tracker()
        tracked = self._tracker.update(result.seq, scene.detections, scene.threshold)
        result = result.model_copy(update={"detections": tracked, "width": scene.width, "height": scene.height})
        if not (spec.zones or spec.lines):
            return result
        self._watching, events = watch(self._watching, spec, result)
        return result.model_copy(update={"events": [*result.events, *events]})

    def _forget(self) -> None:
        self._tracker, self._scene, self._watching = None, None, _NOBODY
