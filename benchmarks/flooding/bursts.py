"""Bursts of live streams that fill links while a worker is drained and another is killed, on one plane and on two."""

import asyncio
import contextlib
import random
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple

from benchmarks.intervals import Interval, mean_interval
from dualplane.cli.terminal import say
from dualplane.client import Cluster, connect
from dualplane.runtime.service.timing import wait_until
from dualplane.simulator.cluster.checker import judge
from tests.support.clusters.traffic import Arrival, Traffic
from tests.support.testbed import Testbed, WorkerHost
from tests.support.testbed.probes import Deaths
from tests.support.testbed.workload import MODEL, apply_model, noise_jpeg

WORKERS = ("a", "b", "c", "d")
DATA_MBPS, MANAGEMENT_MBPS = 10, 1
STREAMS = 12
FRAME_BYTES = 40_000
CALM_FPS = 3
"""Which fills 29% of four data links."""
DEADLINE_S = 1.0
SETTLE_S = 2.0
CALM_S = 2.0
"""The cluster has recovered once the frames of so long a time were all on time."""
PATIENCE_S = 20.0
LONGEST_TRIAL_S = 300.0
ARMS = {1: "one_plane", 2: "two_planes"}


class Burst(NamedTuple):
    """What a seed decides about one burst."""

    load: float
    """As a share of the data links that it hits."""
    lasts_s: float
    fault_after_s: float
    stream: int
    """The fault hits this stream's worker."""


class Outcome(NamedTuple):
    """Of one burst. Times count from its fault."""

    offered: int
    """Frames, while the burst lasted."""
    shed: int
    """Frames that were not answered within the deadline, from the start of the burst until recovery."""
    moved_s: float
    """Until other workers had answered each of the worker's streams."""
    recover_s: float
    """Until the last frame that was shed was taken."""
    has_recovered: bool
    planned: float
    """As `offered`. Cameras send fewer only if the machine is too busy for this benchmark."""


class Trial(NamedTuple):
    """One seed on one plane or two."""

    drain: Outcome
    kill: Outcome
    false_deaths: int
    faults: int


def hosts(connections: int) -> dict[str, WorkerHost]:
    return dict.fromkeys(WORKERS, WorkerHost([DATA_MBPS], None, MANAGEMENT_MBPS, connections=connections))


def bursts_of(seed: int) -> tuple[Burst, Burst]:
    """The first fills one worker's link, and the others have room for it. The second fills every link."""
    chance = random.Random(seed)
    one, every = (
        Burst(chance.uniform(*load), chance.uniform(*lasts_s), chance.uniform(1.5, 2.5), chance.randrange(STREAMS))
        for load, lasts_s in (((1.3, 1.6), (5, 7)), ((1.15, 1.35), (3, 4)))
    )
    return one, every


def is_shed(arrival: Arrival) -> bool:
    return arrival.result.status != "ok" or arrival.latency_ms > DEADLINE_S * 1000


def moved_s(streams: Iterable[Sequence[Arrival]], worker: str, fault_s: float, until_s: float) -> float:
    """A stream that no other worker answered counts until the end."""

    def first_s(arrivals: Sequence[Arrival]) -> float:
        ran = (each for each in arrivals if each.seen_s > fault_s and each.result.status == "ok")
        return next((each.seen_s for each in ran if each.result.worker != worker), until_s)

    return max(map(first_s, streams), default=fault_s) - fault_s


async def play(
    traffic: Traffic, burst: Burst, streams: Sequence[str], links: int, fault: Callable[[], Awaitable[str]]
) -> Outcome:
    """`fault` returns the worker that it hit."""
    fps = burst.load * links * DATA_MBPS * 1e6 / 8 / len(noise_jpeg(FRAME_BYTES)) / len(streams)
    since_s, traffic.fps = time.monotonic(), dict.fromkeys(streams, fps)
    await asyncio.sleep(burst.fault_after_s)
    fault_s, homes = time.monotonic(), traffic.workers()
    worker = await fault()
    await asyncio.sleep(since_s + burst.lasts_s - time.monotonic())
    ended_s, traffic.fps = time.monotonic(), {}

    def arrivals() -> list[Arrival]:
        return [each for of_stream in traffic.arrivals.values() for each in of_stream if each.sent_s >= since_s]

    def last_shed_s() -> float:
        return max([fault_s, *(each.sent_s for each in arrivals() if is_shed(each))])

    def is_calm() -> bool:
        answered_until_s = min(each[-1].sent_s for each in traffic.arrivals.values())
        return answered_until_s > max(last_shed_s() + CALM_S, ended_s) and worker not in traffic.workers().values()

    has_recovered = await wait_until(is_calm, PATIENCE_S, poll_s=0.2)
    moved = [traffic.arrivals[name] for name, home in homes.items() if home == worker]
    return Outcome(
        offered=sum(each.sent_s < ended_s for each in arrivals()),
        shed=sum(map(is_shed, arrivals())),
        moved_s=moved_s(moved, worker, fault_s, time.monotonic()),
        recover_s=(last_shed_s() if has_recovered else time.monotonic()) - fault_s,
        has_recovered=has_recovered,
        planned=burst.lasts_s * (fps * len(streams) + CALM_FPS * (STREAMS - len(streams))),
    )


