"""What tenants do to one another. `owner` and `other` are each guaranteed half of the pool."""

import asyncio
import contextlib
import math
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.sharing.arms import PARTITION, WORKERS_FPS
from benchmarks.sharing.teams import DEADLINES_S, IMAGE, Frame, Team
from dualplane.client import Cluster
from dualplane.schemas.site.spec import Delivery
from tests.support.samples.worst_images import worst_images

SHARE = 0.5
POOL_FPS = sum(WORKERS_FPS.values())
WEIGHTS = {"light": 1, "middle": 2, "heavy": 3}
TENANTS = {tenant: {"guaranteed": SHARE} for tenant in PARTITION}
TENANTS |= {tenant: {"weight": weight} for tenant, weight in WEIGHTS.items()}

_OWNER_FPS = 0.8 * SHARE * POOL_FPS
_BORROWED_FPS, _BORROWERS_CAMERAS = 0.6 * POOL_FPS, 8
"""Beyond its guarantee, it is admitted only if each camera finds a worker with room for the whole of it."""
_FLOOD_FPS = 10 * SHARE * POOL_FPS
_EXCESS_FPS = 1.5 * POOL_FPS
_WORST_IMAGES_FPS = 4
"""Of each camera. Any one of them asks for more than a whole worker."""
_BUSY, _QUIET = (0.7, 0.9), (0.05, 0.15)
"""The parts of the pool between which a tenant's load is drawn."""
_SETTLE_S = 3.0
_DEVICE_SECONDS = "dualplane_tenant_device_seconds"

Figures = dict[str, float]
Window = tuple[float, float]


@dataclass
class Trials:
    """One trial's cluster and seed."""

    cluster: Cluster
    unthrottled: Cluster
    """The same one, through a client that ignores backpressure."""
    seconds: float
    rng: random.Random
    is_partitioned: bool

    async def flood(self, *, obeys: bool) -> Figures:
        flooder = Team(self.cluster if obeys else self.unthrottled, "other", _FLOOD_FPS, self.rng)
        return await self._beside(flooder, _OWNER_FPS / 2)

    async def worst_images(self) -> Figures:
        """The neighbour has a camera for each kind of image, and never slows down."""
        images = list(worst_images().values())
        return await self._beside(Team(self.unthrottled, "other", _WORST_IMAGES_FPS * len(images), self.rng, images), 0)

    async def _beside(self, neighbour: Team, declared_fps: float) -> Figures:
        victim = self._team("owner", _OWNER_FPS)
        async with victim.sending(_OWNER_FPS), neighbour.sending(declared_fps):
            window = await _window(self.seconds)  # With no time to settle: the neighbour's start counts too.
            await asyncio.sleep(max(DEADLINES_S))
        return {
            "victim_on_time": statistics.fmean(frame.is_on_time for frame in victim.due(*window)),
            "victim_frames": len(victim.due(*window)),
            "victim_misses": sum(not frame.is_on_time for frame in victim.due(*window)),
            "pool_used": (victim.served_fps(*window) + neighbour.served_fps(*window)) / POOL_FPS,
        }

    async def lend_and_reclaim(self, delivery: Delivery) -> Figures:
        """The borrower has declared most of the pool, and sends more than all. The owner's streams are new."""
        borrower = Team(self.cluster, "other", _EXCESS_FPS, self.rng, [IMAGE] * _BORROWERS_CAMERAS)
        owner = self._team("owner", _OWNER_FPS)
        async with borrower.sending(_BORROWED_FPS, delivery):
            await asyncio.sleep(_SETTLE_S)
            before = await self._frames_worth("other")
            lent = await _window(0.3 * self.seconds + self.rng.random())
            held = (await self._frames_worth("other") - before) / (time.monotonic() - lent[0]) / POOL_FPS
            asked_s = time.monotonic()
            async with owner.sending(_OWNER_FPS):
                window = await _window(1.2 * self.seconds)
                await asyncio.sleep(max(DEADLINES_S))
        return {
            "idle_share_used": (held - SHARE) / (1 - SHARE),
            "idle_share_used_by_frames": (borrower.served_fps(*lent) / POOL_FPS - SHARE) / (1 - SHARE),
            "reclaim_s": on_time_from_s(owner.due(asked_s, window[1]), time.monotonic()) - asked_s,
            "borrower_keeps": borrower.served_fps(statistics.fmean(window), window[1]) / POOL_FPS,
        }

    async def fairness(self) -> Figures:
        """Each asks for the whole pool, and the least weight has the most cameras."""
        cameras = {tenant: [IMAGE] * 3 * (4 - weight) for tenant, weight in WEIGHTS.items()}
        teams = {tenant: Team(self.cluster, tenant, POOL_FPS, self.rng, own) for tenant, own in cameras.items()}
        async with contextlib.AsyncExitStack() as stack:
            for team in teams.values():
                await stack.enter_async_context(team.sending())
            await asyncio.sleep(_SETTLE_S)
            window = await _window(0.6 * self.seconds)
        return {"fairness": jain_index([team.served_fps(*window) / WEIGHTS[tenant] for tenant, team in teams.items()])}

    async def busy_hours(self) -> Figures:
        """One tenant is busy while the other is quiet, then the other way round, and last both are busy."""
        tenants, draw = self.rng.sample(sorted(PARTITION), 2), self.rng.uniform
        hours = [(draw(*_BUSY), draw(*_QUIET)), (draw(*_QUIET), draw(*_BUSY)), (draw(*_BUSY), draw(*_BUSY))]
        teams = [self._team(tenant, part * POOL_FPS) for tenant, part in zip(tenants, hours[0], strict=True)]
        windows = []
        async with teams[0].sending(), teams[1].sending():
            for parts, length in zip(hours, (1.5, 1.5, 0.6), strict=True):
                teams[0].fps, teams[1].fps = (part * POOL_FPS for part in parts)
                windows.append(await _window(length * self.seconds))
            await asyncio.sleep(max(DEADLINES_S))
        for tenant, team in zip(tenants, teams, strict=True):
            if self.is_partitioned and not team.workers <= set(PARTITION[tenant]):
                raise RuntimeError(f"the partition did not hold: {tenant} ran on {team.workers}")
        apart = [frame for window in windows[:2] for team in teams for frame in team.due(*window)]
        most_apart = (
            min(len(team.due(since_s, until_s)), SHARE * POOL_FPS * (until_s - since_s))
            for since_s, until_s in windows[:2]
            for team in teams
        )
        return {
            "frames_due": len(apart),
            "frames_answered": _answered(apart),
            "frames_on_time": sum(frame.is_on_time for frame in apart),
            "frames_a_partition_could_answer": sum(most_apart),
            "frames_answered_both_busy": _answered([frame for team in teams for frame in team.due(*windows[2])]),
        }

    async def _frames_worth(self, tenant: str) -> float:
        """The device time that it has had, in frames that the workers could do in that time."""
        frames = 0.0
        async with httpx.AsyncClient(trust_env=False) as http:
            for worker in (await self.cluster.status()).workers:
                families = text_string_to_metric_families((await http.get(worker.metrics_url or "")).text)
                samples = (each for family in families if family.name == _DEVICE_SECONDS for each in family.samples)
                frames += WORKERS_FPS[worker.name] * sum(s.value for s in samples if s.labels["tenant"] == tenant)
        return frames

    def _team(self, tenant: str, fps: float) -> Team:
        return Team(self.cluster, tenant, fps, self.rng)


