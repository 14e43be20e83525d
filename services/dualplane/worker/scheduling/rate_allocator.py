"""The rate that each of a worker's streams may have. Pure.

Each tenant has adaptive limits of its own, so that its trouble slows nobody else. They find the part of the devices
that the fair queue gives it. The link has no such queue, so it is divided here. Video jobs get what streams leave.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dualplane.policy.batching.fair_queue import rest_per_weight
from dualplane.policy.streams.overload import AdaptiveLimit, RateRequest, allowances, within_limits
from dualplane.policy.tenancy.shares import Claim, divide
from dualplane.schemas.control.heartbeat import BACKLOG_FRAMES
from dualplane.schemas.control.messages import BANDWIDTH, COMPUTE, TenantQuota
from dualplane.worker.streams.active_stream import ActiveStream

_SMOOTHING = 0.6
_USABLE_LINK = 0.9
_BACKLOG_PRIORITY = -1000
_JOB_PRIORITY = -2000
_NO_QUOTA = TenantQuota()

Requests = Mapping[ActiveStream, RateRequest]


class Headroom(NamedTuple):
    """What the worker has to give."""

    idle: float
    """The share of the devices that was idle in the last period."""
    link_bytes_per_s: float


class RateLimit(NamedTuple):
    """The rate that one stream is held to."""

    fps: float
    by_limit: bool
    """Its tenant has reached its ceiling or its bandwidth. Otherwise the worker has no more to give."""


class _TenantLimits:
    """One tenant's, for the devices and for the link."""

    def __init__(self) -> None:
        self._limits = (AdaptiveLimit(), AdaptiveLimit())
        self._served = [0.0, 0.0]

    @property
    def values(self) -> tuple[float, ...]:
        return tuple(each.limit for each in self._limits)

    @property
    def served_compute(self) -> float:
        return self._served[0]

    def update(self, requests: Requests, idle: float, elapsed_s: float) -> None:
        busy = {stream: delay for stream in requests if (delay := stream.stats.take_queue_delay()).frames}
        used = (
            sum((each.frames - each.late) * requests[stream].costs[0] for stream, each in busy.items()),
            sum(each.bytes for each in busy.values()),
        )
        self._served = [old + _SMOOTHING * (new / elapsed_s - old) for old, new in zip(self._served, used, strict=True)]
        waits = [(each.for_device / each.frames, each.for_link / each.frames) for each in busy.values()] or [(0.0, 0.0)]
        for resource, its_waits in enumerate(zip(*waits, strict=True)):
            self._limits[resource].update(
                served=self._served[resource],
                floor=sum(request.floor_fps * request.costs[resource] for request in requests.values()),
                wanted=_wanted(requests, resource),
                wait=statistics.median_low(its_waits),  # One hopeless deadline must not slow the others.
                any_late=any(delay.late for delay in busy.values()),
                idle=(idle, 0.0)[resource],
            )


