"""Seeded sites: unequal workers on unequal links, and cameras whose load shifts. Pure.

Times count from when judging starts. A site's minutes are compressed, so that a day's events fit into `JUDGED_S`.
"""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dualplane.schemas.site.cameras import MotionOptions
from dualplane.schemas.site.spec import StreamSpec

JUDGED_S = 90.0
MOST_CAMERAS = 63
MODELS_S = {"light": 0.006, "medium": 0.017, "heavy": 0.035}
"""A frame's time on one core, as measured for FastestDet, YOLOX-Nano and UltraFace."""

# Each pair is a range, from which every site, worker, camera or event draws its own value.
_WORKERS = (3, 4)
_INEQUALITY = (1.0, 3.0)
_PLANNED_CAMERAS = (38, 46)
_PLANNED_USE = 0.9
_LINK_ALLOWANCE = (0.75, 1.33)
_RATES = (1, 2)
_FRAME_BYTES = (20_000, 80_000)
_FRAME_NOISE = (0.9, 1.1)
_CLOCK_DRIFT = (0.99, 1.0)

_GATED_SHARE = (0.5, 0.7)
_GROUPS = (2, 3)
_WAKES = 2
_AWAKE_S = (15.0, 28.0)
_WAKING_S = (3.0, 10.0)
_VISIT_S = (2.0, 6.0)
_RECHECK_S = MotionOptions().recheck
_FIRST_FRAMES = 4  # A gate that has just started passes them.

_OUTDOOR_SHARE = 0.6
_NIGHT_GROWTH = (1.4, 2.2)
_DUSK_AT_S = (30.0, 45.0)
_DUSK_S = (20.0, 30.0)

_ODDS_OF_DIP = 0.75
_DIP_S = (25.0, 40.0)
_LINK_LEFT, _LINK_FADE_S = (0.45, 0.75), (0.0, 15.0)
_SPEED_LEFT, _SPEED_FADE_S = (0.55, 0.8), (10.0, 20.0)
_ODDS_OF_OVERSTATING = 0.25
_OVERSTATED = (2.0, 10.0)


class Shift(NamedTuple):
    """A factor that goes from 1 to `factor` in a straight line, and back in the same way from `until_s`."""

    factor: float = 1.0
    at_s: float = math.inf
    fade_s: float = 1.0
    until_s: float = math.inf

    def at(self, time_s: float) -> float:
        since, back = (min(max((time_s - start_s) / self.fade_s, 0.0), 1.0) for start_s in (self.at_s, self.until_s))
        return 1 + (self.factor - 1) * (since - back)


class Period(NamedTuple):
    start_s: float
    end_s: float


@dataclass(frozen=True)
class WorkerPlan:
    name: str
    speed: float
    """Of its one device, in cores."""
    mbps: float
    stated_mbps: float
    """What its lane is told. It is never told of `degrading`."""
    throttling: Shift
    degrading: Shift


@dataclass(frozen=True)
class CameraPlan:
    name: str
    model: str
    fps: int
    frame_bytes: int
    dusk: Shift
    group: int | None
    """None without a gate. The cluster is not told."""
    awake: tuple[Period, ...]
    seed: int

    @property
    def spec(self) -> StreamSpec:
        """As for a real camera, the rate is that of sampling, whatever the gate lets through."""
        return StreamSpec(model=self.model, fps=self.fps, motion=self.group is not None)

    def frames(self, opened_s: float) -> Iterator[tuple[float, int]]:
        """When each is due, and its bytes. Those from time 0 on do not depend on when the camera was opened."""
        rng, opening = random.Random(self.seed), random.Random(self.seed + 1)
        period_s = 1 / (self.fps * rng.uniform(*_CLOCK_DRIFT))
        phase_s, rechecks = rng.uniform(0, period_s), round(_RECHECK_S * self.fps)
        first, recheck = math.ceil((opened_s - phase_s) / period_s), rng.randrange(rechecks)
        for sample in itertools.count(first):
            if (due_s := phase_s + sample * period_s) >= JUDGED_S:
                return
            noise = (rng if sample >= 0 else opening).uniform(*_FRAME_NOISE)
            is_starting = sample < min(first + _FIRST_FRAMES, 0)
            if is_starting or sample % rechecks == recheck or self.is_awake(due_s):
                yield due_s, round(self.frame_bytes * self.dusk.at(due_s) * noise)

    def is_awake(self, time_s: float) -> bool:
        return self.group is None or any(each.start_s <= time_s < each.end_s for each in self.awake)


