"""What an arm is, and the load that is put on each one that has a client."""

import asyncio
import contextlib
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.serving.figures import Answer, agrees
from benchmarks.serving.work import Setup
from dualplane.cli.local.processes import ChildProcess

PATIENCE_S = 120.0

Ask = Callable[[int, bytes], Awaitable[Answer | None]]
"""Sends an image on the numbered lane, and returns its answer, or `None` if the arm refused or shed it."""


class ArmFailed(Exception):
    pass


class Sample(NamedTuple):
    image: bytes
    expected: Answer

    def check(self, answer: Answer) -> None:
        if not agrees(answer, self.expected):
            raise ArmFailed(f"an arm answered {answer}, but the model's answer is {self.expected}")


class Arm(ABC):
    def __init__(self, setup: Setup, samples: Sequence[Sample], folder: Path) -> None:
        self.setup = setup
        self.samples = samples
        self.folder = folder
        self.children: list[ChildProcess] = []

    @classmethod
    def check_installed(cls) -> None:
        """Raises `ArmFailed` if the arm cannot run here."""
        return

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in self.children]

    @abstractmethod
    async def start(self) -> None: ...

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Surrounds each spell of load."""
        yield

    @abstractmethod
    async def saturate(self, until_s: float) -> list[float]:
        """Runs flat out. Returns when each right answer came. All times are the monotonic clock's."""

    @abstractmethod
    async def pace(self, schedule_s: Sequence[float]) -> list[float]:
        """Offers a frame at each of the times, answered or not. Returns the seconds from each to its answer."""

    def stop(self) -> None:
        for child in self.children:
            child.stop(grace_s=PATIENCE_S)

    async def wait_for(self, ready: Callable[[], bool]) -> None:
        give_up_s = time.monotonic() + PATIENCE_S
        while not ready():
            if time.monotonic() > give_up_s or not all(child.running for child in self.children):
                raise self.failure()
            await asyncio.sleep(0.1)

    def failure(self) -> ArmFailed:
        lines = [line for child in self.children for line in child.last_log_lines(20)]
        return ArmFailed("\n".join([f"{self.children[0].name} ended or is stuck:", *lines]))


class Served(Arm):
    """A server, with its client in this process."""

    @abstractmethod
    def connect(self) -> contextlib.AbstractAsyncContextManager[Ask]:
        """Anew for each turn, since connections do not outlast a pause."""

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        async with self.connect() as self._ask:
            yield

    async def saturate(self, until_s: float) -> list[float]:
        answered_s, samples = [], itertools.cycle(self.samples)

        async def keep_asking(lane: int) -> None:
            while time.monotonic() < until_s:
                if await self._is_answered(lane, next(samples)):
                    answered_s.append(time.monotonic())

        async with asyncio.TaskGroup() as tasks:
            for lane in range(self.setup.in_flight * self.setup.executors):
                tasks.create_task(keep_asking(lane))
        return answered_s

    async def pace(self, schedule_s: Sequence[float]) -> list[float]:
        async def time_one(lane: int, due_s: float) -> float:
            if not await self._is_answered(lane, self.samples[lane % len(self.samples)]):
                raise ArmFailed(f"{self.children[0].name} shed a frame at half load; is the machine busy?")
            return time.monotonic() - due_s

        timings = []
        async with asyncio.TaskGroup() as tasks:
            for lane, due_s in enumerate(schedule_s):
                await asyncio.sleep(due_s - time.monotonic())
                timings.append(tasks.create_task(time_one(lane, due_s)))
        return [timing.result() for timing in timings]

    def check(self, sample: Sample, answer: Answer) -> None:
        sample.check(answer)

    async def _is_answered(self, lane: int, sample: Sample) -> bool:
        if (answer := await self._ask(lane, sample.image)) is not None:
            self.check(sample, answer)
        return answer is not None
