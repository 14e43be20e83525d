"""Commands and frames on a worker's links, with frames offered at 130% of what those carry."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from benchmarks.intervals import Interval, mean_interval
from dualplane.cli.terminal import say
from dualplane.client import Cluster, connect
from dualplane.simulator.cluster.checker import judge
from tests.support.clusters.traffic import Traffic
from tests.support.testbed import Testbed, WorkerHost
from tests.support.testbed.probes import Deaths, Prober
from tests.support.testbed.workload import MODEL, apply_model, noise_jpeg

OVERLOAD = 1.3
STREAMS = 8
FRAME_BYTES = 100_000
ONE_LANE, TWO_LANES = "one-lane", "two-lanes"
DATA_MBPS, MANAGEMENT_MBPS = 20, 10
FILLING_S = 2.0
"""For the backlog to build up, before anything is measured."""
MEASURED_S = 4.0

_RESAMPLES = 2000

Window = tuple[float, float]


@dataclass
class Arm:
    """Shares are of the rate of the worker's data links, one for each round."""

    name: str
    worker: str
    planes: int
    link_mbps: float = 0.0
    idle: list[Window] = field(default_factory=list)
    loaded: list[Window] = field(default_factory=list)
    offered: list[float] = field(default_factory=list)
    """Image bytes that the broker accepted."""
    answered: list[float] = field(default_factory=list)
    """Image bytes whose result came back. Headers leave 0.956, give or take the frames under way at the ends."""
    on_the_wire: list[float] = field(default_factory=list)
    dropped_packets: int = 0
    deaths: int = 0
    faults: int = 0


def hosts(connections: int) -> dict[str, WorkerHost]:
    return {
        name: WorkerHost([DATA_MBPS] * lanes, None, MANAGEMENT_MBPS, connections=connections)
        for name, lanes in ((ONE_LANE, 1), (TWO_LANES, 2))
    }


async def wait(seconds: float) -> Window:
    since_s = time.monotonic()
    await asyncio.sleep(seconds)
    return since_s, time.monotonic()


async def prepare(testbed: Testbed, arm: Arm) -> None:
    testbed.network.use_planes(arm.planes)
    arm.link_mbps = sum(port.mbps or 0.0 for port in testbed.hosts[arm.worker].data)
    async with contextlib.aclosing(testbed.gateway()) as gateway:
        for worker in (ONE_LANE, TWO_LANES):
            await gateway.call("DELETE" if worker == arm.worker else "PUT", f"workers/{worker}/drain")


async def overload(testbed: Testbed, cluster: Cluster, arm: Arm) -> None:
    """Lossless streams, since nothing slows those down while their queues have room."""
    image, ports = noise_jpeg(FRAME_BYTES), testbed.hosts[arm.worker].data
    link_bytes_per_s = arm.link_mbps * 1e6 / 8
    names = [f"default/{arm.name}-{len(arm.loaded)}-{number}" for number in range(STREAMS)]
    traffic = Traffic(cluster, [image], fps=OVERLOAD * link_bytes_per_s / len(image) / STREAMS)
    async with traffic.flowing({name: {"model": MODEL, "delivery": "lossless"} for name in names}):
        await asyncio.sleep(FILLING_S)
        counting_s, before = time.monotonic(), [port.received() for port in ports]
        since_s, until_s = await wait(MEASURED_S)
        counted_s = time.monotonic() - counting_s
        carried = [port.received() - earlier for port, earlier in zip(ports, before, strict=True)]
    arrivals = [each for name in names for each in traffic.arrivals[name]]
    ran = [each for each in arrivals if each.result.status == "ok" and each.result.worker == arm.worker]
    frame_share = len(image) / link_bytes_per_s / (until_s - since_s)
    arm.loaded.append((since_s, until_s))
    arm.offered.append(frame_share * sum(since_s <= each.sent_s < until_s for each in arrivals))
    arm.answered.append(frame_share * sum(since_s <= each.seen_s < until_s for each in ran))
    arm.on_the_wire.append(sum(each.bytes for each in carried) / link_bytes_per_s / counted_s)
    arm.dropped_packets += sum(each.dropped_packets for each in carried)
    verdict = judge(traffic.history)
    arm.faults += len(verdict.lost) + len(verdict.repeated) + len(verdict.reordered) + len(verdict.wrong)


