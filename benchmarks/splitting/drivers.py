"""Ways to get a job done: in fixed parts, or chunk by chunk through the worker's splitter."""

import math
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

from benchmarks.splitting.executors import Executor
from benchmarks.splitting.jobs import Job
from dualplane.policy.batching.splitting import Chunk, DeviceSpeed, Splitter
from dualplane.schemas.records.profiles import Cost

_PATIENCE_S = 120.0
_SECOND_LOOK_S = 0.01
_SAMPLE_S = 0.4


class Static:
    """Each executor has its units from the start, and takes them in chunks of its own fixed size."""

    def __init__(self, job: Job, parts: Mapping[Executor, int], chunks: Mapping[Executor, int]) -> None:
        self._job, self._parts, self._chunks = job, parts, chunks
        self.units = sum(parts.values())

    def run(self) -> None:
        first, futures = 0, []
        for executor, count in self._parts.items():
            if count:
                futures.append(executor.thread.submit(self._work, executor, first, first + count))
            first += count
        for future in futures:
            future.result(_PATIENCE_S)

    def _work(self, executor: Executor, first: int, end: int) -> None:
        for start in range(first, end, self._chunks[executor]):
            self._job.run(executor.device, start, min(self._chunks[executor], end - start))


class Adaptive:
    """What it learns in one run, it keeps for the next."""

    def __init__(self, job: Job, costs: Mapping[Executor, Cost]) -> None:
        self._job, self.units = job, job.units
        self._executors = {executor.name: executor for executor in costs}
        self._paces = {executor.name: DeviceSpeed(cost, job.most) for executor, cost in costs.items()}
        for pace in self._paces.values():
            pace.allow_for(math.inf)  # As in a worker whose streams are all lossless.
        self._splitter = Splitter(dict.fromkeys(self._paces, 1))
        self._lock = threading.Lock()
        self._next = 0
        self._futures: list[Future[None]] = []

    def run(self) -> None:
        self._next, give_up_s = 0, time.perf_counter() + _PATIENCE_S
        while self._next < self._job.units or self._futures:
            with self._lock:
                self._hand_out()
            try:
                self._futures[0].result(_SECOND_LOOK_S if self._next < self._job.units else _PATIENCE_S)
                del self._futures[0]
            except TimeoutError:
                if time.perf_counter() > give_up_s:
                    raise

    def _hand_out(self, asker: str | None = None) -> tuple[Chunk, int, int] | None:
        """Starts every chunk that is due, but returns the asker's own."""
        own = None
        while (left := self._job.units - self._next) and (
            offer := next(self._splitter.offers(self._paces, left, time.perf_counter()), None)
        ):
            work = (self._splitter.start(offer, offer.most), self._next, offer.most)
            self._next += offer.most
            if offer.device == asker:
                own = work
            else:
                self._futures.append(self._executors[offer.device].thread.submit(self._work, work))
        return own

    def _work(self, work: tuple[Chunk, int, int] | None) -> None:
        while work:
            chunk, first, count = work
            started_s = time.perf_counter()
            self._job.run(self._executors[chunk.device].device, first, count)
            with self._lock:
                ended_s = time.perf_counter()
                self._paces[chunk.device].note(count, ended_s - started_s, ended_s)
                self._splitter.finish(chunk)
                work = self._hand_out(chunk.device)


def rate(driver: Static | Adaptive, least_s: float) -> float:
    """Units a second, over whole jobs that follow each other for at least this long."""
    started_s, runs = time.perf_counter(), 0
    while not runs or time.perf_counter() - started_s < least_s:
        driver.run()
        runs += 1
    return runs * driver.units / (time.perf_counter() - started_s)


def sampled(job: Job, executor: Executor, chunks: Mapping[Executor, int], cost: Cost) -> Static:
    """One executor alone, with only as many whole chunks of a long job as show its rate."""
    count = chunks[executor] * math.ceil(_SAMPLE_S / cost.of(chunks[executor]))
    return Static(job, {executor: min(count, job.units)}, chunks)


def divided(job: Job, pair: Sequence[Executor], share: float, chunks: Mapping[Executor, int]) -> Static:
    """The second of the pair gets `share`."""
    second = round(share * job.units)
    return Static(job, {pair[0]: job.units - second, pair[1]: second}, chunks)
