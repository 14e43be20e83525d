"""How much of a worker's processor time its event loop takes: receiving, answering and reporting."""

import time

from dualplane.policy.streams.rates import RateMeter


class LoopCpuMeter:
    """Gives that share when it is called. Make it, and call it, on the loop's thread."""

    def __init__(self, cores: float) -> None:
        self._cores = cores
        self._meter = RateMeter(time.thread_time(), time.monotonic())

    def __call__(self) -> float:
        self._meter.update(time.thread_time(), time.monotonic())
        return round(self._meter.rate / self._cores, 3)
