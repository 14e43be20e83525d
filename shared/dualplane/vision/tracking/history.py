"""What a track's past says of its object: its label, whether it is real, and whether it has moved. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from dualplane.schemas.wire.checkpoint import FIRST_PATIENCE_S, MAX_VOTES, Box
from dualplane.vision.tracking.candidates import Candidate

CONFIRM_S = 0.13
"""For so long an object must be detected, after its first detection, before it can give an event."""
SLOW_CAMERA_S = 1.0
"""With frames so far apart, a second detection may never come."""
LOST_S = 1.5
"""After so long unseen, a track continues only with a close match, where it was or where it was going."""
_PREDICTABLE_S = 4.0
"""After so long unseen, nobody can tell where a moving object is."""
MAX_MISSES = 30
"""A lost track is kept for so many frames, in case its object is found again in the same place."""

_MISSES_TO_LOSE = 3
_TENTATIVE_S = 0.3
_COVERED_DELAY = 30.0
"""How much longer confirming takes for an unsure box that lies within a better one, and may be its torso."""
_CORRELATED_S = 0.125
"""A detector repeats its mistakes in frames that are closer together than this."""
_WEAK_S = 4.0
"""Weak detections stand for an object for so long, or a coat on a hook would keep a visit open."""
_LARGER_S, _SMALLER_S = 0.3, 2.0
"""An odd size is believed once it has lasted so long. Hidden legs are given `patience_s`."""
_PATIENCE_PER_S, _MOST_PATIENCE_S = 10.0, 600.0
_NEW_HEIGHT_S = 2.0
"""A new height earns no patience for so long, since it may be a reflection or two people in one box."""


@dataclass(slots=True)
class TrackHistory:
    """The checkpoint's `Track`, which explains the fields, without the filter's estimate."""

    id: int | None
    label: str
    seen_seq: int
    origin: Box | None
    has_appeared: bool
    hits: int = 0
    votes: dict[str, float] = field(default_factory=dict)
    doubt_s: float = CONFIRM_S
    age_s: float = 0.0
    misses: int = 0
    unseen_s: float = 0.0
    weak_s: float = 0.0
    odd_s: tuple[float, float] = (0.0, 0.0)
    patience_s: float = FIRST_PATIENCE_S
    is_reported: bool = False
    is_hidden: bool = False

    @property
    def has_moved(self) -> bool:
        return self.origin is None

    @property
    def is_lost(self) -> bool:
        return self.misses >= _MISSES_TO_LOSE and self.unseen_s >= LOST_S

    @property
    def is_predictable(self) -> bool:
        return not self.is_lost or self.unseen_s <= _PREDICTABLE_S

    @property
    def is_forgotten(self) -> bool:
        if self.id is None:
            return self.unseen_s > _TENTATIVE_S
        return self.is_lost and (not self.is_reported or (self.misses >= MAX_MISSES and not self.is_predictable))

    @property
    def is_believed(self) -> bool:
        return self.doubt_s <= 0 and self.weak_s <= _WEAK_S and not self.is_hidden

    def see(self, seq: int, found: Candidate, step_s: float, frame_s: float) -> None:
        """Call it before the track is given its id."""
        self.seen_seq, self.hits, self.misses, self.unseen_s = seq, self.hits + 1, 0, 0.0
        if not found.votes:
            self.weak_s += step_s
            self.label = found.label if self.id is None else self.label
            return
        self.weak_s = 0.0
        self._vote(found.votes)
        if self.doubt_s > 0 and (self.id is not None or frame_s >= SLOW_CAMERA_S):
            delay = _COVERED_DELAY * found.covered * max(1 - found.score, 0) / (1 + step_s / _CORRELATED_S)
            self.doubt_s = max(self.doubt_s - step_s / (1 + delay), 0.0)

    def see_at_rest(self, seq: int, step_s: float) -> None:
        """Nothing has moved. That adds time to two detections, but is no second one."""
        self.seen_seq = seq
        if self.weak_s:
            self.weak_s += step_s
        elif self.doubt_s < CONFIRM_S:
            self.doubt_s = max(self.doubt_s - step_s, 0.0)

    def miss(self, step_s: float) -> None:
        self.misses, self.unseen_s = self.misses + 1, round(self.unseen_s + step_s, 5)

    def accepted_sizes(self, odd: Sequence[float], pivot: Sequence[float], step_s: float) -> list[int]:
        """The axes whose odd size has lasted long enough to be the object's own. `odd` is the growth, or else 0."""
        if not odd[1]:
            self.patience_s = min(self.patience_s + _PATIENCE_PER_S * step_s, _MOST_PATIENCE_S)
        accepted, odd_s = [], [0.0, 0.0]
        for axis, growth in enumerate(odd):
            if not growth:
                continue
            sign, is_bottom = math.copysign(1, growth), axis == 1 and not pivot[axis]
            smaller_s = max(self.patience_s, _LARGER_S) if is_bottom else _SMALLER_S
            if (lasted_s := max(self.odd_s[axis] * sign, 0.0)) < (_LARGER_S if growth > 0 else smaller_s):
                odd_s[axis] = (lasted_s + step_s) * sign
                continue
            accepted.append(axis)
            if is_bottom:
                self.patience_s = -_NEW_HEIGHT_S * _PATIENCE_PER_S
        self.odd_s = odd_s[0], odd_s[1]
        return accepted

    def _vote(self, votes: dict[str, float]) -> None:
        for label, score in votes.items():
            self.votes[label] = self.votes.get(label, 0.0) + score
        if len(self.votes) > 1:
            self.votes = dict(sorted(self.votes.items(), key=lambda each: -each[1])[:MAX_VOTES])
        self.label = next(iter(self.votes))
