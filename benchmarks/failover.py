"""Moves, kills and freezes on real brokers, with 8 lossless streams at half of the measured capacity.

python -m benchmarks.failover --json
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import json
import os
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.data import data_folder
from benchmarks.people import DETECTOR, LINES, VIDEO, ZONES
from dualplane.cli.local.cluster import LocalCluster
from dualplane.cli.site import LocalSite
from dualplane.cli.terminal import say
from dualplane.client import Cluster, Unavailable
from dualplane.media.files.reader import read_frames
from dualplane.schemas.site.spec import Site
from dualplane.simulator.cluster.checker import judge
from tests.support.clusters.traffic import PATIENCE_S, Arrival, Mover, Traffic

STREAMS = [f"default/camera-{number}" for number in range(8)]
WORKERS = ("worker-1", "worker-2")
VICTIMS = (*WORKERS, *WORKERS, *WORKERS, "scheduler", "migrator", "gateway")
UNDISTURBED = "default/undisturbed"
ONE_VISIT = 220
"""The footage's first frames, which each stream sends over and over."""
AROUND_A_MOVE = 2
"""Frames on each side of a change of worker that the move could have delayed."""


async def declare(local: LocalCluster, data: Path, names: Sequence[str], fps: float | None = None) -> None:
    stream = {"model": "detector", "delivery": "lossless", "fps": fps, "zones": ZONES, "lines": LINES}
    site = Site.model_validate({"models": {"detector": DETECTOR}, "streams": dict.fromkeys(names, stream)})
    async with contextlib.aclosing(local.gateway()) as gateway:
        await LocalSite(site, data).apply(gateway)


async def capacity_fps(cluster: Cluster, images: Sequence[bytes]) -> float:
    """End to end, with every stream sending as fast as it is answered."""
    frames_each = 120

    async def send(name: str, ready: asyncio.Barrier) -> None:
        async with cluster.publish(name) as stream:
            await ready.wait()
            for image in itertools.islice(itertools.cycle(images), frames_each):
                await stream.send(image)

    async with cluster.subscribe("default/*") as results, asyncio.TaskGroup() as tasks:
        ready = asyncio.Barrier(len(STREAMS))
        for name in STREAMS:
            tasks.create_task(send(name, ready))
        seen_s = [time.monotonic() for _ in range(frames_each * len(STREAMS)) if await anext(results)]
    for name in STREAMS:
        await cluster.delete_stream(name, force=True)
    first, last = len(seen_s) // 10, len(seen_s) * 8 // 10  # While both workers are busy.
    return (last - first) / (seen_s[last] - seen_s[first])


async def moves_so_far(cluster: Cluster) -> set[tuple[str, float, str]]:
    return {(stream.name, move.at, move.reason) for stream in (await cluster.status()).streams for move in stream.moves}