async def run_trial(testbed: Testbed, cluster: Cluster, deaths: Deaths, seed: int) -> Trial:
    """With new workers and new streams, so that nothing that was learned in another trial counts."""
    for worker in WORKERS:
        testbed.start_worker(worker)
    await testbed.wait_until_heard()
    names = [f"default/s{seed}-{number}" for number in range(STREAMS)]
    traffic, (one, every) = Traffic(cluster, [noise_jpeg(FRAME_BYTES)], CALM_FPS), bursts_of(seed)
    streams = {name: {"model": MODEL, "deadline": DEADLINE_S} for name in names}
    async with contextlib.aclosing(testbed.gateway()) as gateway:
        async with traffic.flowing(streams):
            await asyncio.sleep(SETTLE_S)
            homes, deaths_before = traffic.workers(), deaths.count
            full = str(homes[names[one.stream]])

            async def drain() -> str:
                await gateway.call("PUT", f"workers/{full}/drain")
                return full

            async def kill() -> str:
                victim = str(traffic.workers()[names[every.stream]])
                testbed.services[victim].kill()
                return victim

            drained = await play(traffic, one, [name for name in names if homes[name] == full], 1, drain)
            killed = await play(traffic, every, names, len(WORKERS) - 1, kill)
            false_deaths = max(deaths.count - deaths_before - 1, 0)
        await gateway.call("DELETE", f"workers/{full}/drain")
    return Trial(drained, killed, false_deaths, len(judge(traffic.history).faults))


def _per_trial(trial: Trial) -> dict[str, float]:
    drain, kill = trial.drain, trial.kill
    return {
        "shed": drain.shed + kill.shed,
        "recover_s": (drain.recover_s + kill.recover_s) / 2,
        "burst_frames": drain.offered + kill.offered,
        "burst_frames_of_planned": (drain.offered + kill.offered) / (drain.planned + kill.planned),
        **{
            f"{name}_{key}": getattr(outcome, key)
            for name, outcome in (("drain", drain), ("kill", kill))
            for key in ("shed", "moved_s", "recover_s")
        },
    }


def figures_of(trials: dict[int, list[Trial]]) -> dict[str, float | Interval]:
    """Takes the trials by the number of planes, each in the order of the seeds."""
    rows = {planes: [_per_trial(each) for each in of_arm] for planes, of_arm in trials.items()}
    figures: dict[str, float | Interval] = {
        f"{key}_{arm}": mean_interval(row[key] for row in rows[planes])
        for key in rows[1][0]
        for planes, arm in ARMS.items()
    }
    for key in ("shed", "recover_s"):
        pairs = zip(rows[1], rows[2], strict=True)
        figures[f"{key}_saved_by_second_plane"] = mean_interval(one[key] - two[key] for one, two in pairs)
    for planes, arm in ARMS.items():
        outcomes = [outcome for each in trials[planes] for outcome in (each.drain, each.kill)]
        figures[f"unrecovered_{arm}"] = sum(not each.has_recovered for each in outcomes)
        figures[f"burst_false_deaths_{arm}"] = sum(each.false_deaths for each in trials[planes])
    return figures | {"burst_delivery_faults": sum(each.faults for of_arm in trials.values() for each in of_arm)}


async def measure(testbed: Testbed, planes: int, seeds: Sequence[int], in_step: threading.Barrier) -> list[Trial]:
    """The other arm runs meanwhile, on a testbed of its own. Both start each seed together."""
    testbed.network.use_planes(planes)
    trials = []
    async with connect(testbed.url, testbed.token) as cluster, Deaths().watching(testbed.nats_url) as deaths:
        await apply_model(testbed)
        for seed in seeds:
            await asyncio.to_thread(in_step.wait, LONGEST_TRIAL_S)
            trials.append(trial := await run_trial(testbed, cluster, deaths, seed))
            shown = ", ".join(f"{key} {value:.3g}" for key, value in _per_trial(trial).items())
            say(f"bursts, seed {seed}, {ARMS[planes]}: {shown}")
    return trials
