"""The rate that each of a worker's streams may have. Pure.

Each tenant has valves of its own, so that its trouble slows nobody else. They find the part of the devices that
`policy.turns` gives it. A link takes no turns, so it is divided here. Video jobs get what their tenant's streams leave.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dualplane.policy.streams.overload import AdaptiveLimit, RateRequest, allowances, within_limits
from dualplane.policy.tenancy.shares import Claim, divide
from dualplane.schemas.control.heartbeat import BACKLOG_FRAMES
from dualplane.schemas.control.messages import BANDWIDTH, COMPUTE, TenantQuota
from dualplane.worker.streams.reorder_buffer import ReorderBuffer
from dualplane.worker.telemetry.stream_stats import QueueDelay

_SMOOTHING = 0.6
_USABLE_LINK = 0.9
_BACKLOG_PRIORITY = -1000
_JOB_PRIORITY = -2000
_NO_TERMS = TenantQuota()

Asks = Mapping[ReorderBuffer, RateRequest]


class Supply(NamedTuple):
    idle: float
    """The share of the devices that was, in the last turn."""
    link_bytes_per_s: float


class Ration(NamedTuple):
    fps: float
    by_limit: bool
    """Its tenant has reached its ceiling or its bandwidth. Otherwise the worker has no more to give."""


class _Valves:
    """One tenant's, for the devices and for the link."""

    def __init__(self) -> None:
        self._valves = (AdaptiveLimit(), AdaptiveLimit())
        self._served = [0.0, 0.0]

    @property
    def limits(self) -> tuple[float, ...]:
        return tuple(valve.limit for valve in self._valves)

    def turn(self, asks: Asks, strains: Mapping[ReorderBuffer, QueueDelay], idle: float, elapsed_s: float) -> None:
        busy = {flow: strain for flow, strain in strains.items() if strain.frames}
        used = (
            sum((each.frames - each.late) * asks[flow].costs[0] for flow, each in busy.items()),
            sum(each.bytes for each in busy.values()),
        )
        self._served = [old + _SMOOTHING * (new / elapsed_s - old) for old, new in zip(self._served, used, strict=True)]
        waits = [(each.for_device / each.frames, each.for_link / each.frames) for each in busy.values()] or [(0.0, 0.0)]
        for resource, its_waits in enumerate(zip(*waits, strict=True)):
            self._valves[resource].turn(
                served=self._served[resource],
                floor=sum(ask.floor_fps * ask.costs[resource] for ask in asks.values()),
                wanted=_wanted(asks, resource),
                wait=statistics.median_low(its_waits),  # One hopeless deadline must not slow the others.
                any_late=any(strain.late for strain in busy.values()),
                idle=(idle, 0.0)[resource],
            )


