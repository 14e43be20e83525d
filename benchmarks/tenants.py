"""Tenants on real brokers: a flood, the worst images, lending and weights, beside two orders that know no tenants.

python -m benchmarks.tenants --json
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.sharing.arms import ARMS
from benchmarks.sharing.trials import TENANTS, Trials
from dualplane.cli.local.cluster import LocalCluster
from dualplane.cli.local.processes import ChildProcess
from dualplane.cli.site import LocalSite
from dualplane.cli.terminal import say
from dualplane.client import Cluster, Refused, connect
from dualplane.schemas.site.spec import Site
from tests.support.fakes.throttle import NeverThrottles
from tests.support.testbed.workload import apply_model

LAYERS = 20
MOST_FPS = 150
"""More than a worker can do."""
PRODUCERS = {"slows_down": True, "never_slows": False}
NEIGHBOURS = (*PRODUCERS, "worst_images")
DELIVERIES = ("live", "lossless")

_PATIENCE_S = 60.0
_TRIES = 3
_COUNTS = ("victim_frames", "victim_misses", "trials_refused")

Figures = defaultdict[tuple[str, ...], list[float]]


class Bench(LocalCluster):
    @contextlib.asynccontextmanager
    async def workers(self, arm: str, count: int, cluster: Cluster) -> AsyncIterator[None]:
        """With one thread each."""
        children = []
        for name in (f"worker-{number}" for number in range(count)):
            argv = [sys.executable, "-m", "benchmarks.sharing.arms", arm, "--name", name]
            variables = self._environment | self._credentials("worker")
            variables |= {"DUALPLANE_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            children.append(ChildProcess(name, argv, variables, self.folder / "logs" / f"{name}.log"))
        try:
            for child in children:
                child.start()
            async with asyncio.timeout(_PATIENCE_S):
                unheard = {child.pid for child in children}
                while unheard:
                    await asyncio.sleep(0.2)
                    unheard -= {worker.pid for worker in (await cluster.status()).workers}
            yield
        finally:
            for child in children:
                child.terminate()
                child.wait(_PATIENCE_S)
                child.kill()


async def run_arm(arm: str, trials: Trials) -> AsyncIterator[tuple[tuple[str, ...], float]]:
    runs = {(arm, producer): partial(trials.flood, obeys=obeys) for producer, obeys in PRODUCERS.items()}
    runs[arm, "worst_images"] = trials.worst_images
    runs[arm,] = trials.fairness
    if arm == "dualplane":
        runs |= {(arm, delivery): partial(trials.lend_and_reclaim, delivery) for delivery in DELIVERIES}
    for path, run in runs.items():
        for tries_left in reversed(range(_TRIES)):
            yield (arm, "capacity_fps"), await trials.measure_capacity()
            try:
                found = await run()
                break
            except Refused:  # The machine has become slower since it was measured.
                if not tries_left:
                    raise
            yield (arm, "trials_refused"), 1
        for key, value in found.items():
            yield (*path, key), value


async def measure(bench: Bench, options: argparse.Namespace) -> Figures:
    await apply_model(bench, layers=LAYERS)
    async with contextlib.aclosing(bench.gateway()) as gateway:
        await LocalSite(Site.model_validate({"tenants": TENANTS}), bench.folder).apply(gateway)
    figures = Figures(list)
    unthrottled = Cluster(bench.gateway(), throttle=NeverThrottles)
    async with connect(bench.url, bench.token) as cluster, contextlib.aclosing(unthrottled):
        for arm in options.arms * options.rounds:
            async with bench.workers(arm, options.workers, cluster):
                trials = Trials(cluster, unthrottled, options.seconds, MOST_FPS * options.workers)
                await trials.measure_capacity()  # While the model is loaded and profiled.
                async for key, value in run_arm(arm, trials):
                    say(f"{' '.join(key)}: {value:.3f}")
                    figures[key].append(value)
    return figures


def summarise(figures: Figures) -> dict[str, Any]:
    """The headline figures are of the worse case: means over the rounds, but the longest `reclaim_s`."""
    arms: dict[str, Any] = {}
    for (*path, key), values in figures.items():
        branch = arms
        for step in path:
            branch = branch.setdefault(step, {})
        combine = sum if key in _COUNTS else max if key == "reclaim_s" else statistics.fmean
        branch[key] = round(combine(values), 4)
    ours = arms["dualplane"]
    on_time = {neighbour: ours[neighbour]["victim_on_time"] for neighbour in NEIGHBOURS}
    return {
        "victim_on_time": min(on_time.values()),
        "victim_on_time_beside": on_time,
        "idle_share_used": min(ours[delivery]["idle_share_used"] for delivery in DELIVERIES),
        "reclaim_s": max(ours[delivery]["reclaim_s"] for delivery in DELIVERIES),
        "fairness": ours["fairness"],
        "deadline_misses": {
            arm: round(1 - statistics.fmean(own[producer]["victim_on_time"] for producer in PRODUCERS), 4)
            for arm, own in arms.items()
        },
        "arms": arms,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--workers", type=int, default=1, help="each takes a core, and all else needs one more")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=12.0, help="that each trial is judged for")
    parser.add_argument("--no-baselines", dest="arms", action="store_const", const=ARMS[:1], default=ARMS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="dualplane-tenants-") as folder:
        bench = Bench(Path(folder), workers=0, disposable=True)
        with bench.running(restart=False):
            figures = uvloop.run(measure(bench, options))
    print(json.dumps(summarise(figures), indent=None if options.json else 2))


if __name__ == "__main__":
    main()
