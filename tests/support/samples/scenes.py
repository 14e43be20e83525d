"""Made-up street scenes as a fallible detector sees them, with the truth about each detection."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dualplane.schemas.site.models import ModelOptions
from dualplane.schemas.wire.results import Detection
from dualplane.vision.tracking.candidates import WEAK_SCORE

WIDTH, HEIGHT, CAMERA_FPS = 1280, 720, 30
THRESHOLD = ModelOptions().threshold
PILLAR = np.array([600.0, 0, 670, HEIGHT])

Random = np.random.Generator


class Frame(NamedTuple):
    seq: int
    detections: list[Detection]
    objects: list[int | None]
    """Which object each detection shows. None for a false one."""


class Mover(NamedTuple):
    labels: tuple[str, str]
    """What the detector calls it, mostly and at times."""
    first_frame: int
    boxes: np.ndarray


def walker(random: Random, first_frame: int, frames: int) -> Mover:
    """Crosses the picture on a wandering path, pauses at times, and looks larger when near."""
    side = random.integers(2)
    foot, heading = np.array([side * WIDTH, random.uniform(250, HEIGHT)]), side * np.pi + random.normal(0, 0.3)
    heights_per_s = random.uniform(0.55, 1.05)
    pace, pause, turn, boxes = 1.0, 0, 0.0, []
    while len(boxes) < frames and 0 <= foot[0] <= WIDTH and 200 <= foot[1] <= HEIGHT + 40:
        height = 30 + foot[1] * 0.25
        boxes.append((foot[0] - height * 0.19, foot[1] - height, foot[0] + height * 0.19, foot[1]))
        pause = random.integers(30, 120) if random.random() < 0.002 else max(pause - 1, 0)
        pace += ((pause == 0) - pace) * 0.1
        turn = turn * 0.95 + random.normal(0, 0.004)
        heading += turn
        foot += np.array([np.cos(heading), 0.4 * np.sin(heading)]) * pace * heights_per_s * height / CAMERA_FPS
    return Mover(("person", "person"), first_frame, np.array(boxes))


def vehicle(random: Random, first_frame: int, frames: int) -> Mover:
    """Drives along one of four lanes, two each way, at one to three of its lengths a second."""
    lane = random.integers(4)
    length = (110 + 20 * lane) * random.uniform(0.85, 1.3)
    height, bottom = length * random.uniform(0.38, 0.55), 330 + 55 * lane
    speeds = random.uniform(1.3, 2.4) * (1 + 0.25 * np.sin(np.arange(frames) / 45 + random.uniform(0, 6.3)))
    driven = np.cumsum(speeds * length / CAMERA_FPS)
    x = driven[driven < WIDTH] if lane < 2 else WIDTH - driven[driven < WIDTH]
    boxes = np.stack([x - length / 2, x * 0 + bottom - height, x + length / 2, x * 0 + bottom], axis=1)
    return Mover(("car", "truck"), first_frame, boxes)


SCENES = {"walkers": (walker, 0.6), "crowd": (walker, 2.5), "traffic": (vehicle, 1.2)}
"""What moves, and how many arrive a second."""


def film(scene: str, seed: int, seconds: int = 30) -> list[Frame]:
    random, (kind, arrivals_per_s), frames = np.random.default_rng(seed), SCENES[scene], seconds * CAMERA_FPS
    # Arrivals start ten seconds early, so that the first frame is as busy as the rest.
    early = -10 * CAMERA_FPS
    arrivals = random.integers(early, frames, round(arrivals_per_s * (seconds + 10))).tolist()
    movers = [kind(random, first, frames - first) for first in arrivals]
    return [_detect(random, seq, movers) for seq in range(frames)]


def _detect(random: Random, seq: int, movers: Sequence[Mover]) -> Frame:
    """A detector that grows unsure and inexact as an object is hidden, misses some, and invents others."""
    shown = {n: m.boxes[seq - m.first_frame] for n, m in enumerate(movers) if 0 <= seq - m.first_frame < len(m.boxes)}
    everything = np.array([PILLAR, *shown.values()])
    found: list[tuple[str, float, np.ndarray, int | None]] = []
    for number, box in shown.items():
        nearer = everything[everything[:, 3] > box[3]]
        covered = np.maximum(np.minimum(box[2:], nearer[:, 2:]) - np.maximum(box[:2], nearer[:, :2]), 0)
        visible = np.prod(1 - covered.prod(axis=1) / np.prod(box[2:] - box[:2]))
        score = min(0.85 * visible**1.3 + random.normal(0, 0.08), 1)
        if visible > 0.15 and random.random() > 0.05:
            error = random.standard_t(4, 4) * (0.03 + 0.05 * (1 - visible)) * np.tile(box[2:] - box[:2], 2)
            found.append((movers[number].labels[random.random() < 0.15], score, box + error, number))
    for _ in range(random.poisson(0.7)):
        like = movers[random.integers(len(movers))]
        corner = random.uniform((0, 150), (WIDTH - 50, HEIGHT - 100))
        box = np.concatenate([corner, corner + like.boxes[0, 2:] - like.boxes[0, :2]])
        found.append((like.labels[0], min(WEAK_SCORE + random.exponential(0.1), 1), box, None))
    found = sorted((each for each in found if each[1] >= WEAK_SCORE), key=lambda each: -each[1])
    detections = [
        Detection(label=label, score=score, box=box.clip(0, (WIDTH, HEIGHT) * 2).tolist())
        for label, score, box, _ in found
    ]
    return Frame(seq, detections, [each[3] for each in found])


def sample(frames: Sequence[Frame], fps: int, shed: float = 0.0) -> list[Frame]:
    """Numbers the sampled frames from 0, as a producer does, and then loses some."""
    random = np.random.default_rng(0)
    return [each._replace(seq=seq) for seq, each in enumerate(frames[:: CAMERA_FPS // fps]) if random.random() >= shed]
