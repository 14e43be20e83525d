"""What programs and operators do to a cluster, one turn at a time."""

import asyncio
import contextlib
import itertools
import json
import time
from collections.abc import Iterable, Sequence

from websockets.asyncio.client import connect

from benchmarks.soaking.accounts import Accounts
from benchmarks.soaking.site import FPS, MODEL, TENANTS
from dualplane.client import Cluster, Stream
from dualplane.client.gateway import GatewayClient, route
from dualplane.media.files.reader import demo_clip, read_frames
from dualplane.runtime.service.timing import wait_until
from dualplane.schemas.api.bodies import Accepted, Drain
from dualplane.simulator.cluster.checker import FrameId
from tests.support.clusters.traffic import PATIENCE_S

WORKERS = ("worker-1", "worker-2")

_VISIT_FRAMES = 10 * FPS
_JOB_FPS = 5


class Users:
    def __init__(self, cluster: Cluster, gateway: GatewayClient, images: Sequence[bytes], accounts: Accounts) -> None:
        self._cluster = cluster
        self._gateway = gateway
        self._images = images
        self._accounts = accounts
        self._tickets = itertools.count()
        self._visitors = itertools.count()
        self._job_frames = sum(1 for _ in read_frames(demo_clip(), _JOB_FPS))

    async def push(self, name: str, ending: asyncio.Event, _turn: int) -> None:
        """One run of a stream in the site file."""
        async with self._cluster.publish(name) as stream:
            await self._send(stream, itertools.takewhile(lambda _: not ending.is_set(), itertools.count()))

    async def visit(self, _turn: int) -> None:
        """A stream under a name that is never used again. Deleting it before it is answered would lose frames."""
        number = next(self._visitors)
        name, delivery = f"{_tenant(number)}/visitor-{number}", "lossless" if number % 2 else "live"
        async with self._cluster.publish(name, model=MODEL, delivery=delivery, fps=FPS, track=True) as stream:
            await self._send(stream, range(_VISIT_FRAMES))
        last = FrameId(name, stream.run, _VISIT_FRAMES - 1)
        await wait_until(lambda: last in self._accounts.answered, PATIENCE_S, poll_s=0.1)
        await self._cluster.delete_stream(name, force=True)
        self._accounts.counts["passing_streams"] += 1

    async def run_job(self, turn: int) -> None:
        jobs = self._cluster.jobs
        job = await jobs.submit_video(demo_clip(), model=MODEL, fps=_JOB_FPS, track=True, tenant=_tenant(turn))
        with contextlib.suppress(TimeoutError):  # Its missing lines then count.
            job = await jobs.wait(job.id, timeout_s=PATIENCE_S)
        log = b"".join([piece async for piece in jobs.logs(job.id)])
        self._accounts.note_job(self._job_frames, [json.loads(line)["seq"] for line in log.splitlines()])
        self._accounts.counts[f"jobs_{job.state}"] += 1

    async def drain(self, turn: int) -> None:
        path = f"workers/{WORKERS[turn % len(WORKERS)]}/drain"
        try:
            async with asyncio.timeout(PATIENCE_S):
                state = await self._gateway.ask(Drain, "PUT", path)
                while state.streams:
                    await asyncio.sleep(0.5)
                    state = await self._gateway.ask(Drain, "GET", path)
        finally:
            await self._gateway.call("DELETE", path)
        self._accounts.counts["drains"] += 1

    async def subscribe(self, turn: int) -> None:
        """Passing and durable in turn."""
        tenant, durable = _tenant(turn), f"reader-{turn}" if turn % 2 else None
        async with self._cluster.subscribe(f"{tenant}/*", durable=durable) as results, asyncio.timeout(PATIENCE_S):
            for _ in range(20):
                await anext(results)
        if durable:
            await self._cluster.delete_subscription(f"{tenant}/{durable}", force=True)
        self._accounts.counts["subscriptions"] += 1

    async def use_http(self, turn: int) -> None:
        """As a program without the SDK: a frame, a single image, and results over a WebSocket."""
        tenant, image, ticket = _tenant(turn), self._images[turn % len(self._images)], next(self._tickets)
        url = f"{self._gateway.url.replace('http', 'ws', 1)}/v1/results?pattern={tenant}/*"
        login = {"Authorization": f"Bearer {self._gateway.token}"}
        async with asyncio.timeout(PATIENCE_S), connect(url, additional_headers=login, proxy=None) as socket:
            query = {"model": MODEL, "delivery": "lossless", "meta": json.dumps({"ticket": ticket})}
            path = route("streams", f"{tenant}/posted", "frames")
            sent = await self._gateway.ask(Accepted, "POST", path, image, query=query)
            self._accounts.note_accepted(FrameId(sent.stream, sent.run, sent.seq), ticket, lossless=True)
            await self._cluster.infer(image, model=MODEL, tenant=tenant)
            await socket.recv()
        self._accounts.counts["http_clients"] += 1

    async def _send(self, stream: Stream, numbers: Iterable[int]) -> None:
        due_s = time.monotonic()
        for number in numbers:
            ticket = next(self._tickets)
            seq = await stream.send(self._images[number % len(self._images)], {"ticket": ticket})
            frame = FrameId(stream.name, stream.run, seq)
            self._accounts.note_accepted(frame, ticket, lossless=stream.delivery == "lossless")
            due_s = max(due_s + 1 / FPS, time.monotonic())
            await asyncio.sleep(due_s - time.monotonic())


def _tenant(number: int) -> str:
    return TENANTS[number % len(TENANTS)]