class SitePlan(NamedTuple):
    seed: int
    workers: tuple[WorkerPlan, ...]
    cameras: tuple[CameraPlan, ...]
    """A trial takes the first so many."""


def generate_site(seed: int) -> SitePlan:
    rng = random.Random(seed)
    cameras = _cameras(rng)
    return SitePlan(seed, _workers(rng, cameras[: rng.randint(*_PLANNED_CAMERAS)]), cameras)


def _cameras(rng: random.Random) -> tuple[CameraPlan, ...]:
    gated_share, dusk_at_s, dusk_s = (rng.uniform(*each) for each in (_GATED_SHARE, _DUSK_AT_S, _DUSK_S))
    groups = [_wakes(rng) for _ in range(rng.choice(_GROUPS))]
    cameras = []
    for number in range(MOST_CAMERAS):
        group = rng.randrange(len(groups)) if rng.random() < gated_share else None
        growth = rng.uniform(*_NIGHT_GROWTH) if rng.random() < _OUTDOOR_SHARE else 1.0
        camera = CameraPlan(
            name=f"default/camera-{number:02}",
            model=rng.choice(list(MODELS_S)),
            fps=rng.choice(_RATES),
            frame_bytes=round(_log_uniform(rng, *_FRAME_BYTES)),
            dusk=Shift(growth, dusk_at_s, dusk_s),
            group=group,
            awake=() if group is None else _awake(rng, groups[group]),
            seed=rng.getrandbits(32),
        )
        cameras.append(camera)
    return tuple(cameras)


def _wakes(rng: random.Random) -> list[tuple[Period, float]]:
    """One in each equal part of the time, with how long the group takes to wake, and to come to rest."""
    part_s, wakes = JUDGED_S / _WAKES, []
    for part in range(_WAKES):
        awake_s, waking_s = rng.uniform(*_AWAKE_S), rng.uniform(*_WAKING_S)
        start_s = part * part_s + rng.uniform(0, part_s - awake_s - waking_s)
        wakes.append((Period(start_s, start_s + awake_s), waking_s))
    return wakes


def _awake(rng: random.Random, wakes: list[tuple[Period, float]]) -> tuple[Period, ...]:
    """With its group, and once by itself, as when someone walks past."""
    visit_s = rng.uniform(0, JUDGED_S)
    together = (Period(*(edge_s + rng.uniform(0, waking_s) for edge_s in wake)) for wake, waking_s in wakes)
    return (*together, Period(visit_s, visit_s + rng.uniform(*_VISIT_S)))


def _workers(rng: random.Random, planned: tuple[CameraPlan, ...]) -> tuple[WorkerPlan, ...]:
    """Devices and links are both bought for what the planned cameras declare, with their frames of the night."""
    count = rng.choice(_WORKERS)
    cores = sum(each.fps * MODELS_S[each.model] for each in planned) / _PLANNED_USE
    mbps = sum(each.fps * each.frame_bytes * each.dusk.factor for each in planned) * 8e-6 / _PLANNED_USE
    speeds, links = _divide(rng, cores, count), _divide(rng, mbps * _log_uniform(rng, *_LINK_ALLOWANCE), count)
    throttled, degraded, overstating = (
        rng.randrange(count) if rng.random() < odds else None
        for odds in (_ODDS_OF_DIP, _ODDS_OF_DIP, _ODDS_OF_OVERSTATING)
    )
    return tuple(
        WorkerPlan(
            name=f"worker-{number}",
            speed=round(speed, 3),
            mbps=round(link, 1),
            stated_mbps=round(link * (_log_uniform(rng, *_OVERSTATED) if number == overstating else 1), 1),
            throttling=_dip(rng, _SPEED_LEFT, _SPEED_FADE_S) if number == throttled else Shift(),
            degrading=_dip(rng, _LINK_LEFT, _LINK_FADE_S) if number == degraded else Shift(),
        )
        for number, (speed, link) in enumerate(zip(speeds, links, strict=True))
    )


def _dip(rng: random.Random, left: tuple[float, float], fade_s: tuple[float, float]) -> Shift:
    lasts_s = rng.uniform(*_DIP_S)
    at_s = rng.uniform(0, JUDGED_S - lasts_s)
    return Shift(rng.uniform(*left), at_s, rng.uniform(*fade_s), at_s + lasts_s)


def _divide(rng: random.Random, total: float, count: int) -> list[float]:
    weights = [_log_uniform(rng, *_INEQUALITY) for _ in range(count)]
    return [total * weight / sum(weights) for weight in weights]


def _log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
