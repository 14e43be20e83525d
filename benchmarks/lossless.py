"""How many frames a second one lossless stream carries: from the SDK, through a real cluster, to a subscriber.

python -m benchmarks.lossless --json
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.serving.figures import rate_fps
from dualplane.cli.local.cluster import LocalCluster
from dualplane.cli.terminal import say
from dualplane.client import Cluster, connect
from tests.support.testbed.workload import MODEL, apply_model, noise_jpeg

FRAME_BYTES = 60_000
ARMS = {"concurrent": 64, "one_at_a_time": 1}
"""How many sends are under way. With one, each frame waits for a confirm of its own."""
MOST_UNANSWERED = 512
"""So that the queue holds no backlog, and the rate is that of the whole way."""
RAMP_S = 1.0
PATIENCE_S = 60.0


async def carry(cluster: Cluster, name: str, image: bytes, senders: int, seconds: float) -> float:
    room, answered_s = asyncio.Semaphore(MOST_UNANSWERED), list[float]()

    async def send() -> None:
        while True:
            await room.acquire()
            await stream.send(image)

    async with (
        asyncio.timeout(seconds + PATIENCE_S),
        cluster.subscribe(name) as results,
        cluster.publish(name, model=MODEL, delivery="lossless") as stream,
        asyncio.TaskGroup() as tasks,
    ):
        sending = [tasks.create_task(send()) for _ in range(senders)]
        async for result in results:
            if (result.seq, result.status) != (len(answered_s), "ok"):
                raise RuntimeError(f"frame {len(answered_s)} was due, and {result.seq} came as {result.status}")
            answered_s.append(time.monotonic())
            room.release()
            if answered_s[-1] > answered_s[0] + RAMP_S + seconds:
                break
        for task in sending:
            task.cancel()
    await cluster.delete_stream(name, force=True)
    return rate_fps(answered_s, answered_s[0] + RAMP_S, answered_s[-1])


async def measure(local: LocalCluster, rounds: int, seconds: float) -> dict[str, Any]:
    await apply_model(local)
    image, rates = noise_jpeg(FRAME_BYTES), {arm: list[float]() for arm in ARMS}
    async with connect(local.url, local.token) as cluster:
        for number in range(rounds):
            for arm, senders in list(ARMS.items())[:: -1 if number % 2 else 1]:
                rates[arm].append(await carry(cluster, f"default/{arm}-{number}", image, senders, seconds))
                say(f"{arm}: {rates[arm][-1]:.0f} frames/s")
    ratios = (ours / theirs for ours, theirs in zip(*rates.values(), strict=True))
    return {
        "lossless_fps": round(statistics.median(rates["concurrent"])),
        "one_at_a_time_fps": round(statistics.median(rates["one_at_a_time"])),
        "vs_one_at_a_time": round(statistics.median(ratios), 2),
        "frame_bytes": len(image),
        "rounds_fps": {arm: [round(each) for each in fps] for arm, fps in rates.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4.0, help="for each arm in each round")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="dualplane-lossless-") as folder,
        LocalCluster(Path(folder), workers=1, disposable=True).running(restart=False) as local,
    ):
        figures = uvloop.run(measure(local, options.rounds, options.seconds))
    print(json.dumps(figures, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
