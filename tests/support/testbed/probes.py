"""How the management network treats commands and heartbeats. As a program, the prober."""

import asyncio
import contextlib
import math
import os
import random
import sys
import time
from collections.abc import AsyncIterator

import uvloop

from dualplane.policy.cluster.membership import Membership
from dualplane.runtime.control.nats.plane import NatsControlPlane
from dualplane.runtime.control.plane import HEARTBEATS
from dualplane.schemas.codec import decode
from dualplane.schemas.control.heartbeat import Heartbeat
from tests.support.testbed.cluster import Testbed
from tests.support.testbed.network import Host

_PROBES_PER_S = 200


class Prober:
    """Sends itself messages through NATS, from a process of its own, so that the caller's work delays none."""

    def __init__(self, testbed: Testbed, host: Host) -> None:
        argv = [sys.executable, "-m", __name__]
        self._child = testbed.spawn(host, f"prober-{host.name}", argv, PYTHONPATH=os.pathsep.join(sys.path))

    def round_trips_ms(self, since_s: float, until_s: float) -> list[float]:
        """Of the messages sent in that time. One that is not back yet counts with its age."""
        back_s: dict[float, float] = {}
        for line in self._child.log.read_text().split("\n")[:-1]:
            if line.startswith("probe "):
                _, sent_s, seen_s = line.split()
                back_s[float(sent_s)] = float(seen_s)
        now_s = time.monotonic()
        return [(min(seen, now_s) - sent) * 1000 for sent, seen in back_s.items() if since_s <= sent < until_s]


class Deaths:
    """Judges the workers by the scheduler's own rule, on the heartbeats that it gets."""

    def __init__(self) -> None:
        self.count = 0
        self._membership = Membership("scheduler", "scheduler")
        self._dead: set[str] = set()

    @contextlib.asynccontextmanager
    async def watching(self, nats_url: str) -> AsyncIterator["Deaths"]:
        control = NatsControlPlane(nats_url)
        await control.connect()
        try:
            await control.subscribe(HEARTBEATS, self._hear)
            yield self
        finally:
            await control.close()

    def _hear(self, data: bytes) -> None:
        self._membership.hear(decode(data, Heartbeat), time.monotonic())
        workers = [member.name for member in self._membership.members() if member.heartbeat.role == "worker"]
        dead = {name for name in workers if self._membership.is_dead("worker", name)}
        self.count += len(dead - self._dead)
        self._dead = dead


async def _probe() -> None:
    """At random times and without waiting for answers, or a stall would be sampled only once."""
    subject, chance = ("probes", os.environ["DUALPLANE_NAME"]), random.Random(0)
    control = NatsControlPlane(os.environ["DUALPLANE_NATS_URL"])
    await control.connect()
    await control.subscribe(subject, lambda sent_s: print("probe", sent_s.decode(), time.monotonic(), flush=True))
    while True:
        await asyncio.sleep(chance.expovariate(_PROBES_PER_S))
        sent_s = time.monotonic()
        print("probe", sent_s, math.inf, flush=True)
        await control.publish(subject, str(sent_s).encode())


if __name__ == "__main__":
    uvloop.run(_probe())
