"""Many streams: how many a real cluster holds at 1 frame/s, and how long the scheduler takes over 10,000.

python -m benchmarks.scale --json
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import uvloop

from benchmarks.fleet import Camera, Fleet
from benchmarks.placing.simulated import Site
from dualplane.cli.local.cluster import LocalCluster
from dualplane.cli.terminal import say
from dualplane.client import Refused, connect
from tests.support.testbed.workload import MODEL, apply_model, noise_jpeg

STREAMS, WORKERS = 10_000, 200
ROUNDS = 3
FRAME_BYTES = 30_000
SETTLE_S = 5.0
OPENED_AT_ONCE = 16


def simulate() -> dict[str, float]:
    rounds = [[Site(streams, WORKERS, seed).time() for streams in (STREAMS, STREAMS // 10)] for seed in range(ROUNDS)]
    whole = [timing for timing, _ in rounds]
    p50_s, p99_s = np.percentile([each_s for timing in whole for each_s in timing.decisions_s], [50, 99])
    figures = {
        "decision_p50_ms": 1000 * p50_s,
        "decision_p99_ms": 1000 * p99_s,
        "growth_10x": statistics.median(timing.placement_s / tenth.placement_s for timing, tenth in rounds),
        "placed": min(timing.placed for timing in whole),
    }
    for key in ("placement_s", "scheduler_tick_s", "migrator_tick_s"):
        figures[key] = statistics.median(getattr(timing, key) for timing in whole)
    return {key: round(value, 2) for key, value in figures.items()}


def cpu_s(local: LocalCluster) -> dict[str, float]:
    children = [*local.services.values(), local.brokers.nats, local.brokers.rabbitmq]
    processes = {child.name: psutil.Process(child.pid) for child in children} | {"client": psutil.Process()}
    return {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}


async def climb(local: LocalCluster, options: argparse.Namespace) -> dict[str, Any]:
    """Adds a step of streams at a time, until they are not held."""
    await apply_model(local)
    rng, image, steps = random.Random(0), noise_jpeg(FRAME_BYTES), []
    async with connect(local.url, local.token) as cluster, Fleet(cluster).running() as fleet:
        for streams in options.streams:
            cameras = [Camera(f"default/{n}", MODEL, image, 1, rng.random()) for n in range(len(fleet.names), streams)]
            opening_s = time.monotonic()
            try:
                await fleet.add(cameras, OPENED_AT_ONCE)
            except Refused as refusal:
                say(str(refusal))
                break
            opened_s, before = time.monotonic(), cpu_s(local)
            verdict = await fleet.judge(SETTLE_S, options.seconds)
            taken_s = time.monotonic() - opened_s
            cores = {name: round((spent_s - before[name]) / taken_s, 2) for name, spent_s in cpu_s(local).items()}
            about = {"p99_ms": round(1000 * (verdict.p99_s or 0)), "opening_s": round(opened_s - opening_s, 1)}
            steps.append({"streams": streams, "held": verdict.held, "shed": verdict.shed, **about, "cores": cores})
            say(json.dumps(steps[-1]))
            if not verdict.held:
                break
    return {"streams_held": max((step["streams"] for step in steps if step["held"]), default=0), "steps": steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--streams", type=int, nargs="+", default=[250, 500, 600, 700, 800, 1000], help="the steps")
    parser.add_argument("--seconds", type=float, default=30.0, help="that are judged at each")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="dualplane-scale-") as folder,
        LocalCluster(Path(folder), workers=2, disposable=True).running(restart=False) as local,
    ):
        figures = uvloop.run(climb(local, options))
    print(json.dumps(simulate() | figures, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
