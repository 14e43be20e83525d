"""Two unequal devices in a real worker, on real brokers, with live streams of mixed deadlines."""

import asyncio
import contextlib
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import uvloop

from benchmarks.intervals import median_interval
from benchmarks.splitting.cameras import MODEL, Cameras, LiveTrial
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


class LivePlan(NamedTuple):
    seeds: range
    """One round for each."""
    seconds: float
    load: float
    """What the cameras offer, in times the sum of the two devices' rates."""
    gpu: str = ""


class Round(NamedTuple):
    alone_fps: dict[str, float]
    """By device: the mean of before and after."""
    deadlines_s: dict[str, float]
    trials: dict[str, LiveTrial]
    """By arm."""


class SplitCluster(LocalCluster):
    def add_workers(self, gpu: str) -> None:
        """All run until the cluster stops, and all but one are drained."""
        variables = self._environment | self._credentials("worker")
        variables |= {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}  # As `dualplane serve` sets them.
        for name in WORKERS:
            argv = [sys.executable, "-m", "benchmarks.splitting.workers", name, gpu]
            self.services[name] = ChildProcess(name, argv, variables, self.folder / "logs" / f"{name}.log")
            self.services[name].start()


class TrialRunner:
    def __init__(self, cluster: Cluster, gateway: GatewayClient, images: Sequence[bytes]) -> None:
        self._cluster, self._gateway, self._images = cluster, gateway, images

    async def wait_for_profiles(self) -> None:
        async with asyncio.timeout(_PATIENCE_S):
            timed = 0
            while timed < len(SHARES):
                await asyncio.sleep(0.5)
                profiles = (await self._gateway.ask(Profiles, "GET", "profiles")).profiles
                timed = sum(bool(each.profile.samples) for each in profiles)

    async def alone_fps(self) -> dict[str, float]:
        return {name: await (await self._on(name)).most_fps(_ALONE_S) for name in SHARES}

    async def deadlines_s(self, slow_fps: float) -> dict[str, float]:
        [slots] = (each.devices[0].slots for each in (await self._cluster.status()).workers if each.name == "slow")
        return {kind: times * slots / slow_fps for kind, times in DEADLINES.items()}

    async def trial(
        self, arm: str, deadlines_s: Mapping[str, float], fps: float, seconds: float, seed: int
    ) -> LiveTrial:
        trial = await (await self._on(arm)).offer(deadlines_s, fps, seconds, seed)
        if others := {frame.result.worker for frame in trial.frames if frame.result} - {arm, None}:
            sys.exit(f"frames for {arm} were answered by {', '.join(others)}")
        return trial

    async def _on(self, worker: str) -> Cameras:
        for name in WORKERS:
            await self._gateway.call("DELETE" if name == worker else "PUT", f"workers/{name}/drain")
        return Cameras(self._cluster, self._images)


async def _run(bench: SplitCluster, model: Path, images: Sequence[bytes], plan: LivePlan) -> list[Round]:
    async with connect(bench.url, bench.token) as cluster, contextlib.aclosing(bench.gateway()) as gateway:
        spec = ModelSpec(source=str(model), runtime="onnxruntime")
        await LocalSite(Site(models={MODEL: spec}), bench.folder).apply(gateway)
        runner, rounds = TrialRunner(cluster, gateway, images), []
        await runner.wait_for_profiles()
        after = await runner.alone_fps()
        for seed in plan.seeds:
            before, deadlines_s = after, await runner.deadlines_s(after["slow"])
            offered_fps, arms = plan.load * sum(before.values()), ARMS[:: -1 if seed % 2 else 1]
            trials = {arm: await runner.trial(arm, deadlines_s, offered_fps, plan.seconds, seed) for arm in arms}
            after = await runner.alone_fps()
            rounds.append(Round({name: (before[name] + after[name]) / 2 for name in after}, deadlines_s, trials))
            say(f"seed {seed}: {figures_of(rounds[-1])['dualplane.share_of_sum']:.2f} of the sum was on time")
        return rounds


def figures_of(round_: Round) -> dict[str, float]:
    figures = {f"alone_fps.{name}": fps for name, fps in round_.alone_fps.items()}
    figures |= {f"deadlines_s.{kind}": deadline_s for kind, deadline_s in round_.deadlines_s.items()}
    for arm in ARMS:
        key, trial = arm.replace("-", "_"), round_.trials[arm]
        figures[f"{key}.on_time_fps"] = trial.on_time_fps
        figures[f"{key}.share_of_sum"] = trial.on_time_fps / sum(round_.alone_fps.values())
        figures |= {f"{key}.{kind}_on_time": trial.share_on_time(kind) for kind in DEADLINES}
    ours, simple = (round_.trials[arm] for arm in ARMS)
    return figures | {
        "vs_fast_alone": ours.on_time_fps / round_.alone_fps["fast"],
        "vs_any_free": ours.on_time_fps / max(simple.on_time_fps, 1 / simple.seconds),
    }


def measure_worker(folder: Path, model: Path, images: Sequence[bytes], plan: LivePlan) -> dict[str, Any]:
    bench = SplitCluster(folder, workers=0, disposable=True)
    with bench.running(restart=False):
        bench.add_workers(plan.gpu)
        rounds = [figures_of(each) for each in uvloop.run(_run(bench, model, images, plan))]
    figures: dict[str, Any] = defaultdict(dict)
    for key in rounds[0]:
        group, _, name = key.rpartition(".")
        (figures[group] if group else figures)[name] = median_interval(each[key] for each in rounds)
    return dict(figures)