class RateAllocator:
    def __init__(self) -> None:
        self._valves: dict[str, _Valves] = {}
        self._turned_s = -math.inf

    def tenant_of(self, flow: ReorderBuffer) -> str:
        """Whose quota the stream counts against."""
        return flow.tenant

    def turn(
        self, costs: Mapping[ReorderBuffer, float], terms: Mapping[str, TenantQuota], supply: Supply, now_s: float
    ) -> dict[ReorderBuffer, Ration]:
        """For those that must slow down. A cost is the share of the devices that one frame a second takes."""
        elapsed_s, self._turned_s = now_s - self._turned_s, now_s
        by_tenant = defaultdict[str, dict[ReorderBuffer, RateRequest]](dict)
        for flow, cost in costs.items():
            by_tenant[self.tenant_of(flow)][flow] = _ask(flow, cost)
        terms = {tenant: terms.get(tenant, _NO_TERMS) for tenant in by_tenant}
        self._valves = {tenant: self._valves.get(tenant) or _Valves() for tenant in by_tenant}
        slowed = {tenant: terms[tenant].weight for tenant, each in self._valves.items() if each.limits[0] < math.inf}
        link_parts = _divide_link(by_tenant, terms, supply.link_bytes_per_s)
        rations: dict[ReorderBuffer, Ration] = {}
        for tenant, asks in by_tenant.items():
            live = {flow: ask for flow, ask in asks.items() if flow.spec.delivery == "live"}
            jobs = [flow for flow in asks if flow.is_video_job]
            streams = {flow: ask for flow, ask in asks.items() if not flow.is_video_job}
            idle = supply.idle * slowed[tenant] / sum(slowed.values()) if tenant in slowed else 0.0
            idle += sum(flow.tally.fps * costs[flow] for flow in jobs)
            self._valves[tenant].turn(live, {flow: flow.tally.take_strain() for flow in live}, idle, elapsed_s)
            own, limits = terms[tenant], self._valves[tenant].limits
            link_part = link_parts.get(tenant, math.inf)
            for allowed, by_limit in (
                (within_limits(streams, _ceiling(own)), True),
                (_left_for(jobs, asks, _ceiling(own.with_jobs or own)), True),
                # With the link to itself, a tenant's streams are held back only by their valve.
                (within_limits(streams, (math.inf, link_part)) if len(by_tenant) > 1 else {}, False),
                (_left_for(jobs, asks, (math.inf, min(link_part, limits[1]))), False),
                (allowances(live, limits), False),
            ):
                for flow, fps in allowed.items():
                    if flow not in rations or fps < rations[flow].fps:
                        rations[flow] = Ration(fps, by_limit)
        return rations


def _ceiling(terms: TenantQuota) -> tuple[float, ...]:
    return tuple(terms.ceiling.get(resource, math.inf) for resource in (COMPUTE, BANDWIDTH))


def _left_for(jobs: Sequence[ReorderBuffer], asks: Asks, limits: tuple[float, ...]) -> dict[ReorderBuffer, float]:
    allowed = within_limits(asks, limits) if jobs else {}
    return {flow: allowed[flow] for flow in jobs if flow in allowed}


def _ask(flow: ReorderBuffer, cost: float) -> RateRequest:
    ask = _as_stream(flow, cost)
    return ask._replace(priority=_JOB_PRIORITY, min_fps=0.0) if flow.is_video_job else ask


def _as_stream(flow: ReorderBuffer, cost: float) -> RateRequest:
    spec, tally, costs = flow.spec, flow.tally, (cost, flow.tally.frame_bytes)
    if spec.delivery == "live" or not flow.held:
        return RateRequest(spec.priority, spec.min_fps, tally.fps, costs)
    if flow.held < BACKLOG_FRAMES:  # They must have their turn, even if no more arrive.
        return RateRequest(spec.priority, spec.min_fps, max(tally.fps, spec.min_fps), costs)
    # It would take the whole worker, so beyond its declared rate it gets what its tenant's others leave.
    return RateRequest(_BACKLOG_PRIORITY, spec.declared_fps or spec.min_fps, 1 / cost, costs)


def _wanted(asks: Asks, resource: int) -> float:
    return sum(ask.fps * ask.costs[resource] for ask in asks.values())


def _divide_link(
    by_tenant: Mapping[str, Asks], terms: Mapping[str, TenantQuota], bytes_per_s: float
) -> dict[str, float]:
    """The bytes a second of those that must do with less than they want."""
    if bytes_per_s == math.inf:
        return {}
    claims = {}
    for tenant, own in terms.items():
        both = (own, own.with_jobs or own)
        claims[tenant] = Claim(
            {BANDWIDTH: _wanted(by_tenant[tenant], 1)},
            max(each.weight for each in both),
            {BANDWIDTH: max(each.assured(BANDWIDTH) for each in both)},
            max(both, key=lambda each: each.ceiling.get(BANDWIDTH, math.inf)).ceiling,
        )
    parts = divide(claims, {BANDWIDTH: _USABLE_LINK * bytes_per_s})
    return {tenant: part * claims[tenant].wants[BANDWIDTH] for tenant, part in parts.items() if part < 1}
