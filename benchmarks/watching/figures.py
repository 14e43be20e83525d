"""From what the arms did to the benchmark's figures. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

FPS = 5
HELD_SHARE = 0.98


class FrameAnswer(NamedTuple):
    """A frame that an arm ran the model on, or held back as still."""

    camera: int
    captured_at: float
    inferred: bool
    people: int
    """How many it found and tracked. Furniture scores near the threshold, and tells little."""
    delay_s: float = 0.0


@dataclass
class Turn:
    """What an arm did, and what that cost, in a stretch of time or in several."""

    seconds: float = 0.0
    cpu_s: Counter[str] = field(default_factory=Counter)
    """By process."""
    answers: list[FrameAnswer] = field(default_factory=list)

    @property
    def cores(self) -> float:
        return self.cpu_s.total() / self.seconds

    def answered_share(self, cameras: int, within_s: float = float("inf")) -> float:
        """Of the frames that were due, so one that was never sampled counts against it."""
        counts = Counter(each.camera for each in self.answers if each.delay_s <= within_s)
        return sum(min(count / (FPS * self.seconds), 1) for count in counts.values()) / cameras


def describe(turns: Sequence[Turn], cameras: int) -> dict[str, Any]:
    cpu_s, answers = sum((each.cpu_s for each in turns), Counter()), [one for each in turns for one in each.answers]
    whole = Turn(sum(each.seconds for each in turns), cpu_s, answers)
    by_process = {name: round(used_s / whole.seconds, 4) for name, used_s in cpu_s.most_common()}
    return {
        "cores": round(whole.cores, 4),
        "cores_by_round": [round(each.cores, 3) for each in turns],
        "answered": round(whole.answered_share(cameras), 3),
        "frames_inferred": sum(each.inferred for each in answers),
        "people_found": sum(each.people for each in answers),
    } | ({"cores_by_process": by_process} if len(by_process) > 1 else {})


def ratios(arms: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """A peer's CPU time over dualplane's, for each pair that ran."""
    pairs = {
        "vs_plain_loop_busy": ("plain_loop_busy", "dualplane_busy"),
        "vs_plain_loop_idle": ("plain_loop_idle", "dualplane_idle"),
        "vs_roboflow": ("roboflow_busy", "dualplane_busy"),
        "vs_plain_loop_keyframes": ("plain_loop_idle", "dualplane_keyframes"),
    }
    ran = {key: pair for key, pair in pairs.items() if set(pair) <= arms.keys()}
    return {key: round(arms[peer]["cores"] / arms[ours]["cores"], 3) for key, (peer, ours) in ran.items()}


def most_held(shares: Mapping[int, float]) -> int:
    """`shares` are of the frames answered in time, by number of cameras."""
    return max((count for count, share in shares.items() if share >= HELD_SHARE), default=0)


def next_count(shares: Mapping[int, float], guess: int) -> int | None:
    """Goes from the guess in doubling steps, and then by halves. None once one camera more is known to be too many."""
    if not shares:
        return guess
    held, step = most_held(shares), 2 ** (len(shares) - 1)
    too_many = min((count for count in shares if count > held), default=None)
    if too_many is None:
        return held + step
    if too_many == held + 1:
        return None
    return (held + too_many) // 2 if held else max(too_many - step, 1)
