"""Streams, jobs, moves and an open dashboard for 15 minutes: is every frame answered, and does any process grow?

python -m benchmarks.soak --json
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import signal
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path

import httpx
from websockets.exceptions import WebSocketException

from benchmarks.serving.processes import cpu_s, family
from benchmarks.soaking import site
from benchmarks.soaking.accounts import Accounts
from benchmarks.soaking.dashboard import use_dashboard
from benchmarks.soaking.memory import MemorySampler, growths
from benchmarks.soaking.users import WORKERS, Users
from dualplane.cli.local.cluster import LocalCluster
from dualplane.cli.terminal import say
from dualplane.client import Cluster, DualplaneError, Result
from dualplane.runtime.service.timing import wait_for_any, wait_until
from tests.support.clusters.traffic import PATIENCE_S
from tests.support.fakes.cameras import HttpCamera
from tests.support.fakes.webhooks import receiving

WARM_UP_SHARE = 0.2

_WEIGH_S = 2.0
_SAY_S = 60.0

Turn = Callable[[int], Awaitable[None]]


async def repeat(turn: Turn, period_s: float, ending: asyncio.Event, accounts: Accounts) -> None:
    """A turn that fails is reported, and does not cost the rest of the run."""
    for number in itertools.count():
        due_s = time.monotonic() + period_s
        try:
            await turn(number)
        except (DualplaneError, TimeoutError, httpx.HTTPError, WebSocketException) as error:
            accounts.errors[message := f"{type(error).__name__}: {error}"] += 1
            say(message)
        await wait_for_any(ending, timeout_s=max(due_s - time.monotonic(), 0))
        if ending.is_set():
            return


async def read(results: AsyncIterator[Result], accounts: Accounts) -> None:
    async for result in results:
        accounts.note_result(result)


async def watch_memory(local: LocalCluster, seconds: float) -> dict[str, object]:
    ours = {name: child.pid for name, child in local.services.items()}
    theirs = {broker.name: broker.pid for broker in (local.brokers.nats, local.brokers.rabbitmq)}
    services, brokers, everyone = MemorySampler(ours), MemorySampler(theirs), family([os.getpid()])
    started_s, cpu_before_s, say_at_s = time.monotonic(), cpu_s(everyone), 0.0
    while (at_s := time.monotonic() - started_s) < seconds:
        if ended := [child for child in local.services.values() if child.poll() is not None]:
            raise SystemExit("\n".join([f"{ended[0].name} has ended:", *ended[0].last_log_lines(20)]))
        for sampler in (services, brokers):
            await asyncio.to_thread(sampler.sample, at_s)
        if at_s >= say_at_s:
            say(f"{at_s:.0f} s, MiB: " + ", ".join(f"{name} {services.samples[name][-1].mib:.1f}" for name in ours))
            say_at_s += _SAY_S
        await asyncio.sleep(_WEIGH_S)
    warm_up_s = seconds * WARM_UP_SHARE
    processes = growths(services.samples, warm_up_s, seconds)
    return {
        "memory_growth": max(each["growth"] for each in processes.values()),
        "seconds": seconds,
        "warm_up_s": warm_up_s,
        "cores_used": round((cpu_s(everyone) - cpu_before_s) / seconds, 2),
        "processes": processes,
        "brokers": growths(brokers.samples, warm_up_s, seconds),
    }


async def soak(local: LocalCluster, camera: HttpCamera, seconds: float) -> dict[str, object]:
    images, accounts, ending = site.pictures(), Accounts(), asyncio.Event()
    camera.picture, camera_url = lambda number: images[number // 3 % len(images)], camera.url("stream")
    gateway = local.gateway()
    async with contextlib.aclosing(Cluster(gateway)) as cluster, receiving() as webhook:
        users = Users(cluster, gateway, images, accounts)
        periods_s: list[tuple[Turn, float]] = [
            *((partial(users.push, name, ending), 1) for name in site.PUSHED),
            *[(users.visit, 1)] * 3,
            (users.run_job, 15),
            (users.drain, 45),
            (users.subscribe, 5),
            (users.use_http, 5),
            (partial(use_dashboard, gateway, camera_url, accounts.counts), 1),
        ]
        await site.bare_site(local.folder).apply(gateway)
        async with cluster.subscribe("*", durable="accounts") as results, asyncio.TaskGroup() as tasks:
            reading = tasks.create_task(read(results, accounts))
            await site.whole_site(local.folder, camera_url, webhook.url).apply(gateway)
            turns = [tasks.create_task(repeat(turn, period_s, ending, accounts)) for turn, period_s in periods_s]
            memory = await watch_memory(local, seconds)
            ending.set()
            await asyncio.gather(*turns)
            await wait_until(lambda: accounts.history.accepted <= accounts.answered, PATIENCE_S, poll_s=0.5)
            reading.cancel()
    accounts.counts["webhooks"] = len(webhook.requests)
    return accounts.figures() | memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--minutes", type=float, default=15, help="the first fifth is the warm-up")
    options = parser.parse_args()
    if not options.minutes >= 1:
        parser.error("--minutes must be at least 1, or there are too few samples of the memory")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # So that it cleans up.
    with (
        tempfile.TemporaryDirectory(prefix="dualplane-soak-") as folder,
        HttpCamera() as camera,
        # A service that was restarted would have lost what it had leaked.
        LocalCluster(Path(folder), workers=len(WORKERS), disposable=True).running(restart=False) as local,
    ):
        figures = asyncio.run(soak(local, camera, options.minutes * 60))
    print(json.dumps(figures, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
