"""The sites and the cameras that stream capacity is measured on."""

import functools
import random
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from benchmarks.fleet import Camera
from tests.support.testbed.workload import noise_jpeg

CORES = {"large": 0.45, "medium": 0.3, "small": 0.2}
LAYERS = {"light": 2, "heavy": 12}
"""Of each model."""

_SMALL_BYTES, _LARGE_BYTES = 12_000, 100_000
_FPS = (2.0, 4.0)
_SWING = 0.5
_PERIOD_S = (20.0, 40.0)
_DECK = 10

_image = functools.cache(noise_jpeg)


class Mix(NamedTuple):
    seed: int
    mbps: Mapping[str, float]
    large_frames: int
    heavy_models: int
    """Both out of every ten cameras, and drawn independently."""

    def cameras(self, prefix: str) -> Iterator[Camera]:
        """Endless, and the same for every arm. A trial takes the first so many."""
        rng, number = random.Random(self.seed), 0
        while True:
            for size, model in zip(rng.sample(range(_DECK), _DECK), rng.sample(range(_DECK), _DECK), strict=True):
                number += 1
                yield Camera(
                    f"default/{prefix}-{number}",
                    "heavy" if model < self.heavy_models else "light",
                    _image(_LARGE_BYTES if size < self.large_frames else _SMALL_BYTES),
                    fps=round(rng.uniform(*_FPS), 1),
                    phase=rng.random(),
                    swing=_SWING,
                    period_s=rng.uniform(*_PERIOD_S),
                )


MIXES = {
    "crossed": Mix(1, {"large": 8, "medium": 14, "small": 22}, large_frames=4, heavy_models=4),
    "matched": Mix(2, {"large": 22, "medium": 14, "small": 8}, large_frames=3, heavy_models=5),
    "shuffled": Mix(3, {"large": 14, "medium": 8, "small": 22}, large_frames=5, heavy_models=3),
}
"""Named for how the links' speeds go with the workers'."""
