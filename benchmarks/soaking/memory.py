"""Each process's memory over time, and how much it grew. Linux only."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil

from benchmarks.serving.processes import family


class Sample(NamedTuple):
    at_s: float
    mib: float
    descriptors: int


class MemorySampler:
    """Samples anonymous resident memory: the pages of libraries would make any growth seem smaller."""

    def __init__(self, roots: Mapping[str, int]) -> None:
        self.samples = defaultdict[str, list[Sample]](list)
        self._roots = roots

    def sample(self, at_s: float) -> None:
        for name, pid in self._roots.items():
            for process in family([pid]):
                with contextlib.suppress(psutil.NoSuchProcess):
                    memory = process.memory_info()
                    if own_bytes := memory.rss - memory.shared:  # One that has ended has none.
                        whose = name if process.pid == pid else f"{name}/{process.name()}-{process.pid}"
                        self.samples[whose].append(Sample(at_s, own_bytes / 2**20, process.num_fds()))


def growths(samples: Mapping[str, Sequence[Sample]], since_s: float, until_s: float) -> dict[str, dict[str, object]]:
    """The median in the last twelfth of the time over that in the first, for each process that lived in both."""
    window_s, found = (until_s - since_s) / 12, {}
    for name, series in samples.items():
        first = [each for each in series if since_s <= each.at_s <= since_s + window_s]
        last = [each for each in series if until_s - window_s <= each.at_s <= until_s]
        if first and last:
            before, after = (statistics.median(each.mib for each in window) for window in (first, last))
            found[name] = {
                "growth": round(after / before - 1, 4),
                "mib": [round(before, 1), round(after, 1)],
                "descriptors": [statistics.median_low(each.descriptors for each in window) for window in (first, last)],
            }
    return found
