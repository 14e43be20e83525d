"""What tenants do to one another. `owner` and `other` are each guaranteed half of the pool."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.sharing.teams import DEADLINES_S, Frame, Team
from dualplane.client import Cluster
from tests.support.samples.worst_images import worst_images

SHARE = 0.5
WEIGHTS = {"light": 1, "middle": 2, "heavy": 3}
TENANTS = {tenant: {"guaranteed": SHARE} for tenant in ("owner", "other")}
TENANTS |= {tenant: {"weight": weight} for tenant, weight in WEIGHTS.items()}

_DECLARED = 0.8
"""Of a share. Up to 0.9 is admitted, by a measurement that is not quite the one made here."""
_BORROWED = 0.7
_FLOOD = 10
_WORST_IMAGES_FPS = 4
"""Of each camera. Any one of them asks for more than a whole worker."""
_EXCESS = 1.5
_CAMERAS = 4
_SETTLE_S = 5.0
_DEVICE_SECONDS = "dualplane_tenant_device_seconds"


@dataclass
class Trials:
    cluster: Cluster
    unthrottled: Cluster
    """The same one, through a client that ignores backpressure."""
    seconds: float
    most_fps: float
    capacity_fps: float = 0.0

    async def measure_capacity(self) -> float:
        """What one tenant gets of the pool when it is alone, and always has lossless frames waiting."""
        team = Team(self.cluster, "default", _EXCESS * self.capacity_fps or self.most_fps)
        async with team.sending(_CAMERAS, delivery="lossless"):
            self.capacity_fps = team.served_fps(*await _window(1, self.seconds / 2))
        return self.capacity_fps

    async def flood(self, *, obeys: bool) -> dict[str, float]:
        flooder = Team(self.cluster if obeys else self.unthrottled, "other", _FLOOD * SHARE * self.capacity_fps)
        return await self._beside(flooder, _CAMERAS, self._declared_fps / 2)

    async def worst_images(self) -> dict[str, float]:
        """The neighbour has a camera for each kind of image, and never slows down."""
        images = list((await asyncio.to_thread(worst_images)).values())
        neighbour = Team(self.unthrottled, "other", _WORST_IMAGES_FPS * len(images), images=images)
        return await self._beside(neighbour, len(images), 0.0)

    async def _beside(self, neighbour: Team, cameras: int, declared_fps: float) -> dict[str, float]:
        victim, (_, before_s, _) = self._owner(), await self._device_seconds("other")
        async with victim.sending(_CAMERAS, self._declared_fps), neighbour.sending(cameras, declared_fps):
            window = await _window(0, self.seconds)  # With no time to settle: the neighbour's start counts too.
            await asyncio.sleep(max(DEADLINES_S))
            workers, after_s, until_s = await self._device_seconds("other")
        return {
            "victim_on_time": _on_time(victim.due(*window)),
            "victim_frames": len(victim.due(*window)),
            "victim_misses": sum(not frame.is_on_time for frame in victim.due(*window)),
            "pool_used": (victim.served_fps(*window) + neighbour.served_fps(*window)) / self.capacity_fps,
            "neighbour_charged": (after_s - before_s) / (until_s - window[0]) / workers,
        }

    async def lend_and_reclaim(self, delivery: str) -> dict[str, float]:
        """The borrower has declared most of the pool, and sends more than all. The owner's streams are new."""
        borrower, owner = Team(self.cluster, "other", _EXCESS * self.capacity_fps), self._owner()
        async with borrower.sending(_CAMERAS, _BORROWED * self.capacity_fps, delivery=delivery):
            await asyncio.sleep(_SETTLE_S)
            workers, before_s, since_s = await self._device_seconds("other")
            await asyncio.sleep(self.seconds)
            _, after_s, until_s = await self._device_seconds("other")
            held = (after_s - before_s) / (until_s - since_s) / workers
            served_fps = borrower.served_fps(since_s, until_s)
            asked_s = time.monotonic()
            async with owner.sending(_CAMERAS, self._declared_fps):
                frames = owner.due(asked_s, (await _window(0, self.seconds / 2))[1])
                await asyncio.sleep(max(DEADLINES_S))
        last_miss_s = max((frame.due_s for frame in frames if not frame.is_on_time), default=asked_s)
        answers_s = [frame.answered_s for frame in frames if frame.due_s > last_miss_s]
        around_fps = (self.capacity_fps + await self.measure_capacity()) / 2  # A machine's speed drifts.
        return {
            "idle_share_used": (held - SHARE) / (1 - SHARE),
            "idle_share_used_by_frames": (served_fps / around_fps - SHARE) / (1 - SHARE),
            "reclaim_s": min(answers_s, default=time.monotonic()) - asked_s,
        }

    async def fairness(self) -> dict[str, float]:
        """Each asks for the whole pool, and the least weight has the most cameras."""
        async with contextlib.AsyncExitStack() as stack:
            teams = {tenant: Team(self.cluster, tenant, self.capacity_fps) for tenant in WEIGHTS}
            for tenant, team in teams.items():
                await stack.enter_async_context(team.sending(2 * (4 - WEIGHTS[tenant])))
            window = await _window(_SETTLE_S, self.seconds)
        shares = [team.served_fps(*window) / WEIGHTS[tenant] for tenant, team in teams.items()]
        return {"fairness": jain_index(shares)}

    async def _device_seconds(self, tenant: str) -> tuple[int, float, float]:
        """How many workers there are, what they have spent on its frames, and when."""
        workers, spent_s = (await self.cluster.status()).workers, 0.0
        async with httpx.AsyncClient(trust_env=False) as http:
            for worker in workers:
                families = text_string_to_metric_families((await http.get(worker.metrics_url or "")).text)
                samples = (each for family in families if family.name == _DEVICE_SECONDS for each in family.samples)
                spent_s += sum(sample.value for sample in samples if sample.labels["tenant"] == tenant)
        return len(workers), spent_s, time.monotonic()

    @property
    def _declared_fps(self) -> float:
        return _DECLARED * SHARE * self.capacity_fps

    def _owner(self) -> Team:
        return Team(self.cluster, "owner", self._declared_fps)


def jain_index(shares: Sequence[float]) -> float:
    return sum(shares) ** 2 / (len(shares) * sum(share**2 for share in shares))


def _on_time(frames: Sequence[Frame]) -> float:
    return statistics.fmean(frame.is_on_time for frame in frames)


async def _window(settle_s: float, seconds: float) -> tuple[float, float]:
    since_s = time.monotonic() + settle_s
    await asyncio.sleep(settle_s + seconds)
    return since_s, since_s + seconds
