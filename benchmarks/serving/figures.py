"""From what was observed to the figures. Pure."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

FULL_PX, TINY_PX = 224, 64

Answer = Sequence[tuple[str, float]]
"""The top classes of one frame: label and score."""

_SCORE_TOLERANCE = 0.005
_HEADLINES = {
    "share_of_limit": ("dualplane", "bare", FULL_PX),
    "share_of_limit_tiny": ("dualplane", "bare", TINY_PX),
    "vs_mosec": ("dualplane", "mosec", FULL_PX),
    "vs_mosec_tiny": ("dualplane", "mosec", TINY_PX),
    "vs_litserve": ("dualplane", "litserve", FULL_PX),
    "vs_litserve_tiny": ("dualplane", "litserve", TINY_PX),
    "vs_ray": ("dualplane", "ray", FULL_PX),
    "vs_ray_tiny": ("dualplane", "ray", TINY_PX),
    "vs_mosec_tuned": ("tuned", "mosec", FULL_PX),
}


class Memory(NamedTuple):
    pss_mb: float
    rss_mb: float


class Turn(NamedTuple):
    """One spell at full load."""

    fps: float
    cpu_ms: float
    """For each frame, with the client's."""
    memory: Memory


@dataclass
class Record:
    """One arm at one size."""

    turns: list[Turn] = field(default_factory=list)
    latencies_s: list[float] = field(default_factory=list)

    @property
    def fps(self) -> float:
        return statistics.mean(turn.fps for turn in self.turns)

    def figures(self) -> dict[str, float | list[float]]:
        figures = {"fps": self.fps, "cpu_ms": statistics.median(turn.cpu_ms for turn in self.turns)}
        if len(self.latencies_s) > 1:
            percentiles_s = statistics.quantiles(self.latencies_s, n=100, method="inclusive")
            figures |= {"p50_ms": percentiles_s[49] * 1000, "p99_ms": percentiles_s[98] * 1000}
        most = max(turn.memory for turn in self.turns)
        return {
            **{name: round(value, 2) for name, value in figures.items()},
            **{name: round(value) for name, value in most._asdict().items()},
            "rounds_fps": [round(turn.fps, 1) for turn in self.turns],
        }


def agrees(answer: Answer, expected: Answer, tolerance: float = _SCORE_TOLERANCE) -> bool:
    """Classes whose scores tie may change places, since a GPU's sums depend on the batch."""
    scores = dict(expected)
    return len(answer) == len(expected) and all(
        math.isclose(score, due, abs_tol=tolerance)
        and math.isclose(score, scores.get(label, expected[-1][1]), abs_tol=tolerance)
        for (label, score), (_, due) in zip(answer, expected, strict=True)
    )


def rate_fps(answered_s: Sequence[float], since_s: float, until_s: float) -> float:
    """The slope of answers over time. A plain count would be off by the batches that straddle the window's ends."""
    times_s = sorted(each - since_s for each in answered_s if since_s <= each <= until_s)
    if not times_s or times_s[-1] - times_s[0] < (until_s - since_s) / 2:
        return len(times_s) / (until_s - since_s)  # It stood still for much of the time, which a slope would hide.
    return statistics.linear_regression(times_s, range(len(times_s))).slope


def headlines(records: Mapping[int, Mapping[str, Record]]) -> dict[str, float]:
    """Each is the median over the rounds of dualplane's rate over the other arm's in the same round."""
    ratios = {}
    for name, (own, other, size) in _HEADLINES.items():
        arms = records.get(size, {})
        if own in arms and other in arms:
            rounds = zip(arms[own].turns, arms[other].turns, strict=True)
            ratios[name] = round(statistics.median(ours.fps / theirs.fps for ours, theirs in rounds), 3)
    return ratios
