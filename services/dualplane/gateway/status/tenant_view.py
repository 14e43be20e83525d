"""What a tenant's token is shown: nothing of other tenants, and of the machines only its workers' names. Pure."""

from dualplane.gateway.auth import tenant_wording as wording
from dualplane.gateway.health.streams import StreamCondition
from dualplane.schemas.api.causes import OUTPUT
from dualplane.schemas.api.jobs import Job
from dualplane.schemas.api.outputs import OutputInfo
from dualplane.schemas.api.status import Problem, Status, SubscriptionStatus
from dualplane.schemas.errors import cause_and_fix
from dualplane.schemas.names import tenant_of


def tenant_view(status: Status, tenant: str) -> Status:
    """Of a status that was built `for_tenants`, so that its problems were made from words that a tenant may read."""
    streams = [stream for stream in status.streams if tenant_of(stream.name) == tenant]
    jobs = [job_for_tenant(job) for job in status.jobs if job.tenant == tenant]
    used = {stream.model for stream in streams} | {job.runs for job in jobs}
    return Status(
        workers=[],
        services=[],
        streams=streams,
        # Any tenant may use any model, but a measured time would tell which ones the others use.
        models=[each if each.name in used else each.model_copy(update={"service_ms": None}) for each in status.models],
        tenants=[each for each in status.tenants if each.name == tenant],
        subscriptions=[each for each in status.subscriptions if tenant_of(each.name) == tenant],
        jobs=jobs,
        problems=[_problem(each) for each in status.problems if each.tenant == tenant],
        stale_since=status.stale_since,
    )


def condition_for_tenant(condition: StreamCondition) -> StreamCondition:
    stream, spool = condition.status, condition.status.spool
    if spool and spool.trouble:
        spool = spool.model_copy(update={"trouble": wording.spool_trouble(spool.trouble)})
    plain = {
        "reason": stream.reason and wording.stream_reason(stream.reason, condition.cause),
        "moves": [move.model_copy(update={"reason": wording.move_reason(move.reason)}) for move in stream.moves],
        "spool": spool,
    }
    return condition._replace(status=stream.model_copy(update=plain))


def subscription_for_tenant(subscription: SubscriptionStatus) -> SubscriptionStatus:
    """Its reader may be the cluster's own, and its address is as the broker's network sees it."""
    return subscription.model_copy(update={"reader_host": None})


def job_for_tenant(job: Job) -> Job:
    return job.model_copy(update={"reason": job.reason and wording.job_reason(job.reason)})


def output_for_tenant(output: OutputInfo) -> OutputInfo:
    return output.model_copy(update={"problems": [wording.output_problem(line) for line in output.problems]})


def _problem(problem: Problem) -> Problem:
    if problem.cause != OUTPUT:
        return problem
    message, fix = cause_and_fix(wording.output_problem(f"{problem.message}; {problem.fix}"), problem.fix)
    return problem.model_copy(update={"message": message, "fix": fix})
