"""What an arm is, and the load that is put on each one that has a client."""

import asyncio
import contextlib
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.serving.figures import Answer, agrees
from benchmarks.serving.work import Setup
from dualplane.cli.local.processes import Child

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
        self.children: list[Child] = []

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in self.children]

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def saturate(self, seconds: float) -> tuple[float, list[float]]:
        """Runs flat out. Returns when it began, and when each right answer came, on the monotonic clock."""

    @abstractmethod
    async def pace(self, fps: float, seconds: float) -> list[float]:
        """Offers frames on a fixed schedule. Returns the seconds from when each was due to its answer."""

    def stop(self) -> None:
        for child in self.children:
            child.stop(grace_s=30.0)

    async def wait_for(self, ready: Callable[[], bool]) -> None:
        give_up_s = time.monotonic() + PATIENCE_S
        while not ready():
            for child in self.children:
                if not child.running or time.monotonic() > give_up_s:
                    raise ArmFailed("\n".join([f"{child.name} ended or is stuck:", *child.last_log_lines(20)]))
            await asyncio.sleep(0.1)


class Served(Arm):
    """A server, with its client in this process."""

    @abstractmethod
    def connect(self) -> contextlib.AbstractAsyncContextManager[Ask]:
        """Anew for each turn, since connections do not outlast a pause."""

    async def saturate(self, seconds: float) -> tuple[float, list[float]]:
        answered_s, samples = [], itertools.cycle(self.samples)

        async def keep_asking(lane: int) -> None:
            while time.monotonic() < began_s + seconds:
                sample = next(samples)
                if (answer := await ask(lane, sample.image)) is not None:
                    sample.check(answer)
                    answered_s.append(time.monotonic())

        async with asyncio.timeout(seconds + PATIENCE_S), self.connect() as ask, asyncio.TaskGroup() as tasks:
            began_s = time.monotonic()
            for lane in range(self.setup.in_flight * self.setup.executors):
                tasks.create_task(keep_asking(lane))
        return began_s, answered_s

    async def pace(self, fps: float, seconds: float) -> list[float]:
        async def time_one(number: int, due_s: float) -> float:
            sample = self.samples[number % len(self.samples)]
            if (answer := await ask(number, sample.image)) is None:
                raise ArmFailed(f"{self.children[0].name} refused a frame at {fps:.0f} frames/s")
            sample.check(answer)
            return time.monotonic() - due_s

        async with asyncio.timeout(seconds + PATIENCE_S), self.connect() as ask, asyncio.TaskGroup() as tasks:
            began_s, timings = time.monotonic(), []
            for number in range(round(fps * seconds)):
                due_s = began_s + number / fps
                await asyncio.sleep(due_s - time.monotonic())
                timings.append(tasks.create_task(time_one(number, due_s)))
        return [timing.result() for timing in timings]
