"""What tenants do to one another. `owner` and `other` are each guaranteed half of the pool."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.sharing.teams import DEADLINES_S, Frame, Team
from dualplane.client import Cluster

SHARE = 0.5
WEIGHTS = {"light": 1, "middle": 2, "heavy": 3}
TENANTS = {tenant: {"guaranteed": SHARE} for tenant in ("owner", "other")}
TENANTS |= {tenant: {"weight": weight} for tenant, weight in WEIGHTS.items()}

_DECLARED = 0.8
"""Of a share. Up to 0.9 is admitted, by a measurement that is not quite the one made here."""
_FLOOD = 10
_CAMERAS = 4
_SETTLE_S = 5.0


@dataclass
class Trials:
    cluster: Cluster
    seconds: float
    most_fps: float
    capacity_fps: float = 0.0

    async def measure_capacity(self) -> float:
        """What one tenant gets of the pool when it is alone, and always has lossless frames waiting."""
        async with Team(self.cluster, "default", self.most_fps).filming(_CAMERAS, delivery="lossless") as team:
            self.capacity_fps = team.served_fps(*await _window(1, self.seconds / 4))
        return self.capacity_fps

    async def flood(self, *, obeys: bool) -> dict[str, float]:
        victim, flooder = self._owner(), Team(self.cluster, "other", _FLOOD * SHARE * self.capacity_fps, obeys=obeys)
        async with victim.filming(_CAMERAS, self._declared_fps), flooder.filming(_CAMERAS, self._declared_fps / 2):
            window = await _window(0, self.seconds)  # With no time to settle: the flood's start counts too.
            await asyncio.sleep(max(DEADLINES_S))
        return {
            "victim_on_time": _on_time(victim.due(*window)),
            "victim_frames": len(victim.due(*window)),
            "victim_misses": sum(not frame.is_on_time for frame in victim.due(*window)),
            "pool_used": (victim.served_fps(*window) + flooder.served_fps(*window)) / self.capacity_fps,
        }

    async def lend_and_reclaim(self, delivery: str) -> dict[str, float]:
        """The borrower has declared most of the pool, and sends more than all. The owner's streams are new."""
        borrower, owner = Team(self.cluster, "other", 1.5 * self.capacity_fps), self._owner()
        async with borrower.filming(_CAMERAS, _DECLARED * self.capacity_fps, delivery=delivery):
            served_fps = borrower.served_fps(*await _window(_SETTLE_S, self.seconds))
            asked_s = time.monotonic()
            async with owner.filming(_CAMERAS, self._declared_fps):
                frames = owner.due(asked_s, (await _window(0, self.seconds / 2))[1])
                await asyncio.sleep(max(DEADLINES_S))
        last_miss_s = max((frame.due_s for frame in frames if not frame.is_on_time), default=asked_s)
        answers_s = [frame.answered_s for frame in frames if frame.due_s > last_miss_s]
        return {
            "idle_share_used": (served_fps / self.capacity_fps - SHARE) / (1 - SHARE),
            "reclaim_s": min(answers_s, default=time.monotonic()) - asked_s,
        }

    async def fairness(self) -> dict[str, float]:
        """Each asks for the whole pool, and the least weight has the most cameras."""
        async with contextlib.AsyncExitStack() as stack:
            teams = {tenant: Team(self.cluster, tenant, self.capacity_fps) for tenant in WEIGHTS}
            for tenant, team in teams.items():
                await stack.enter_async_context(team.filming(2 * (4 - WEIGHTS[tenant])))
            window = await _window(_SETTLE_S, self.seconds)
        shares = [team.served_fps(*window) / WEIGHTS[tenant] for tenant, team in teams.items()]
        return {"fairness": jain_index(shares)}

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
