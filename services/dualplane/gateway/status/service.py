"""Answers the requests that change nothing: the status, explanations, subscriptions and checkups."""

import asyncio
import contextlib
import secrets
from dataclasses import dataclass
from typing import Any, TypeVar

from dualplane.gateway.auth.access import Caller
from dualplane.gateway.health.probes import BacklogProbe
from dualplane.gateway.health.progress import reporting_worker
from dualplane.gateway.state.streams import find_stream
from dualplane.gateway.status.cluster import list_profiles, subscription_statuses
from dualplane.gateway.status.explanation import explain
from dualplane.gateway.status.monitor import HealthMonitor
from dualplane.gateway.status.tenant_view import subscription_for_tenant
from dualplane.policy.cluster.diagnosis import problems_of, warnings_of
from dualplane.policy.cluster.membership import Member, Membership
from dualplane.policy.cluster.records import Records
from dualplane.runtime.control.plane import ControlPlane, Subject, checkup_requests, worker_requests
from dualplane.runtime.data.plane import Topology
from dualplane.runtime.service.timing import now_s, wall_s
from dualplane.schemas.api.status import (
    ExplainReply,
    ExplainRequest,
    Explanation,
    Problem,
    Profiles,
    Status,
    SubscriptionList,
)
from dualplane.schemas.codec import encode
from dualplane.schemas.control.checkup import Checkup, CheckupDepth, CheckupReply, CheckupRequest, ServiceCheck
from dualplane.schemas.errors import Refused
from dualplane.schemas.names import tenant_of

Reply = TypeVar("Reply", CheckupReply, ExplainReply)
RequestKind = type[CheckupRequest | ExplainRequest]

_EXPLAIN_TIMEOUT_S = 2.0
_CLOCK_READINGS = 3
_READERS = ("history", "outputs")
"""Their logins cannot test a lane's throughput."""
_CHECKUP_TIMEOUTS_S: dict[CheckupDepth, float] = {"clock": 3.0, "links": 30.0, "throughput": 90.0}


class RpcClient:
    """Sends a service a request over the control plane, and waits for the reply with the same `ticket`."""

    def __init__(self, gateway: str, control: ControlPlane) -> None:
        self._gateway = gateway
        self._control = control
        self._pending: dict[tuple[type, str], asyncio.Future[Any]] = {}

    def receive(self, reply: CheckupReply | ExplainReply) -> None:
        if (waiting := self._pending.get((type(reply), reply.ticket))) and not waiting.done():
            waiting.set_result(reply)

    async def ask(
        self, reply: type[Reply], subject: Subject, kind: RequestKind, timeout_s: float, **fields: Any
    ) -> Reply:
        """Raises `TimeoutError`."""
        request = kind(ticket=secrets.token_hex(8), gateway=self._gateway, **fields)
        waiting: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._pending[reply, request.ticket] = waiting
        try:
            async with asyncio.timeout(timeout_s):
                await self._control.publish(subject, encode(request))
                return await waiting
        finally:
            del self._pending[reply, request.ticket]


@dataclass
class StatusService:
    """Reports on the cluster, to each caller the part that it may see."""

    _records: Records
    _membership: Membership
    _health: HealthMonitor
    _backlogs: BacklogProbe
    _rpc: RpcClient

    def status(self, caller: Caller) -> Status:
        return self._health.status(caller.tenant)

    def profiles(self) -> Profiles:
        return list_profiles(self._records, self._membership)

    async def subscriptions(self, caller: Caller) -> SubscriptionList:
        await self._backlogs.refresh()
        listed = subscription_statuses(self._records, self._backlogs.latest())
        if caller.tenant is not None:
            listed = [subscription_for_tenant(each) for each in listed]
        return SubscriptionList(subscriptions=[each for each in listed if caller.sees(tenant_of(each.name))])

    async def explain(self, stream: str, caller: Caller) -> Explanation:
        find_stream(self._records, stream)
        reply = None
        if worker := reporting_worker(stream, self._records, self._membership):
            with contextlib.suppress(TimeoutError):
                subject = worker_requests(worker.name)
                reply = await self._rpc.ask(ExplainReply, subject, ExplainRequest, _EXPLAIN_TIMEOUT_S, stream=stream)
        record, status = find_stream(self._records, stream), self.status(caller)
        return explain(record, status, self._records, self._membership, reply, for_admin=caller.is_cluster_admin)


class CheckupService:
    """Has every service examine itself, for `dualplane doctor`."""

    def __init__(self, rpc: RpcClient, membership: Membership, topology: Topology, control: ControlPlane) -> None:
        self._control = control
        self._rpc = rpc
        self._membership = membership
        self._topology = topology
        self._lock = asyncio.Lock()

    async def run(self, *, throughput: bool) -> Checkup:
        if self._lock.locked():
            raise Refused("another checkup is under way; try again in a minute")
        async with self._lock:
            members = self._membership.members()
            checks = await asyncio.gather(*(self._check(member, "links") for member in members))
            alarms = [alarm.line for alarm in await self._topology.alarms()]
            if throughput and not alarms:
                # One at a time, or they would share the broker's link. One service is measured for each host.
                by_host = {each.host: at for at, each in enumerate(checks) if each.lanes and each.role not in _READERS}
                for number in by_host.values():
                    checks[number] = await self._check(members[number], "throughput")
        problems = [*(Problem.of("RabbitMQ", alarm) for alarm in alarms), *problems_of(checks)]
        warnings = [*(Problem.of("NATS", line) for line in self._control.warnings), *warnings_of(checks)]
        return Checkup(services=checks, broker=None, alarms=alarms, warnings=warnings, problems=problems)

    async def _check(self, member: Member, depth: CheckupDepth) -> ServiceCheck:
        who = ServiceCheck(role=member.heartbeat.role, name=member.name, host=member.heartbeat.host)
        try:
            round_trip_s, skew_s = min([await self._read_clock(member) for _ in range(_CLOCK_READINGS)])
            findings = (await self._ask(member, depth)).findings
        except TimeoutError:
            return who.model_copy(update={"answered": False})
        return who.model_copy(update=dict(findings) | {"round_trip_s": round_trip_s, "skew_s": skew_s})

    async def _read_clock(self, member: Member) -> tuple[float, float]:
        started_s = now_s()
        asked_at = wall_s()  # Within the round trip, so that a pause of ours is not taken for skew.
        reply = await self._ask(member, "clock")
        round_trip_s = now_s() - started_s
        return round_trip_s, reply.now - (asked_at + round_trip_s / 2)

    async def _ask(self, member: Member, depth: CheckupDepth) -> CheckupReply:
        subject = checkup_requests(member.heartbeat.role, member.name)
        return await self._rpc.ask(CheckupReply, subject, CheckupRequest, _CHECKUP_TIMEOUTS_S[depth], depth=depth)
