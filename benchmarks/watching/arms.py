"""The programs that watch the cameras, and how one of them is timed."""

import asyncio
import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from benchmarks.people import DETECTOR
from benchmarks.serving.arm import PATIENCE_S, ArmFailed
from benchmarks.serving.processes import environment, family
from benchmarks.watching.figures import FPS, FrameAnswer, Turn
from dualplane.cli.local.processes import ChildProcess
from dualplane.cli.site import LocalSite
from dualplane.client import Result, connect
from dualplane.client.gateway import GatewayClient
from dualplane.schemas.api.status import Profiles
from dualplane.schemas.site.spec import Site, StreamSpec, TenantSpec
from dualplane.schemas.wire.results import OK, STILL

ROBOFLOW_VARIABLE = "DUALPLANE_BENCH_ROBOFLOW"
READERS = "camera readers"
_PERSON = 0
_START_S = 30.0
_SETTLE_S = 5.0
"""For the frames that queued up while an arm started, for a gate to close, and for the last turn's queues to go."""
_STRAGGLERS_S = 4.0
_PRINT_VERSIONS = "import importlib.metadata as m; print(*(m.version(n) for n in ('streamvision', 'onnxruntime')))"


class Watcher(ABC):
    """A program that is given cameras, and answers their frames."""

    process: ChildProcess

    @abstractmethod
    def watching(self, urls: Sequence[str], **settings: Any) -> contextlib.AbstractAsyncContextManager[None]: ...

    @abstractmethod
    def answers(self) -> list[FrameAnswer]:
        """So far, for the cameras that it was given last."""

    async def measure(self, cameras: int, seconds: float) -> Turn:
        """While it is `watching`. The turn starts once it has settled."""
        await self.settle(cameras)
        return await self.time_turn(cameras, seconds)

    async def settle(self, cameras: int) -> None:
        await self.wait_for_frames(cameras, after=0, limit_s=_START_S)
        await asyncio.sleep(_SETTLE_S)

    async def time_turn(self, cameras: int, seconds: float) -> Turn:
        before, start = _cpu_s_by_log(self.process.pid), time.time()
        await asyncio.sleep(seconds)
        after, end = _cpu_s_by_log(self.process.pid), time.time()
        await self.wait_for_frames(cameras, after=end, limit_s=_STRAGGLERS_S)
        return Turn(end - start, after - before, [each for each in self.answers() if start <= each.captured_at < end])

    async def wait_for_frames(self, cameras: int, after: float, limit_s: float) -> bool:
        return await self.wait_for(
            lambda: len({each.camera for each in self.answers() if each.captured_at > after}) == cameras, limit_s
        )

    async def wait_for(self, ready: Callable[[], bool], limit_s: float) -> bool:
        give_up_s = time.monotonic() + limit_s
        while not ready() and time.monotonic() < give_up_s:
            if not self.process.running:
                raise self.failure("ended")
            await asyncio.sleep(0.2)
        return ready()

    def failure(self, what: str) -> ArmFailed:
        return ArmFailed("\n".join([f"{self.process.name} {what}; its last output:", *self.process.last_log_lines(20)]))


class Script(Watcher):
    """A peer. It is started for each turn, with the cameras as its last arguments."""

    def __init__(self, name: str, argv: Sequence[str | Path], folder: Path) -> None:
        self._name, self._argv, self._log = name, argv, folder / f"{name}.log"

    @contextlib.asynccontextmanager
    async def watching(self, urls: Sequence[str], **settings: Any) -> AsyncIterator[None]:
        self._log.unlink(missing_ok=True)
        variables = environment() | {"ORT_DISABLE_TELEMETRY": "1"}
        self.process = ChildProcess(self._name, [*self._argv, *urls], variables, self._log)
        self.process.start()
        try:
            yield
        finally:
            self.process.kill()

    def answers(self) -> list[FrameAnswer]:
        rows = map(json.loads, re.findall(r"^\[\d.*\]$", self._log.read_text(), re.MULTILINE))
        return [
            FrameAnswer(camera, at, tracked is not None, sum(kind == _PERSON for _, kind in tracked or ()))
            for camera, at, tracked in rows
        ]


def plain_loop(model: Path, folder: Path, *, gated: bool) -> Script:
    argv = [sys.executable, "-m", "benchmarks.watching.plain_loop", model, str(FPS), "gated" if gated else "ungated"]
    return Script("plain_loop", argv, folder)


def roboflow(model: Path, folder: Path) -> Script:
    python = Path(os.environ.get(ROBOFLOW_VARIABLE, "")).absolute() / "bin/python"
    pin = Path(__file__).with_name("requirements.txt").read_text().partition("streamvision==")[2].split()[0]
    wanted, found = [pin, version("onnxruntime")], []
    with contextlib.suppress(OSError):
        found = subprocess.run([python, "-c", _PRINT_VERSIONS], capture_output=True, text=True).stdout.split()
    if found != wanted:
        raise ArmFailed(
            f"Roboflow's arm needs streamvision {wanted[0]} and onnxruntime {wanted[1]}; set {ROBOFLOW_VARIABLE} to "
            "the environment that docs/results/cameras.md describes, or choose others with --arms"
        )
    return Script("roboflow", [python, "-m", "benchmarks.watching.roboflow_pipeline", model, str(FPS)], folder)


