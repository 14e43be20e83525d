"""Works out which frames of a video are missing, from what went into its decoder and what came out. Pure.

Whole files also have packets that give no frame, and pauses between frames. So either counts only beside a sign of
damage, between the same two keyframes.
"""

import statistics
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

_STEPS_KEPT = 64
_PAUSE_FRAMES = 1.5
_REORDERED_FRAMES = 8
"""Frames are not stored in the order in which they are shown, so a cut also takes some from just before it."""
_PLACES_NAMED = 5
_FIX = "copy it again from where it was recorded"


class MissingSpan(NamedTuple):
    """A stretch of the video, and how many frames it lacks."""

    start_s: float
    end_s: float
    frames: int


class FileEnding(NamedTuple):
    """What the file says of its own end."""

    is_broken: bool = False
    duration_s: float | None = None
    unread_frames: int | None = None
    """Of those that its index lists, if it has one."""


@dataclass
class _Packet:
    at_s: float
    timestamp_s: float | None
    must_show: bool

    def is_before(self, timestamp_s: float | None) -> bool:
        """Shown just before that time. Much earlier means that the timestamps have restarted."""
        return timestamp_s is not None and self.timestamp_s is not None and 0 < timestamp_s - self.timestamp_s < 1


class MissingFrames:
    """Counts the frames that a video has lost, and words the report.

    Packets are numbered in the order of the file. Times are seconds from the start, except for timestamps.
    """

    def __init__(self, frame_s: float, *, has_timestamps: bool = True) -> None:
        """A file without timestamps shows no pause where a part of it was passed over."""
        self.frames = 0
        self._stated_frame_s = frame_s
        self._has_timestamps = has_timestamps
        self._last_s = -frame_s
        self._steps_s = deque[float](maxlen=_STEPS_KEPT)
        self._losses: list[MissingSpan] = []
        self._flaws: list[MissingSpan] = []
        self._is_exact = True
        self._given_up: set[int] = set()
        # The rest is about the frames since the last keyframe.
        self._awaited: dict[int, _Packet] = {}
        self._shown: set[float] = set()
        self._pauses: list[MissingSpan] = []
        self._failed: list[int] = []
        self._skips: dict[int, float] = {}

    def expect(self, number: int, at_s: float | None, timestamp_s: float | None, *, must_show: bool) -> None:
        """With `must_show`, a packet that gives no frame is itself a sign of damage."""
        self._awaited[number] = _Packet(self._end_s() if at_s is None else at_s, timestamp_s, must_show)

    def fail(self, number: int) -> None:
        """The decoder refused this packet."""
        if number in self._awaited:
            self._failed.append(number)

    def flaw(self, number: int, at_s: float) -> None:
        """The decoder had to fill in a part of this packet's frame."""
        if number in self._awaited:
            self._flaws.append(MissingSpan(at_s, at_s + self._frame_s(), 0))

    def skip(self, number: int) -> None:
        """Some of the file may have been passed over, just before this packet."""
        self._skips[number] = self._end_s()

    def is_given_up(self, number: int | None) -> bool:
        """After damage, a decoder may hand out a frame long after its time."""
        return number in self._given_up

    def show(self, number: int | None, at_s: float, timestamp_s: float | None, *, is_key: bool) -> None:
        step_s = at_s - self._last_s
        if step_s > _PAUSE_FRAMES * (frame_s := self._frame_s()):
            self._pauses.append(MissingSpan(self._last_s + frame_s, at_s, round(step_s / frame_s) - 1))
        self._steps_s.append(step_s)
        self._last_s, self.frames = at_s, self.frames + 1
        if number is not None:
            self._awaited.pop(number, None)
            if is_key:
                self._settle(number, timestamp_s)
        if timestamp_s is not None:
            self._shown.add(timestamp_s)

    def report(self, ending: FileEnding) -> str | None:
        """The end of a sentence that starts with the file's name. None if nothing is missing."""
        frame_s, end_s = self._frame_s(), self._end_s()
        near_end_s = end_s - _REORDERED_FRAMES * frame_s
        last_pauses = [pause for pause in self._pauses if pause.end_s > near_end_s]
        self._settle(None, None)
        unread = ending.unread_frames or 0
        is_cut = ending.is_broken or unread > 0 or any(loss.start_s > self._last_s for loss in self._losses)
        is_known = ending.duration_s is not None and end_s < ending.duration_s + 1  # Or one of them is wrong.
        if ending.unread_frames is None and (is_cut or (self._losses and not self._has_timestamps)):
            # Only the duration can tell how many there were.
            self._is_exact = False
            counted = sum(loss.frames for loss in self._losses if loss.end_s > near_end_s)
            stated = round(((ending.duration_s or 0) - end_s) / frame_s)
            unread = max(stated + sum(pause.frames for pause in last_pauses) - counted, 0)
        missing = unread + sum(loss.frames for loss in self._losses)
        if is_known and not unread and all(loss.end_s <= near_end_s for loss in self._losses):
            is_cut = False  # Only sound, or an index, came after the last frame.
        damage = [loss for loss in self._losses + self._flaws if not is_cut or loss.start_s < near_end_s]
        if not (is_cut or damage):
            return None
        causes = [f"damaged {_places(damage)}"] if damage else []
        if is_cut:
            causes.append(f"cut off at {end_s:.1f} s" + (f" of {ending.duration_s:.1f} s" if is_known else ""))
        return f"is {', and '.join(causes)}: {self._amount(missing, is_known or not is_cut)}; {_FIX}"

    def _amount(self, missing: int, is_known: bool) -> str:
        if is_known and not missing and self._flaws:
            return f"parts of {len(self._flaws)} of its {self.frames} frames are missing"
        if not is_known or not missing:
            least = f", but at least {missing}" if missing else ""
            return f"{self.frames} frames could be read, and it does not say how many more it had{least}"
        about = "" if self._is_exact else "about "
        return f"{about}{missing} of its {self.frames + missing} frames {'is' if missing == 1 else 'are'} missing"

    def _settle(self, keyframe: int | None, timestamp_s: float | None) -> None:
        """No packet from before a keyframe gives a frame after it."""

        def is_before(number: int) -> bool:
            return keyframe is None or number < keyframe

        due = [number for number, each in self._awaited.items() if is_before(number) or each.is_before(timestamp_s)]
        packets = {number: self._awaited.pop(number) for number in due}
        # A packet may hold only notes on a frame that comes in another.
        packets = {number: each for number, each in packets.items() if each.timestamp_s not in self._shown}
        skips = [self._skips.pop(number) for number in list(self._skips) if is_before(number - 1)]
        failed = [number for number in self._failed if number in packets]
        frame_s = self._frame_s()
        lost = [
            MissingSpan(each.at_s, each.at_s + frame_s, 1)
            for each in packets.values()
            if failed or skips or each.must_show
        ]
        if skips and not self._has_timestamps:
            lost.append(MissingSpan(skips[0], skips[0], 0))
        elif skips:  # The pauses include the packets that gave no frame, unless those came last.
            lost = self._pauses + [loss for loss in lost if loss.start_s > self._last_s]
            self._is_exact &= not self._pauses
        self._losses += sorted(lost)
        self._failed = [number for number in self._failed if number in self._awaited]
        self._given_up = set(packets) if lost else set()
        self._shown, self._pauses = set(), []

    def _frame_s(self) -> float:
        """Timestamps are rounded, so the stated rate is the better one wherever they agree."""
        usual_s = statistics.median(self._steps_s) if len(self._steps_s) > 2 else self._stated_frame_s
        return self._stated_frame_s if abs(usual_s / self._stated_frame_s - 1) < 0.1 else usual_s

    def _end_s(self) -> float:
        return self._last_s + self._frame_s()


def _places(losses: list[MissingSpan]) -> str:
    spans: list[tuple[float, float]] = []
    for start_s, end_s, _ in sorted(losses):
        if spans and start_s - spans[-1][1] < 1:
            start_s, earlier_end_s = spans.pop()
            end_s = max(end_s, earlier_end_s)
        spans.append((max(start_s, 0), end_s))
    named = [f"from {start:.1f} to {end:.1f} s" if end - start > 0.15 else f"at {start:.1f} s" for start, end in spans]
    more = len(named) - _PLACES_NAMED
    *others, last = [*named[:_PLACES_NAMED], f"in {more} more places"] if more > 1 else named
    return f"{', '.join(others)} and {last}" if others else last