class Trial(NamedTuple):
    run: Callable[[Trials], Awaitable[Figures]]
    if_refused: Figures
    """A refused trial is not taken again. It counts as the worst that could have happened."""


_VICTIM_LOST, _NEVER_BACK = {"victim_on_time": 0.0}, {"idle_share_used": 0.0, "reclaim_s": 999.0}
NEIGHBOURS = {
    "slows_down": Trial(partial(Trials.flood, obeys=True), _VICTIM_LOST),
    "never_slows": Trial(partial(Trials.flood, obeys=False), _VICTIM_LOST),
    "worst_images": Trial(Trials.worst_images, _VICTIM_LOST),
}
BORROWERS = {
    "live": Trial(partial(Trials.lend_and_reclaim, delivery="live"), _NEVER_BACK),
    "lossless": Trial(partial(Trials.lend_and_reclaim, delivery="lossless"), _NEVER_BACK),
}
_NO_FRAMES = {"frames_answered": 0.0, "frames_on_time": 0.0, "frames_answered_both_busy": 0.0}
TRIALS = {
    "weights": Trial(Trials.fairness, {"fairness": 0.0}),
    **NEIGHBOURS,
    **BORROWERS,
    "busy_hours": Trial(Trials.busy_hours, _NO_FRAMES | {"frames_a_partition_could_answer": 1.0}),
}


def on_time_from_s(frames: Sequence[Frame], never_s: float) -> float:
    """When the first answer came after which no deadline was missed."""
    last_miss_s = max((frame.due_s for frame in frames if not frame.is_on_time), default=-math.inf)
    return min((frame.answered_s for frame in frames if frame.due_s > last_miss_s), default=never_s)


def jain_index(shares: Sequence[float]) -> float:
    return sum(shares) ** 2 / (len(shares) * sum(share**2 for share in shares))


def _answered(frames: Sequence[Frame]) -> int:
    return sum(frame.answered_s < math.inf for frame in frames)


async def _window(seconds: float) -> Window:
    since_s = time.monotonic()
    await asyncio.sleep(seconds)
    return since_s, since_s + seconds
