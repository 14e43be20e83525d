"""Two unequal devices in a real worker, on real brokers, with live streams of mixed deadlines."""

import asyncio
import contextlib
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import uvloop

from benchmarks.intervals import median_interval
from benchmarks.splitting.cameras import MODEL, Cameras, Frame
from benchmarks.splitting.workers import SHARES, WORKERS
from dualplane.cli.local.cluster import LocalCluster
from dualplane.cli.local.processes import ChildProcess
from dualplane.cli.site import LocalSite
from dualplane.cli.terminal import say
from dualplane.client import Cluster, connect
from dualplane.client.gateway import GatewayClient
from dualplane.schemas.api.status import Profiles
from dualplane.schemas.site.models import ModelSpec
from dualplane.schemas.site.spec import Site

DEADLINES = {"tight": 0.9, "middle": 3.0, "lax": 9.0}
"""In times that the slow device takes for a frame, so it can never meet the first."""
ARMS = ("dualplane", "any-free")

_ALONE_S = 2.0
_PATIENCE_S = 90.0


class Plan(NamedTuple):
    seeds: range
    """One round for each."""
    seconds: float
    load: float
    """What the cameras offer, in times the sum of the two devices' rates."""
    gpu: str = ""


class Round(NamedTuple):
    alone_fps: dict[str, float]
    frames: dict[str, list[Frame]]
    """By arm."""


class Bench(LocalCluster):
    def add_workers(self, gpu: str) -> None:
        """All run until the cluster stops, and all but one are drained."""
        variables = self._environment | self._credentials("worker")
        variables |= {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}  # As `dualplane serve` sets them.
        for name in WORKERS:
            argv = [sys.executable, "-m", "benchmarks.splitting.workers", name, gpu]
            self.services[name] = ChildProcess(name, argv, variables, self.folder / "logs" / f"{name}.log")
            self.services[name].start()


class Trials:
    def __init__(self, cluster: Cluster, gateway: GatewayClient, images: Sequence[bytes]) -> None:
        self._cluster, self._gateway, self._images = cluster, gateway, images

    async def wait_for_profiles(self) -> None:
        async with asyncio.timeout(_PATIENCE_S):
            while True:
                profiles = (await self._gateway.ask(Profiles, "GET", "profiles")).profiles
                if sum(bool(each.profile.samples) for each in profiles) == len(SHARES):
                    return
                await asyncio.sleep(0.5)

    async def round(self, plan: Plan, seed: int) -> Round:
        """The arms change places from round to round."""
        alone = {name: await (await self._on(name)).most_fps(_ALONE_S) for name in ("slow", "fast")}
        slots = next(each.devices[0].slots for each in (await self._cluster.status()).workers if each.name == "slow")
        deadlines_s = {kind: times * slots / alone["slow"] for kind, times in DEADLINES.items()}
        offered_fps, frames = plan.load * sum(alone.values()), {}
        for arm in (ARMS[(seed + place) % len(ARMS)] for place in range(len(ARMS))):
            frames[arm] = await (await self._on(arm)).offer(deadlines_s, offered_fps, plan.seconds, seed)
            if others := {frame.result.worker for frame in frames[arm] if frame.result} - {arm, None}:
                sys.exit(f"frames for {arm} were answered by {', '.join(others)}")
        return Round(alone, frames)

    async def _on(self, worker: str) -> Cameras:
        for name in WORKERS:
            await self._gateway.call("DELETE" if name == worker else "PUT", f"workers/{name}/drain")
        return Cameras(self._cluster, self._images)


async def _run(bench: Bench, model: Path, images: Sequence[bytes], plan: Plan) -> list[Round]:
    async with connect(bench.url, bench.token) as cluster, contextlib.aclosing(bench.gateway()) as gateway:
        spec = ModelSpec(source=str(model), runtime="onnxruntime")
        await LocalSite(Site(models={MODEL: spec}), bench.folder).apply(gateway)
        trials, rounds = Trials(cluster, gateway, images), []
        await trials.wait_for_profiles()
        for seed in plan.seeds:
            rounds.append(await trials.round(plan, seed))
            share = figures_of(rounds[-1], plan.seconds)["dualplane.share_of_sum"]
            say(f"seed {seed}: {share:.2f} of the sum was on time")
        return rounds


def figures_of(round_: Round, seconds: float) -> dict[str, float]:
    summed = sum(round_.alone_fps.values())
    figures = {f"alone_fps.{name}": fps for name, fps in round_.alone_fps.items()}
    figures |= {f"deadlines_s.{frame.kind}": frame.deadline_s for frame in round_.frames["dualplane"]}
    fps = {arm: sum(frame.is_on_time for frame in frames) / seconds for arm, frames in round_.frames.items()}
    for arm in ARMS:
        key, frames = arm.replace("-", "_"), round_.frames[arm]
        figures |= {f"{key}.on_time_fps": fps[arm], f"{key}.share_of_sum": fps[arm] / summed}
        for kind in DEADLINES:
            figures[f"{key}.{kind}_on_time"] = statistics.fmean(each.is_on_time for each in frames if each.kind == kind)
    return figures | {
        "vs_fast_alone": fps["dualplane"] / round_.alone_fps["fast"],
        "vs_any_free": fps["dualplane"] / max(fps["any-free"], 1 / seconds),
    }


def measure_worker(folder: Path, model: Path, images: Sequence[bytes], plan: Plan) -> dict[str, Any]:
    bench = Bench(folder, workers=0, disposable=True)
    with bench.running(restart=False):
        bench.add_workers(plan.gpu)
        rounds = [figures_of(each, plan.seconds) for each in uvloop.run(_run(bench, model, images, plan))]
    figures: dict[str, Any] = defaultdict(dict)
    for key in rounds[0]:
        group, _, name = key.rpartition(".")
        (figures[group] if group else figures)[name] = median_interval(each[key] for each in rounds)
    return dict(figures)
