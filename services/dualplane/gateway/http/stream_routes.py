"""Routes that open, locate, explain and delete a stream."""

from typing import Annotated

from fastapi import APIRouter

from dualplane.gateway.auth.broker_users import BrokerCredentials
from dualplane.gateway.http.dependencies import Host, Scoped, TheCaller, provide
from dualplane.gateway.state.streams import StreamService
from dualplane.gateway.status.service import StatusService
from dualplane.schemas.api.bodies import StreamLocation, StreamOptions
from dualplane.schemas.api.status import Explanation
from dualplane.schemas.names import tenant_of

Streams = Annotated[StreamService, provide(StreamService)]
Credentials = Annotated[BrokerCredentials, provide(BrokerCredentials)]
Reports = Annotated[StatusService, provide(StatusService)]

router = APIRouter(tags=["streams"])

_STREAM = "/streams/{tenant}/{name}"


@router.put(_STREAM)
async def open_stream(
    stream: Scoped, options: StreamOptions, streams: Streams, credentials: Credentials, caller: TheCaller, host: Host
) -> StreamLocation:
    """Creates the stream if need be, waits until a worker is ready, and says where its frames go."""
    caller.require("produce", tenant_of(stream))
    queue = await streams.open(stream, options, may_add_model=caller.is_cluster_admin)
    return StreamLocation(broker=await credentials.issue(caller, [queue.tenant], host), queue=queue)


@router.get(_STREAM)
async def locate_stream(
    stream: Scoped, streams: Streams, credentials: Credentials, caller: TheCaller, host: Host
) -> StreamLocation:
    caller.require("produce", tenant_of(stream))
    queue = streams.queue(stream)
    return StreamLocation(broker=await credentials.issue(caller, [queue.tenant], host), queue=queue)


@router.get(_STREAM + "/explanation")
async def explain_stream(stream: Scoped, reports: Reports, caller: TheCaller) -> Explanation:
    """Why it runs where it does, where its time goes, and why frames were shed. For any token of its tenant."""
    caller.require_access(tenant_of(stream))
    return await reports.explain(stream, caller)


@router.delete(_STREAM, status_code=204)
async def delete_stream(stream: Scoped, streams: Streams, caller: TheCaller, force: bool = False) -> None:
    """Without `force`, refused while lossless frames are waiting."""
    caller.require("produce", tenant_of(stream))
    record = streams.find(stream)
    if record.from_site or record.spec.source is not None:
        caller.require_admin()
    await streams.delete(stream, force=force)
