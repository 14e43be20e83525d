"""Has every service examine itself, for `dualplane doctor`."""

import asyncio

from dualplane.gateway.rpc import RpcClient
from dualplane.policy.cluster.diagnosis import problems_of, warnings_of
from dualplane.policy.cluster.membership import Member, Membership
from dualplane.runtime.control.plane import ControlPlane, checkup_requests
from dualplane.runtime.data.plane import Topology
from dualplane.runtime.service.timing import now_s, wall_s
from dualplane.schemas.api.status import Problem
from dualplane.schemas.control.checkup import Checkup, CheckupDepth, CheckupReply, CheckupRequest, ServiceCheck
from dualplane.schemas.errors import Refused

_CLOCK_READINGS = 3
_TIMEOUTS_S: dict[CheckupDepth, float] = {"clock": 3.0, "links": 30.0, "throughput": 90.0}


class CheckupService:
    def __init__(self, rpc: RpcClient, membership: Membership, topology: Topology, control: ControlPlane) -> None:
        self._control = control
        self._rpc = rpc
        self._membership = membership
        self._topology = topology
        self._turn = asyncio.Lock()

    async def run(self, *, throughput: bool) -> Checkup:
        if self._turn.locked():
            raise Refused("another checkup is under way; try again in a minute")
        async with self._turn:
            members = self._membership.members()
            checks = await asyncio.gather(*(self._check(member, "links") for member in members))
            alarms = [alarm.line for alarm in await self._topology.alarms()]
            if throughput and not alarms:
                # One at a time, or they would share the broker's link. A host's worker speaks for the rest of it.
                with_lanes = [
                    (number, check) for number, check in enumerate(checks) if check.lanes and check.role != "outputs"
                ]
                for number in {check.host: number for number, check in with_lanes}.values():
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
        answer = await self._ask(member, "clock")
        round_trip_s = now_s() - started_s
        return round_trip_s, answer.now - (wall_s() - round_trip_s / 2)

    async def _ask(self, member: Member, depth: CheckupDepth) -> CheckupReply:
        subject = checkup_requests(member.heartbeat.role, member.name)
        return await self._rpc.ask(CheckupReply, subject, CheckupRequest, _TIMEOUTS_S[depth], depth=depth)