class RateAllocator:
    """Decides which streams must slow down, and to what rate."""

    def __init__(self) -> None:
        self._limits: dict[str, _TenantLimits] = {}
        self._allocated_s = -math.inf

    def tenant_of(self, stream: ActiveStream) -> str:
        """Whose quota the stream counts against."""
        return stream.tenant

    def allocate(
        self, costs: Mapping[ActiveStream, float], quotas: Mapping[str, TenantQuota], headroom: Headroom, now_s: float
    ) -> dict[ActiveStream, RateLimit]:
        """For those that must slow down. A cost is the share of the devices that one frame a second takes."""
        elapsed_s, self._allocated_s = now_s - self._allocated_s, now_s
        by_tenant = defaultdict[str, dict[ActiveStream, RateRequest]](dict)
        for stream, cost in costs.items():
            by_tenant[self.tenant_of(stream)][stream] = _request(stream, cost)
        quotas = {tenant: quotas.get(tenant, _NO_QUOTA) for tenant in by_tenant}
        self._limits = {tenant: self._limits.get(tenant) or _TenantLimits() for tenant in by_tenant}
        slowed = {tenant: quotas[tenant].weight for tenant, each in self._limits.items() if each.values[0] < math.inf}
        link_parts = _divide_link(by_tenant, quotas, headroom.link_bytes_per_s)
        wanted, rest = sum(_wanted(requests, 0) for requests in by_tenant.values()), rest_per_weight(quotas)
        rates: dict[ActiveStream, RateLimit] = {}
        for tenant, requests in by_tenant.items():
            live = {stream: request for stream, request in requests.items() if stream.spec.delivery == "live"}
            jobs = [stream for stream in requests if stream.is_video_job]
            streams = {stream: request for stream, request in requests.items() if not stream.is_video_job}
            idle = headroom.idle * slowed[tenant] / sum(slowed.values()) if tenant in slowed else 0.0
            idle += sum(stream.stats.fps * costs[stream] for stream in jobs)
            own, by_others = quotas[tenant], wanted - _wanted(requests, 0)
            lossless = _wanted({stream: each for stream, each in streams.items() if stream not in live}, 0)
            # What others use of its share is as good as idle, since the fair queue gives that back at once.
            lent = min(
                own.assured(COMPUTE) + rest * own.weight - self._limits[tenant].served_compute - lossless, by_others
            )
            self._limits[tenant].update(live, max(idle, lent), elapsed_s)
            limits = self._limits[tenant].values
            link_part = link_parts.get(tenant, math.inf)
            for allowed, by_limit in (
                (within_limits(streams, _ceiling(own)), True),
                (_left_for(jobs, requests, _ceiling(own.with_jobs or own)), True),
                # With the link to itself, a tenant's streams are held back only by their adaptive limit.
                (within_limits(streams, (math.inf, link_part)) if len(by_tenant) > 1 else {}, False),
                (_left_for(jobs, requests, (math.inf, min(link_part, limits[1]))), False),
                (allowances(live, limits), False),
            ):
                for stream, fps in allowed.items():
                    if stream not in rates or fps < rates[stream].fps:
                        rates[stream] = RateLimit(fps, by_limit)
        return rates


def _ceiling(quota: TenantQuota) -> tuple[float, ...]:
    return tuple(quota.ceiling.get(resource, math.inf) for resource in (COMPUTE, BANDWIDTH))


def _left_for(jobs: Sequence[ActiveStream], requests: Requests, limits: tuple[float, ...]) -> dict[ActiveStream, float]:
    allowed = within_limits(requests, limits) if jobs else {}
    return {stream: allowed[stream] for stream in jobs if stream in allowed}


def _request(stream: ActiveStream, cost: float) -> RateRequest:
    spec, stats, costs = stream.spec, stream.stats, (cost, stream.stats.frame_bytes)
    if spec.delivery == "live" or not stream.held:
        request = RateRequest(spec.priority, spec.min_fps, stats.fps, costs)
    elif stream.held < BACKLOG_FRAMES:  # They must have their turn, even if no more arrive.
        request = RateRequest(spec.priority, spec.min_fps, max(stats.fps, spec.min_fps), costs)
    else:  # It would take the whole worker, so beyond its declared rate it gets what its tenant's others leave.
        request = RateRequest(_BACKLOG_PRIORITY, spec.declared_fps or spec.min_fps, 1 / cost, costs)
    return request._replace(priority=_JOB_PRIORITY, min_fps=0.0) if stream.is_video_job else request


def _wanted(requests: Requests, resource: int) -> float:
    return sum(request.fps * request.costs[resource] for request in requests.values())


def _divide_link(
    by_tenant: Mapping[str, Requests], quotas: Mapping[str, TenantQuota], bytes_per_s: float
) -> dict[str, float]:
    """The bytes a second of those that must do with less than they want."""
    if bytes_per_s == math.inf:
        return {}
    claims = {}
    for tenant, own in quotas.items():
        both = (own, own.with_jobs or own)
        claims[tenant] = Claim(
            {BANDWIDTH: _wanted(by_tenant[tenant], 1)},
            max(each.weight for each in both),
            {BANDWIDTH: max(each.assured(BANDWIDTH) for each in both)},
            max(both, key=lambda each: each.ceiling.get(BANDWIDTH, math.inf)).ceiling,
        )
    parts = divide(claims, {BANDWIDTH: _USABLE_LINK * bytes_per_s})
    return {tenant: part * claims[tenant].wants[BANDWIDTH] for tenant, part in parts.items() if part < 1}
