"""What it costs a job to take a kind of GPU."""

from typing import Protocol


class Objective(Protocol):
    def __call__(self, wait_s: float, run_s: float, load: float, worth: float, /) -> float:
        """`load` is the part of the kind in use. `worth` is its speed for the usual job, where the mean kind has 1."""


def price(load: float, worth: float) -> float:
    """Of a second. A fast kind is dear when it is scarce, which leaves it to the jobs that gain most from it."""
    return worth * load * load


def cost(wait_s: float, run_s: float, load: float, worth: float) -> float:
    return wait_s + run_s * (1 + price(load, worth))