async def swap_pairs(traffic: Traffic, mover: Mover, moves: int, rng: random.Random) -> None:
    """A stream each way at a time, so that the load stays even and only the moving is measured."""
    for _ in range(moves // 2):
        owners = {name: await mover.settled(name) for name in STREAMS}
        chosen = [rng.choice([name for name in STREAMS if owners[name] == worker]) for worker in WORKERS]
        await asyncio.gather(*(mover.move(name, target) for name, target in zip(chosen, WORKERS[::-1], strict=True)))
        await traffic.progress(*chosen)
        await asyncio.sleep(rng.uniform(0.1, 0.4))


def move_figures(traffic: Traffic, since_s: float, until_s: float) -> dict[str, float]:
    """The frames that no move touched, in the same minutes, give the usual latency."""
    worst_ms, usual_ms, unmoved_ms = [], [], []
    for all_arrivals in traffic.arrivals.values():
        arrivals = [each for each in all_arrivals if since_s <= each.sent_s <= until_s]
        changes = [n for n in range(1, len(arrivals)) if arrivals[n].result.worker != arrivals[n - 1].result.worker]
        windows = [range(max(n - AROUND_A_MOVE, 0), min(n + AROUND_A_MOVE, len(arrivals))) for n in changes]
        worst_ms += [max(arrivals[n].latency_ms for n in window) for window in windows]
        touched = set(itertools.chain(*windows))
        untouched = [each.latency_ms for n, each in enumerate(arrivals) if n not in touched]
        usual_ms += untouched
        unmoved_ms += [max(untouched[n : n + 2 * AROUND_A_MOVE]) for n in range(0, len(untouched), 2 * AROUND_A_MOVE)]
    return {
        "moves": len(worst_ms),
        "move_pause_p99_ms": float(np.percentile(worst_ms, 99)) - statistics.median(usual_ms),
        "move_pause_p50_ms": statistics.median(worst_ms) - statistics.median(usual_ms),
        # What a move that cost nothing would score: the same statistic, over as many frames that did not move.
        "no_move_p99_ms": float(np.percentile(unmoved_ms, 99)) - statistics.median(usual_ms),
        "no_move_p50_ms": statistics.median(unmoved_ms) - statistics.median(usual_ms),
        "usual_latency_ms": statistics.median(usual_ms),
        "usual_latency_p99_ms": float(np.percentile(usual_ms, 99)),
    }


def longest_silence_s(arrivals: Sequence[Arrival], since_s: float) -> float:
    times_s = [since_s, *(each.seen_s for each in arrivals if each.seen_s > since_s)]
    return max(later - earlier for earlier, later in itertools.pairwise(times_s))


async def recovery_s(traffic: Traffic, since_s: float) -> float:
    """The longest that any stream then went without a result."""
    await traffic.progress()
    return max(longest_silence_s(arrivals, since_s) for arrivals in traffic.arrivals.values())


async def make_whole(local: LocalCluster, cluster: Cluster, traffic: Traffic, mover: Mover) -> None:
    """Waits for the supervisor's restart, and evens the streams out sooner than the cool-down would."""
    async with asyncio.timeout(PATIENCE_S):
        while True:
            with contextlib.suppress(Unavailable):
                status = await cluster.status()
                heard = {each.pid for each in (*status.workers, *status.services) if each.state == "up"}
                # A process that was killed still counts as heard for a second.
                if all(child.running and child.pid in heard for child in local.services.values()):
                    break
            await asyncio.sleep(0.2)
    await asyncio.gather(*(mover.move(name, WORKERS[number % 2]) for number, name in enumerate(STREAMS)))
    await traffic.progress()


async def measure(local: LocalCluster, data: Path, options: argparse.Namespace) -> dict[str, float]:
    rng = random.Random(options.seed)
    with contextlib.closing(read_frames(data / VIDEO)) as source_frames:
        images = [encoded.image for encoded in itertools.islice(source_frames, ONE_VISIT)]
    await declare(local, data, STREAMS)
    async with contextlib.aclosing(Cluster(local.gateway())) as cluster, Mover(local.brokers.nats_url) as mover:
        capacity = await capacity_fps(cluster, images)
        fps = capacity / 2 / len(STREAMS)
        await declare(local, data, STREAMS, fps)
        async with Traffic(cluster, images, fps).flowing({name: {} for name in STREAMS}) as traffic:
            say(f"{options.steady:g} s of steady load, at half of {capacity:.0f} frames/s")
            before = await moves_so_far(cluster)
            await asyncio.sleep(options.steady)
            unasked = await moves_so_far(cluster) - before
            for name, _, reason in unasked:
                say(f"{name} moved: {reason}")

            say(f"{options.moves} moves")
            await make_whole(local, cluster, traffic, mover)
            since_s = time.monotonic()
            await swap_pairs(traffic, mover, options.moves, rng)
            moving = move_figures(traffic, since_s, time.monotonic())

            crashes_s, double_crashes_s, freezes_s = [], [], []
            for _ in range(options.kills):
                since_s, victim = time.monotonic(), rng.choice(VICTIMS)
                await asyncio.to_thread(local.services[victim].kill)
                crashes_s.append(await recovery_s(traffic, since_s))
                say(f"the kill of {victim} cost {crashes_s[-1]:.2f} s")
                await make_whole(local, cluster, traffic, mover)
                await asyncio.sleep(rng.uniform(0, 1))
            for number in range(options.double_kills):
                since_s = time.monotonic()
                for victim in ("scheduler", WORKERS[number % 2]):
                    await asyncio.to_thread(local.services[victim].kill)
                double_crashes_s.append(await recovery_s(traffic, since_s))
                await make_whole(local, cluster, traffic, mover)
            for _ in range(options.freezes):
                since_s, pid = time.monotonic(), local.services[rng.choice(WORKERS)].pid
                os.kill(pid, signal.SIGSTOP)
                freezes_s.append(await recovery_s(traffic, since_s))
                os.kill(pid, signal.SIGCONT)
                await make_whole(local, cluster, traffic, mover)
        say("the same frames, undisturbed")
        await declare(local, data, [UNDISTURBED])
        await traffic.run_undisturbed(UNDISTURBED)
    verdict = judge(traffic.history)
    return {
        "frames": len(traffic.history.accepted),
        "lost": len(verdict.lost),
        "repeated": len(verdict.repeated),
        "reordered": len(verdict.reordered),
        "wrong": len(verdict.wrong),
        "events": sum(map(len, traffic.history.undisturbed.values())),
        "events_lost": len(verdict.events_lost),
        "events_repeated": len(verdict.events_repeated),
        **moving,
        "kills": len(crashes_s),
        "crash_recovery_s": max(crashes_s, default=0.0),
        "double_crash_recovery_s": max(double_crashes_s, default=0.0),
        "freeze_recovery_s": max(freezes_s, default=0.0),
        "moves_when_steady": len(unasked),
        "capacity_fps": capacity,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    defaults = {"moves": 200, "kills": 30, "double-kills": 2, "freezes": 3, "steady": 60, "seed": 0}
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    options, data = parser.parse_args(), data_folder()
    gc.disable()  # The history only grows, and a pause to walk it would be timed as the cluster's latency.
    with (
        tempfile.TemporaryDirectory(prefix="dualplane-failover-") as folder,
        LocalCluster(Path(folder), workers=len(WORKERS), disposable=True).running() as local,
    ):
        figures = {key: round(value, 2) for key, value in asyncio.run(measure(local, data, options)).items()}
    print(json.dumps(figures) if options.json else "\n".join(f"{key}: {value}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