async def warm_up(testbed: Testbed, cluster: Cluster) -> None:
    """Until the model is profiled, which would otherwise take a core in the first round."""
    await apply_model(testbed)
    streams = {f"default/warm-up-{number}": {"model": MODEL, "delivery": "lossless"} for number in range(2)}
    async with Traffic(cluster, [noise_jpeg(FRAME_BYTES)], fps=2).flowing(streams):
        await asyncio.sleep(5)


def p99_ratio(idle: Sequence[Sequence[float]], loaded: Sequence[Sequence[float]]) -> Interval:
    """Of all rounds' samples together. Whole rounds are resampled, since one stall delays many samples."""

    def ratio(rounds: Iterable[int]) -> float:
        pooled = [np.concatenate(each) for each in zip(*((loaded[n], idle[n]) for n in rounds), strict=True)]
        return float(np.percentile(pooled[0], 99) / np.percentile(pooled[1], 99))

    picks = np.random.default_rng(0).integers(len(idle), size=(_RESAMPLES, len(idle)))
    low, high = np.quantile([ratio(each) for each in picks], (0.025, 0.975))
    return Interval(value=round(ratio(range(len(idle))), 3), low=round(low, 3), high=round(high, 3), trials=len(idle))


def command_figures(prober: Prober, arm: Arm, suffix: str) -> dict[str, float | Interval]:
    idle, loaded = ([np.array(prober.round_trips_ms(*each)) for each in windows] for windows in (arm.idle, arm.loaded))
    (idle_p50, idle_p99), (p50, p99) = (np.percentile(np.concatenate(each), [50, 99]) for each in (idle, loaded))
    figures = {
        "p99_vs_idle": p99_ratio(idle, loaded),
        "p99_ms": p99,
        "idle_p99_ms": idle_p99,
        "p50_ms": p50,
        "idle_p50_ms": idle_p50,
        "samples": sum(map(len, loaded)),
    }
    return {f"command_{key}{suffix}": value for key, value in figures.items()}


def link_figures(arm: Arm, suffix: str) -> dict[str, float | Interval]:
    figures = {
        "link_mbps": arm.link_mbps,
        "offered": statistics.mean(arm.offered),
        "link_use": mean_interval(arm.answered),
        "link_use_with_headers": statistics.mean(arm.on_the_wire),
        "dropped_packets": arm.dropped_packets,
    }
    return {f"{key}{suffix}": value for key, value in figures.items()}


async def measure(testbed: Testbed, rounds: int) -> dict[str, float | Interval]:
    """The other two set-ups differ so plainly that they run only in every third round."""
    apart, shared, doubled = arms = Arm("apart", ONE_LANE, 2), Arm("shared", ONE_LANE, 1), Arm("doubled", TWO_LANES, 2)
    # The server's messages cross no link, so they show what the busy cores alone do to a command.
    at_worker, at_server = Prober(testbed, testbed.hosts[ONE_LANE]), Prober(testbed, testbed.server)
    async with connect(testbed.url, testbed.token) as cluster, Deaths().watching(testbed.nats_url) as deaths:
        await warm_up(testbed, cluster)
        for turn in range(rounds):
            for arm in arms if turn % 3 == 0 else [apart]:
                say(f"commands, round {turn + 1} of {rounds}: {arm.name}")
                deaths_before = deaths.count
                await prepare(testbed, arm)
                if arm.worker == ONE_LANE:
                    await asyncio.sleep(1)  # For the last arm's queues to be deleted.
                    arm.idle.append(await wait(MEASURED_S))
                await overload(testbed, cluster, arm)
                arm.deaths += deaths.count - deaths_before
    return {
        **command_figures(at_worker, apart, ""),
        **command_figures(at_worker, shared, "_shared"),
        **command_figures(at_server, apart, "_no_link"),
        "false_deaths": apart.deaths + doubled.deaths,
        "false_deaths_shared": shared.deaths,
        "two_lane_gain": mean_interval(2 * each / statistics.mean(apart.answered) for each in doubled.answered),
        **link_figures(apart, ""),
        **link_figures(shared, "_shared"),
        **link_figures(doubled, "_two_lanes"),
        "delivery_faults": sum(arm.faults for arm in arms),
    }
