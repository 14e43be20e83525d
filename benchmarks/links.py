"""How well the simulator's links agree with the testbed's: the same frames cross both, at loads around a full link.

python -m benchmarks.links --json    # needs root
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.intervals import median_interval
from dualplane.cli.local.ports import LOOPBACK
from dualplane.cli.terminal import say
from dualplane.policy.placement.lanes import BYTES_PER_MEGABIT
from dualplane.runtime.data.plane import DataPlane, Delivered, Topology
from dualplane.runtime.data.rabbit.plane import RabbitDataPlane
from dualplane.runtime.data.rabbit.pool import ConnectionPool
from dualplane.runtime.data.rabbit.topology import RabbitTopology
from dualplane.runtime.memory.data import MemoryBroker
from dualplane.runtime.service.timing import cancel_all, now_s
from dualplane.schemas.wire.queues import frame_queue
from dualplane.simulator.cluster.connection import Endpoint, SimulatedBroker
from dualplane.simulator.cluster.data_plane import simulated_planes
from dualplane.simulator.cluster.loop import VirtualLoop
from dualplane.simulator.cluster.network import NetworkLink
from dualplane.simulator.cluster.site import LAN_LATENCY_S
from tests.support.testbed import Host, Network
from tests.support.testbed.brokers import brokers_on

LANES_MBPS = ((40,), (20, 20))
LOADS = (0.5, 0.85, 1.2)
"""The frames' bytes, as a share of the links' speed."""
STREAMS = 6
FRAME_BYTES = 80_000
WARM_UP_S, MEASURED_S = 2.0, 5.0

_SPEED_TESTS_S = 1.0
_CONFIRMS_S = 0.1
_QUEUES = [frame_queue(f"default/camera-{number}", "live") for number in range(STREAMS)]


class Figures(NamedTuple):
    goodput_mbps: float
    delay_ms: float
    """A frame's mean, from when it was due to when it has arrived."""
    confirm_ms: float
    """The median for a result. Its connection is idle, so it waits only in the link's buffer."""


async def carry(sender: DataPlane, receiver: DataPlane, mbps: float, seed: int) -> Figures:
    """The receiver acknowledges each frame as it comes, so that only the link holds frames back."""
    arrivals: list[tuple[float, float]] = []
    confirms_s: list[float] = []
    inboxes = [asyncio.Queue[Delivered]() for _ in _QUEUES]
    consumers = [await receiver.consume(queue, box.put_nowait) for queue, box in zip(_QUEUES, inboxes, strict=True)]
    producers = [await sender.produce(queue) for queue in _QUEUES]
    start_s, period_s = now_s() + _SPEED_TESTS_S, STREAMS * FRAME_BYTES / (mbps * BYTES_PER_MEGABIT)

    async def send(number: int) -> None:
        rng = random.Random(seed * STREAMS + number)
        for frame in range(round((WARM_UP_S + MEASURED_S) / period_s) + 1):
            due_s = start_s + (frame + rng.random()) * period_s
            await asyncio.sleep(due_s - now_s())
            await producers[number].send((b"%f" % due_s).ljust(FRAME_BYTES))

    async def receive(number: int) -> None:
        while delivered := await inboxes[number].get():
            arrivals.append((now_s(), now_s() - float(delivered.body[:32])))
            await consumers[number].ack(delivered.tag)

    async def publish() -> None:
        await asyncio.sleep(_SPEED_TESTS_S + WARM_UP_S)
        while True:
            asked_s = now_s()
            await receiver.publish("default", ["camera"], b"result", persistent=False)
            confirms_s.append(now_s() - asked_s)
            await asyncio.sleep(_CONFIRMS_S)

    work = [publish(), *map(send, range(STREAMS)), *map(receive, range(STREAMS))]
    tasks = list(map(asyncio.create_task, work))
    try:
        await asyncio.sleep(_SPEED_TESTS_S + WARM_UP_S + MEASURED_S)
        for task in filter(asyncio.Task.done, tasks):
            task.result()
    finally:
        await cancel_all(tasks)
        await asyncio.gather(sender.close(), receiver.close())
    delays_s = [delay_s for at_s, delay_s in arrivals if 0 <= at_s - start_s - WARM_UP_S < MEASURED_S]
    goodput_mbps = len(delays_s) * FRAME_BYTES / MEASURED_S / BYTES_PER_MEGABIT
    return Figures(goodput_mbps, statistics.fmean(delays_s) * 1000, statistics.median(confirms_s) * 1000)


