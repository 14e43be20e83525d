"""What a tenant's token is shown. Pure."""

from dualplane.schemas.names import tenant_of
from dualplane.schemas.status import Status


def tenant_view(status: Status, tenant: str) -> Status:
    """Nothing of other tenants, and nothing of the machines."""
    return Status(
        workers=[],
        services=[],
        streams=[stream for stream in status.streams if tenant_of(stream.name) == tenant],
        models=status.models,
        tenants=[each for each in status.tenants if each.name == tenant],
        subscriptions=[each for each in status.subscriptions if tenant_of(each.name) == tenant],
        jobs=[job for job in status.jobs if job.tenant == tenant],
        problems=[each for each in status.problems if each.tenant == tenant],
        stale_since=status.stale_since,
    )
