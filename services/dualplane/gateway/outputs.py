"""The gateway's view of the outputs services: what they last reported, and requests to them over NATS."""

import asyncio
import secrets
from typing import Any, TypeVar

from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.streams.output_filters import unmatched_filters
from dualplane.runtime.control.plane import ControlPlane, inbox
from dualplane.runtime.service.timing import wait_until
from dualplane.schemas.api.causes import OUTPUT, SEALED
from dualplane.schemas.api.outputs import OutputInfo, OutputList
from dualplane.schemas.api.status import Problem
from dualplane.schemas.codec import Value, encode
from dualplane.schemas.control.outputs import OutputAction, OutputReply, OutputRequest
from dualplane.schemas.errors import NotFound, Unavailable, suggest
from dualplane.schemas.names import tenant_of
from dualplane.schemas.records.cluster import ModelRecord, OutputRecord, StreamRecord
from dualplane.schemas.records.keys import wrong_key

Reply = TypeVar("Reply", bound=Value)

_TIMEOUTS_S: dict[OutputAction, float] = {"list": 3.0, "retire": 120.0}
_TIMEOUT_S = 45.0
_COUNTS = ("backlog", "sent", "rejected", "kept", "shed", "discarded", "gaps", "off_schedule", "in_cooldown")
_NO_KEY = wrong_key("outputs")
_NONE_RUNNING = "no outputs service is running; run `dualplane serve outputs`"
_NO_NATS = "NATS is out of reach; see `dualplane status`"
_NO_ANSWER = "the outputs service does not answer; check its log, and its link to NATS"


class OutputsClient:
    """Asks every outputs service for its report, and passes users' requests on to one of them."""

    def __init__(self, gateway: str, control: ControlPlane, records: Records, membership: Membership) -> None:
        self._gateway = gateway
        self._control = control
        self._records = records
        self._membership = membership
        self._reports: dict[str, dict[str, OutputInfo] | None] = {}
        """By service, and then by output. None for a service that runs and did not answer."""
        self._replies: dict[str, list[OutputReply]] = {}

    @property
    def services(self) -> list[str]:
        """Those that we can hear now."""
        return [] if self._membership.is_cut_off else [member.name for member in self._membership.alive("outputs")]

    def receive(self, reply: OutputReply) -> None:
        self._replies.get(reply.request_id, []).append(reply)

    async def poll(self) -> None:
        async def poll_one(service: str) -> None:
            try:
                listed = await self._ask(service, OutputList, "list")
                self._reports[service] = {each.name: each for each in listed.outputs}
            except Unavailable:
                self._reports[service] = None

        await asyncio.gather(*map(poll_one, self.services))
        self._reports = {service: self._reports[service] for service in self.services if service in self._reports}

    async def list_outputs(self) -> list[OutputInfo]:
        await self.poll()
        outputs = self._merged()
        return outputs if self.services else [o.model_copy(update={"problems": [self._outage()]}) for o in outputs]

    def problems(self) -> list[Problem]:
        """That no service can be heard is one problem of the cluster, and not one of each output."""
        problems = []
        for output in self._merged():
            for line in output.problems:
                problem = Problem.of(f"output {output.name}", line, cause=SEALED if line == _NO_KEY else OUTPUT)
                problems.append(problem.model_copy(update={"tenant": tenant_of(output.name)}))
        return problems

    async def ask_about(self, output: str, reply: type[Reply], action: OutputAction, **fields: Any) -> Reply:
        """Goes to the service that keeps the most of the output's rejected messages."""
        if output not in (known := self._records.of(OutputRecord)):
            siblings = [other for other in known if tenant_of(other) == tenant_of(output)]
            raise NotFound(f"there is no output {output!r}; {suggest(output, siblings)}")
        if not self.services:
            raise Unavailable(self._outage())
        reported = self._reported(output)
        keeper = max(reported, key=lambda service: reported[service].kept, default=self.services[0])
        answer = await self._ask(keeper, reply, action, output=output, **fields)
        await self.poll()  # So that the status has the outcome when the caller does.
        return answer

    async def retire(self, output: str) -> bool:
        """Has each service count what a deleted output left unsent. Returns False if there is no service."""
        for service in (services := self.services):
            await self._ask(service, Value, "retire", output=output)
        return bool(services)

    def _merged(self) -> list[OutputInfo]:
        reports = [self._reports.get(service, {}) for service in self.services]
        names = {*self._records.of(OutputRecord), *(name for report in reports for name in report or ())}
        return [
            _merge(name, [*self._reported(name).values()], self._unmatched(name), is_any_silent=None in reports)
            for name in sorted(names)
        ]

    def _unmatched(self, output: str) -> list[str]:
        record, streams = self._records.of(OutputRecord).get(output), self._records.of(StreamRecord).values()
        return list(unmatched_filters(record, streams, self._records.of(ModelRecord))) if record else []

    def _reported(self, output: str) -> dict[str, OutputInfo]:
        """By service."""
        reports = {service: self._reports.get(service) or {} for service in self.services}
        return {service: report[output] for service, report in reports.items() if output in report}

    def _outage(self) -> str:
        return _NO_NATS if self._membership.is_cut_off else _NONE_RUNNING

    async def _ask(self, service: str, reply: type[Reply], action: OutputAction, **fields: Any) -> Reply:
        request = OutputRequest(request_id=secrets.token_hex(8), gateway=self._gateway, action=action, **fields)
        parts = self._replies[request.request_id] = []

        def is_whole() -> bool:
            return bool(parts) and len(parts) == parts[0].parts

        try:
            await self._control.publish(inbox("outputs", service), encode(request))
            await wait_until(lambda: is_whole() or service not in self.services, _TIMEOUTS_S.get(action, _TIMEOUT_S))
        finally:
            del self._replies[request.request_id]
        if not is_whole():
            raise Unavailable(_NO_ANSWER)
        data = b"".join(part.data for part in parts)
        if parts[0].outcome != "ok":
            raise (NotFound if parts[0].outcome == "not_found" else Unavailable)(data.decode())
        return reply.model_validate_json(data)


def _merge(name: str, reports: list[OutputInfo], unmatched: list[str], *, is_any_silent: bool) -> OutputInfo:
    """One output, from what each service says of it. `is_any_silent` is whether another service did not answer."""
    states = {each.state for each in reports}
    state = next((each for each in ("failing", "ok", "deleted") if each in states), "unknown")
    counts = {count: max((getattr(each, count) for each in reports), default=0) for count in _COUNTS}
    problems = list(dict.fromkeys(line for each in reports for line in each.problems))
    if state == "unknown" and (is_any_silent or counts["backlog"]):
        problems.append("the outputs service that sends it does not answer; check its log, and its link to NATS")
    return OutputInfo(name=name, state=state, problems=[*problems, *unmatched], **counts)
