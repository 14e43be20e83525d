"""How far a stream has been answered, and what carries over from frame to frame. Pure."""

from dualplane.schemas.baton import Baton
from dualplane.schemas.results import OK, Gap, Result
from dualplane.vision.tracking import Tracker


class Progress:
    def __init__(self, baton: Baton | None) -> None:
        self._run = baton.run if baton else None
        self._next_seq = baton.next_seq if baton else 0
        self._tracker = Tracker(baton.tracker) if baton and baton.tracker else None

    def answered_before(self, run: str) -> int:
        return self._next_seq if run == self._run else 0

    def settle(self, outcome: Result | Gap, track_above: float | None) -> Result | Gap:
        """Takes each outcome once, in order. With `track_above`, a result's detections include the weak ones."""
        if outcome.run != self._run:
            self._run, self._tracker = outcome.run, None
        self._next_seq = outcome.before if isinstance(outcome, Gap) else outcome.seq + 1
        if isinstance(outcome, Gap) or outcome.status != OK:
            return outcome
        if track_above is None:
            self._tracker = None
            return outcome
        self._tracker = self._tracker or Tracker()
        tracked = self._tracker.update(outcome.seq, outcome.detections, track_above)
        return outcome.model_copy(update={"detections": tracked})

    def baton(self, fps: float, bytes_per_s: float) -> Baton:
        tracker = self._tracker.state() if self._tracker else None
        return Baton(run=self._run, next_seq=self._next_seq, tracker=tracker, fps=fps, bytes_per_s=bytes_per_s)
