"""A deadline for calls to RabbitMQ, and its errors in dualplane's terms."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from aiormq import exceptions as amqp

from dualplane.runtime.data.plane import Full, Locked, Missing
from dualplane.schemas.errors import DualplaneError, Forbidden, Unauthorized, Unavailable

CALL_TIMEOUT_S = 15.0
CLOSE_TIMEOUT_S = 3.0

# Or Python would print its tracebacks, for outages that we handle, in programs that have set up no logging.
logging.getLogger("aiormq").addHandler(logging.NullHandler())


@contextlib.asynccontextmanager
async def broker_call(where: str, timeout_s: float = CALL_TIMEOUT_S) -> AsyncIterator[None]:
    task = asyncio.current_task()
    assert task is not None
    cancellations = task.cancelling()
    try:
        async with asyncio.timeout(timeout_s):
            yield
    except (asyncio.CancelledError, Exception) as error:
        # aiormq ends the calls on a closing connection by cancelling them, and may turn our own cancellation into
        # that connection's error.
        if task.cancelling() > cancellations:
            raise asyncio.CancelledError from None
        if isinstance(error, DualplaneError):
            raise
        raise _translate(error, where) from None
    # aiormq can also swallow a cancellation and return. A caller that ran on might keep a lease for ever.
    if task.cancelling() > cancellations:
        raise asyncio.CancelledError


def _translate(error: BaseException, where: str) -> DualplaneError:
    text = str(error)
    match error:
        case asyncio.CancelledError():
            return Unavailable(f"the connection to RabbitMQ at {where} closed")
        case amqp.PublishError() | amqp.ChannelNotFoundEntity():
            return Missing("the queue does not exist on the broker")
        case amqp.DeliveryError():
            return Full("the queue is full")
        case amqp.ChannelAccessRefused() if "exclusive" in text:
            return Locked("someone else holds the queue")
        case amqp.ChannelAccessRefused():
            return Forbidden("RabbitMQ does not let this token use that queue")
        case amqp.ProbableAuthenticationError():
            return Unauthorized(f"RabbitMQ at {where} refused the credentials; check or renew them")
        case amqp.InvalidFrameError() | amqp.ConnectionClosed() if _is_about_the_tenant(text):
            return Missing("RabbitMQ has no such tenant, or does not let this token use it")
    return Unavailable(f"cannot reach RabbitMQ at {where} ({text or 'no answer'}); check that it runs and its address")


def _is_about_the_tenant(text: str) -> bool:
    return ("Connection.Close" in text or "vhost" in text) and "INTERNAL_ERROR" not in text
