"""The limit: a process for each executor, with the frames already in its memory and no transport."""

import asyncio
import itertools
import socket
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

from benchmarks.serving.arm import Arm, Sample
from benchmarks.serving.figures import Answer
from benchmarks.serving.processes import environment
from benchmarks.serving.work import Setup
from dualplane.cli.local.processes import ChildProcess


class Bare(Arm):
    async def start(self) -> None:
        self._pipes: list[Connection] = []
        for number in range(self.setup.executors):
            ours, theirs = socket.socketpair()
            with theirs:
                argv = [sys.executable, "-m", __name__, str(theirs.fileno())]
                variables, log = environment() | self.setup.as_environment(), self.folder / f"{number}.log"
                self.children.append(ChildProcess("the bare loop", argv, variables, log, keep_fds=[theirs.fileno()]))
                self.children[-1].start()
            self._pipes.append(Connection(ours.detach()))
        await self._replies()
        for pipe in self._pipes:
            pipe.send(self.samples)

    async def saturate(self, until_s: float) -> list[float]:
        for pipe in self._pipes:
            pipe.send(("saturate", until_s))
        await asyncio.sleep(until_s - time.monotonic())
        return list(itertools.chain(*await self._replies()))

    async def pace(self, schedule_s: Sequence[float]) -> list[float]:
        count = len(self._pipes)
        for number, pipe in enumerate(self._pipes):
            pipe.send(("pace", schedule_s[number::count]))
        await asyncio.sleep(schedule_s[-1] - time.monotonic())
        shares = await self._replies()
        return [shares[number % count][number // count] for number in range(len(schedule_s))]

    async def _replies(self) -> list[list[float]]:
        await self.wait_for(lambda: all(pipe.poll() for pipe in self._pipes))
        try:
            return [pipe.recv() for pipe in self._pipes]
        except EOFError:
            raise self.failure() from None


class _Loop:
    def __init__(self, classify: Callable[[Sequence[bytes]], list[Answer]], samples: Sequence[Sample], batch: int):
        self._classify = classify
        self._samples = itertools.cycle(samples)
        self._batch = batch

    def saturate(self, until_s: float) -> list[float]:
        answered_s: list[float] = []
        while time.monotonic() < until_s:
            answered_s += [self._run(self._batch)] * self._batch
        return answered_s

    def pace(self, schedule_s: list[float]) -> list[float]:
        latencies_s: list[float] = []
        while upcoming_s := schedule_s[len(latencies_s) : len(latencies_s) + self._batch]:
            time.sleep(max(upcoming_s[0] - time.monotonic(), 0))
            due_s = [each for each in upcoming_s if each <= max(time.monotonic(), upcoming_s[0])]
            answered_s = self._run(len(due_s))
            latencies_s += [answered_s - each for each in due_s]
        return latencies_s

    def _run(self, count: int) -> float:
        samples = list(itertools.islice(self._samples, count))
        for sample, answer in zip(samples, self._classify([each.image for each in samples]), strict=True):
            sample.check(answer)
        return time.monotonic()


def main() -> None:
    setup, pipe = Setup.from_environment(), Connection(int(sys.argv[1]))
    classify = setup.load()
    pipe.send([])
    loop = _Loop(classify, pipe.recv(), setup.batch)
    while True:
        method, argument = pipe.recv()
        pipe.send(getattr(loop, method)(argument))


if __name__ == "__main__":
    main()
