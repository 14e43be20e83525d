"""Answers the questions that change nothing: the status, an explanation, usage, profiles and subscriptions."""

import contextlib

from dualplane.gateway.auth.access import Caller
from dualplane.gateway.health.probes import BacklogProbe
from dualplane.gateway.health.progress import holder_of
from dualplane.gateway.rpc import RpcClient
from dualplane.gateway.state.streams import find_stream
from dualplane.gateway.status.cluster import list_profiles
from dualplane.gateway.status.explanation import explain
from dualplane.gateway.status.monitor import HealthMonitor
from dualplane.gateway.status.subscriptions import subscription_statuses
from dualplane.gateway.status.tenant_view import subscription_for_tenant
from dualplane.gateway.status.usage import build_usage
from dualplane.policy.cluster.membership import Membership
from dualplane.policy.cluster.records import Records
from dualplane.policy.tenancy.metering import utc_day
from dualplane.runtime.control.plane import worker_requests
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api.status import ExplainReply, ExplainRequest, Explanation, Profiles, Status, SubscriptionList
from dualplane.schemas.api.usage import Period, UsageReport
from dualplane.schemas.names import tenant_of

_WORKER_TIMEOUT_S = 2.0


class StatusService:
    """Reports on the cluster, to each caller the part that it may see."""

    def __init__(
        self, records: Records, membership: Membership, health: HealthMonitor, backlogs: BacklogProbe, rpc: RpcClient
    ) -> None:
        self._records = records
        self._membership = membership
        self._health = health
        self._backlogs = backlogs
        self._rpc = rpc

    def status(self, caller: Caller) -> Status:
        return self._health.status() if caller.tenant is None else self._health.tenant_status(caller.tenant)

    async def subscriptions(self, caller: Caller) -> SubscriptionList:
        await self._backlogs.refresh()
        listed = subscription_statuses(self._records, self._backlogs.latest())
        if caller.tenant is not None:
            listed = [subscription_for_tenant(each) for each in listed]
        return SubscriptionList(subscriptions=[each for each in listed if caller.sees(tenant_of(each.name))])

    async def explain(self, stream: str, caller: Caller) -> Explanation:
        find_stream(self._records, stream)
        reply = None
        if worker := holder_of(stream, self._records, self._membership):
            with contextlib.suppress(TimeoutError):
                subject = worker_requests(worker.name)
                reply = await self._rpc.ask(ExplainReply, subject, ExplainRequest, _WORKER_TIMEOUT_S, stream=stream)
        record, status = find_stream(self._records, stream), self.status(caller)
        return explain(record, status, self._records, self._membership, reply, with_machines=caller.runs_cluster)

    def profiles(self) -> Profiles:
        return list_profiles(self._records)

    def usage(self, period: Period, caller: Caller) -> UsageReport:
        return build_usage(self._records, period, utc_day(wall_s()), caller.sees)
