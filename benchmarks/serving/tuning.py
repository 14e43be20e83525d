"""The arms, each with the best of the settings that were tried on a CPU."""

from typing import NamedTuple

from benchmarks.serving.arm import Arm
from benchmarks.serving.bare import Bare
from benchmarks.serving.cluster import Dualplane
from benchmarks.serving.figures import FULL_PX, TINY_PX
from benchmarks.serving.peers import LitServe, Mosec, Ray
from benchmarks.serving.tuned import TunedDualplane


class Tuned(NamedTuple):
    arm: type[Arm]
    settings: dict[int, dict[str, int]]
    """Fields of `Setup`, by size. It runs only at those sizes."""


ARMS = {
    "bare": Tuned(Bare, {FULL_PX: {"batch": 8}, TINY_PX: {"batch": 32}}),
    "dualplane": Tuned(
        Dualplane,
        {
            FULL_PX: {"workers": 2, "streams": 1, "in_flight": 32},
            TINY_PX: {"workers": 2, "streams": 1, "in_flight": 64},
        },
    ),
    "tuned": Tuned(TunedDualplane, {FULL_PX: {"workers": 2, "streams": 1, "in_flight": 32}}),
    "mosec": Tuned(
        Mosec,
        {FULL_PX: {"batch": 8, "wait_ms": 1, "in_flight": 24}, TINY_PX: {"batch": 32, "wait_ms": 2, "in_flight": 96}},
    ),
    "litserve": Tuned(
        LitServe,
        {FULL_PX: {"batch": 8, "wait_ms": 5, "in_flight": 24}, TINY_PX: {"batch": 32, "wait_ms": 20, "in_flight": 96}},
    ),
    "ray": Tuned(
        Ray,
        {FULL_PX: {"batch": 8, "wait_ms": 1, "in_flight": 24}, TINY_PX: {"batch": 32, "wait_ms": 2, "in_flight": 96}},
    ),
}