class Up(Watcher):
    """A real `dualplane up` with a subscriber. It has no streams during the other arms' turns."""

    def __init__(self, data: Path, folder: Path, workers: int | None) -> None:
        self._data, self._state = data, folder / "state"
        flags = ["--dir", self._state, "--port", "0", *(["--workers", str(workers)] if workers else [])]
        argv = [sys.executable, "-m", "dualplane.cli", "up", *flags]
        variables = environment() | {"DUALPLANE_DEVICE": "cpu"}
        self.process = ChildProcess("dualplane up", argv, variables, folder / "up.log")
        self._turns = itertools.count()
        self._streams: Mapping[str, StreamSpec] = {}
        self._answers: list[FrameAnswer] = []
        self.with_events: list[tuple[int, Result]] = []
        """The results that have events, each with its camera."""

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.process.start()
        try:
            if not await self.wait_for((client_env := self._state / "client.env").exists, PATIENCE_S):
                raise self.failure("did not start")
            login = [line.partition("=")[2] for line in client_env.read_text().split()]
            async with contextlib.aclosing(GatewayClient(*login)) as self._gateway, connect(*login) as self._cluster:
                await self._apply({})
                async with asyncio.timeout(PATIENCE_S):  # A new model is profiled once, while the workers are idle.
                    while not (await self._gateway.ask(Profiles, "GET", "profiles")).profiles:  # noqa: ASYNC110
                        await asyncio.sleep(0.5)
                yield
        finally:
            self.process.stop(PATIENCE_S)

    def watching(self, urls: Sequence[str], **settings: Any) -> contextlib.AbstractAsyncContextManager[None]:
        return self.with_streams([stream(url, **settings) for url in urls])

    @contextlib.asynccontextmanager
    async def with_streams(self, specs: Sequence[StreamSpec]) -> AsyncIterator[None]:
        async def read() -> None:
            async for result in results:
                self._note(int(result.stream.removeprefix(prefix)), result)

        prefix, self._answers, self.with_events = f"default/turn{next(self._turns)}-", [], []
        async with self._cluster.subscribe(f"{prefix}*") as results, asyncio.TaskGroup() as tasks:
            reading = tasks.create_task(read())
            await self._apply({f"{prefix}{camera}": spec for camera, spec in enumerate(specs)})
            yield
            reading.cancel()
        await self._apply({})

    def answers(self) -> list[FrameAnswer]:
        return self._answers

    async def allow_pictures(self, allowed: bool) -> None:
        """For the tenant, so that the streams run on untouched."""
        await self._apply(self._streams, pictures=allowed)

    async def fetch_picture(self, result: Result) -> bytes:
        return await self._cluster.picture(result.events[0], stream=result.stream)

    async def bytes_a_frame(self) -> int:
        """Of the images, as the workers count them."""
        status = await self._cluster.status()
        return round(sum(each.bytes_per_s for each in status.tenants) / (sum(each.fps for each in status.streams) or 1))

    def _note(self, camera: int, result: Result) -> None:
        if result.status in (OK, STILL):
            people = sum(each.label == "person" and each.track_id is not None for each in result.detections)
            at = result.captured_at
            self._answers.append(FrameAnswer(camera, at, result.status == OK, people, time.time() - at))
        if result.events:
            self.with_events.append((camera, result))

    async def _apply(self, streams: Mapping[str, StreamSpec], *, pictures: bool = True) -> None:
        self._streams, models = streams, {"detector": DETECTOR.model_copy(update={"runtime": "onnxruntime"})}
        site = Site(tenants={"default": TenantSpec(pictures=pictures)}, models=models, streams=streams)
        await LocalSite(site, self._data).apply(self._gateway, prune=True)


def stream(url: str, **settings: Any) -> StreamSpec:
    return StreamSpec(model="detector", source=url, fps=FPS, track=True, **settings)


def _cpu_s_by_log(pid: int) -> Counter[str]:
    """Of a process and all below it, those that have ended too. Each goes by the log that it or a parent writes to."""
    used_s, logs = Counter[str](), {}
    for process in sorted(family([pid]), key=lambda each: each.pid):
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            output, parents = Path(f"/proc/{process.pid}/fd/1").readlink(), logs.get(process.ppid())
            logs[process.pid] = log = output.stem if output.suffix == ".log" else parents or "other"
            used_s[READERS if log == parents == "ingest" else log] += sum(process.cpu_times()[:4])
    return used_s
