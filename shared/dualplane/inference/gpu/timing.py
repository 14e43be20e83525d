"""Tells how much of a GPU's time each thread has had. Runs that overlap share it, so no second counts twice."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator


class _ThreadTotal(threading.local):
    gpu_s = 0.0


_total = _ThreadTotal()


def thread_gpu_s() -> float:
    """As `time.thread_time`, for GPUs: only the difference between two calls means anything."""
    return _total.gpu_s


class GpuTimer:
    """Times the runs of all models on one GPU."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._runs = 0
        self._since_s = self._each_s = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        before_s = self._count(1)
        try:
            yield
        finally:
            _total.gpu_s += self._count(-1) - before_s

    def _count(self, more: int) -> float:
        """Returns what a run would have had by now, had it always been there."""
        with self._lock:
            now_s = self._clock()
            if self._runs:
                self._each_s += (now_s - self._since_s) / self._runs
            self._since_s, self._runs = now_s, self._runs + more
            return self._each_s


@functools.cache
def timer_of(gpu: str) -> GpuTimer:
    """One for each GPU's id."""
    return GpuTimer()
