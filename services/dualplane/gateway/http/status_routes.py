"""Routes that report on the cluster: status, usage, profiles and checkups."""

import contextlib
from typing import Annotated

from fastapi import APIRouter, Query

from dualplane.gateway.auth.broker_users import BrokerCredentials
from dualplane.gateway.http.dependencies import Host, TheCaller, provide
from dualplane.gateway.status.cluster import build_usage
from dualplane.gateway.status.service import CheckupService, StatusService
from dualplane.policy.cluster.records import Records
from dualplane.policy.tenancy.metering import utc_day
from dualplane.runtime.data.brokers import BROKER_FAILURES
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.api.status import Profiles, Status
from dualplane.schemas.api.usage import Period, UsageReport
from dualplane.schemas.control.checkup import Checkup
from dualplane.schemas.names import DEFAULT_TENANT

Reports = Annotated[StatusService, provide(StatusService)]
TheRecords = Annotated[Records, provide(Records)]
Checkups = Annotated[CheckupService, provide(CheckupService)]
Credentials = Annotated[BrokerCredentials, provide(BrokerCredentials)]

router = APIRouter(tags=["cluster"])


@router.get("/status")
async def status(reports: Reports, caller: TheCaller) -> Status:
    """Workers, streams, tenants and problems. A tenant's token sees only that tenant's part."""
    if caller.tenant is None:
        caller.require_admin()
    return reports.status(caller)


@router.get("/usage")
async def usage(period: Annotated[Period, Query()], records: TheRecords, caller: TheCaller) -> UsageReport:
    """Each tenant's device-seconds, frames and bytes. A tenant's token sees only that tenant's."""
    if caller.tenant is None:
        caller.require_admin()
    return build_usage(records, period, utc_day(wall_s()), caller.sees)


@router.get("/profiles")
async def profiles(reports: Reports, caller: TheCaller) -> Profiles:
    """How long each model takes on each kind of device, as measured or estimated."""
    caller.require_admin()
    return reports.profiles()


@router.post("/checkups")
async def check_up(
    checkups: Checkups, credentials: Credentials, caller: TheCaller, host: Host, throughput: bool = False
) -> Checkup:
    """Has every service examine its networks, clock and devices. `throughput` fills each lane for a moment."""
    caller.require_admin()
    checkup = await checkups.run(throughput=throughput)
    with contextlib.suppress(*BROKER_FAILURES):  # Which the checkup has reported.
        return checkup.model_copy(update={"broker": await credentials.issue(caller, [DEFAULT_TENANT], host)})
    return checkup
