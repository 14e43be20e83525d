"""Routes for outputs, and for the messages that their endpoints rejected."""

from typing import Annotated

from fastapi import APIRouter, Query

from dualplane.gateway.http.dependencies import Scoped, TheCaller, provide
from dualplane.gateway.outputs import OutputsClient
from dualplane.gateway.status.tenant_view import output_for_tenant
from dualplane.schemas.api.outputs import Discarded, OutputList, RejectedPage, Resent
from dualplane.schemas.names import tenant_of

Outputs = Annotated[OutputsClient, provide(OutputsClient)]

router = APIRouter(tags=["outputs"])

After = Annotated[int, Query(ge=0, lt=2**63, description="The `next` of the previous reply.")]
OnlyId = Annotated[str | None, Query(alias="id", max_length=128, description="Only the message with this id.")]

_REJECTED = "/outputs/{tenant}/{name}/rejected"


@router.get("/outputs")
async def list_outputs(outputs: Outputs, caller: TheCaller) -> OutputList:
    """Those of the caller's tenant, with their counts."""
    caller.require_access(caller.tenant or "*")
    listed = [each for each in await outputs.list_outputs() if caller.sees(tenant_of(each.name))]
    return OutputList(outputs=listed if caller.tenant is None else [output_for_tenant(each) for each in listed])


@router.get(_REJECTED)
async def list_rejected(output: Scoped, outputs: Outputs, caller: TheCaller, after: After = 0) -> RejectedPage:
    """The messages that the output keeps, oldest first."""
    caller.require("subscribe", tenant_of(output))
    return await outputs.ask_about(output, RejectedPage, "rejected", after=after)


@router.post(_REJECTED + "/resend")
async def resend_rejected(
    output: Scoped, outputs: Outputs, caller: TheCaller, after: After = 0, only_id: OnlyId = None
) -> Resent:
    """Tries each once, under its id. What is rejected again stays, and so does the rest if the endpoint is down."""
    caller.require_admin(tenant_of(output))
    return await outputs.ask_about(output, Resent, "resend", after=after, only_id=only_id)


@router.delete(_REJECTED)
async def discard_rejected(output: Scoped, outputs: Outputs, caller: TheCaller, only_id: OnlyId = None) -> Discarded:
    """They are counted as discarded."""
    caller.require_admin(tenant_of(output))
    return await outputs.ask_about(output, Discarded, "discard", only_id=only_id)
