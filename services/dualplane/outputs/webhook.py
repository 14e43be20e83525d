"""POSTs JSON, signed as the Standard Webhooks specification has it."""

import asyncio
import base64
import contextlib
import hmac
import ssl
from datetime import UTC
from email.utils import parsedate_to_datetime

import httpx

from dualplane.outputs.sink import CALL_TIMEOUT_S, TRIES_IF_BROKEN, OutputMessage, SendFailed, describe_failure
from dualplane.runtime.http.client import CONNECTION_LIMITS
from dualplane.runtime.service.timing import wall_s
from dualplane.schemas.limits import KIB
from dualplane.schemas.site.outputs import OutputSpec, signing_key

_MAX_REPLY_BYTES = 64 * KIB
_REPLY_BODY_TIMEOUT_S = 1.0
_LONGEST_RETRY_AFTER_S = 3600.0
_BUSY = (408, 425, 429, 502, 503, 504)
_UNAUTHORIZED = (401, 403, 407, 511)
_NOT_FOUND = (404, 405, 410, 421, 426, 501)
_TOO_LARGE = 413
_TRIES_IF_REFUSED = 3


def signature(key: bytes, message_id: str, timestamp: int, body: bytes) -> str:
    return "v1," + base64.b64encode(hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")).decode()


def retry_after_s(header: str, now_unix_s: float) -> float:
    try:
        if header.strip().replace(".", "", 1).isdecimal():
            wait_s = float(header)
        else:
            date = parsedate_to_datetime(header)
            wait_s = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - now_unix_s
    except (ValueError, OverflowError):
        return 0.0
    return min(max(wait_s, 0.0), _LONGEST_RETRY_AFTER_S)


def refusal(status: int, wait_s: float) -> SendFailed:
    """A reply that says nothing about the message means that the endpoint is down, and the message waits."""
    tries = None
    if status < 400:
        fix = "redirects are not followed, so give the final URL"
    elif status in _BUSY:
        fix = "check that it runs and keeps up"
    elif status in _UNAUTHORIZED:
        fix = "check the secret and the login"
    elif status in _NOT_FOUND:
        fix = "check that it is deployed, and the URL"
    elif status == _TOO_LARGE:
        fix, tries = "raise its limit for a request's body", _TRIES_IF_REFUSED
    else:
        fix, tries = "see its log", TRIES_IF_BROKEN if status >= 500 else _TRIES_IF_REFUSED
    return SendFailed(f"it answers {status}; {fix}", tries=tries, wait_s=wait_s)


class WebhookSink:
    """Sends each message as one HTTP request."""

    problem: str | None = None

    def __init__(self, spec: OutputSpec, tls: ssl.SSLContext) -> None:
        endpoint = spec.endpoint
        self._url = endpoint.url
        self._key = signing_key(spec.secret) if isinstance(spec.secret, str) else None
        self._headers = {"content-type": "application/json", "user-agent": "dualplane"}
        if endpoint.username:
            login = f"{endpoint.username}:{endpoint.password or ''}".encode()
            self._headers["authorization"] = f"Basic {base64.b64encode(login).decode()}"
        # Not a client, which would log each URL, keep cookies and read proxies from the environment.
        self._transport = httpx.AsyncHTTPTransport(verify=tls, limits=CONNECTION_LIMITS)

    async def run(self) -> None:
        async with self._transport:
            await asyncio.Event().wait()

    async def send(self, message: OutputMessage) -> None:
        timestamp = int(wall_s())
        headers = self._headers | {"webhook-id": message.id, "webhook-timestamp": str(timestamp)}
        if self._key:
            headers["webhook-signature"] = signature(self._key, message.id, timestamp, message.body)
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                request = httpx.Request("POST", self._url, headers=headers, content=message.body)
                reply = await self._transport.handle_async_request(request)
        except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
            raise SendFailed(describe_failure(error)) from None
        await _discard_body(reply)
        if not reply.is_success:
            raise refusal(reply.status_code, retry_after_s(reply.headers.get("retry-after", ""), wall_s()))


async def _discard_body(reply: httpx.Response) -> None:
    """The status has decided. Reading a short body only lets the connection be used again."""
    with contextlib.suppress(httpx.HTTPError, OSError):
        async with contextlib.aclosing(reply), asyncio.timeout(_REPLY_BODY_TIMEOUT_S):
            async for _ in reply.aiter_raw():
                if reply.num_bytes_downloaded > _MAX_REPLY_BYTES:
                    break