async def renew_queues(topology: Topology) -> None:
    await topology.add_tenant("default")
    for queue in _QUEUES:
        await topology.delete(queue)
        await topology.declare(queue)
    await topology.close()


def in_simulator(lanes_mbps: tuple[int, ...], load: float, seed: int) -> Figures:
    async def run() -> Figures:
        await renew_queues(queues := MemoryBroker())
        planes = partial(simulated_planes, Endpoint(lambda: LAN_LATENCY_S[0]), brokers={"b": SimulatedBroker(queues)})
        receiver = planes([NetworkLink(mbps, set_mbps=mbps) for mbps in lanes_mbps], measured=True)["b"]
        return await carry(planes([NetworkLink()])["b"], receiver, load * sum(lanes_mbps), seed)

    return VirtualLoop().finish(run())


def on_testbed(server: Host, amqp_url: str, admin_url: str, host: Host, load: float, seed: int) -> Figures:
    """Frames go to the broker over the host's management link, which is unshaped, and come back over its lanes."""

    async def renew() -> None:
        await renew_queues(RabbitTopology(amqp_url, admin_url))

    async def run() -> Figures:
        lanes = ",".join(
            f"{amqp_url.replace(LOOPBACK, far.address)}?via={near.interface}&mbps={near.mbps}"
            for near, far in zip(host.data, server.data, strict=False)
        )
        sender = ConnectionPool(amqp_url.replace(LOOPBACK, server.management.address), heartbeat_s=30)
        receiver = ConnectionPool(lanes, heartbeat_s=2, measured=True)
        mbps = load * sum(port.mbps or 0 for port in host.data)
        return await carry(RabbitDataPlane(sender), RabbitDataPlane(receiver), mbps, seed)

    with server.entered():
        asyncio.run(renew())
    with host.entered():
        return asyncio.run(run())


def measure(seeds: range, tcp: str, folder: Path) -> list[dict[str, Any]]:
    pairs: dict[tuple[tuple[int, ...], float], list[tuple[Figures, Figures]]] = {}
    with Network() as network:
        server = network.add_host("server", [None] * max(map(len, LANES_MBPS)))
        hosts = {lanes: network.add_host(f"lanes-{len(lanes)}", lanes) for lanes in LANES_MBPS}
        with server.entered():
            Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text(tcp)  # Of this namespace only.
        with brokers_on(server, folder) as brokers:
            for seed, lanes, load in ((seed, lanes, load) for seed in seeds for lanes in LANES_MBPS for load in LOADS):
                real = on_testbed(server, brokers.amqp_url, brokers.amqp_admin_url, hosts[lanes], load, seed)
                pairs.setdefault((lanes, load), []).append((real, simulated := in_simulator(lanes, load, seed)))
                said = (f"{name} {a:.1f} / {b:.1f}" for name, a, b in zip(real._fields, real, simulated, strict=True))
                say(f"{lanes} Mbit/s at {load}, testbed / simulator: {', '.join(said)}")
    return [
        {"lanes_mbps": lanes, "load": load}
        | {
            where: {name: median_interval(getattr(pair[side], name) for pair in trials) for name in Figures._fields}
            for side, where in enumerate(("testbed", "simulator"))
        }
        for (lanes, load), trials in pairs.items()
    ]


def worst_error(points: list[dict[str, Any]], name: str) -> float:
    return round(max(abs(each["simulator"][name]["value"] / each["testbed"][name]["value"] - 1) for each in points), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--first-seed", type=int, default=0, help="tune on 1000 and up")
    parser.add_argument("--trials", type=int, default=3, help="each takes a minute")
    parser.add_argument("--tcp", default="reno", help="the broker's congestion control, such as cubic or bbr")
    options, started_s = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        points = measure(range(options.first_seed, options.first_seed + options.trials), options.tcp, Path(folder))
    result = {
        "goodput_error": worst_error(points, "goodput_mbps"),
        "delay_error": worst_error(points, "delay_ms"),
        "seconds": round(time.monotonic() - started_s),
    }
    print(json.dumps(result | {"points": points}) if options.json else json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
