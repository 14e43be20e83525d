"""RabbitMQ's management API, and how to read its statistics."""

import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import httpx

from dualplane.runtime.data.plane import Missing, QueueContents, QueueDepth
from dualplane.runtime.data.rabbit.errors import CALL_TIMEOUT_S
from dualplane.runtime.http.client import CONNECTION_LIMITS
from dualplane.runtime.net.addresses import without_credentials
from dualplane.schemas.errors import Unauthorized, Unavailable
from dualplane.schemas.wire.queues import Queue


class ManagementApi:
    """Calls the API at whichever of its addresses answers, and translates its errors."""

    def __init__(self, urls: str, login: tuple[str, str], tls: ssl.SSLContext | None) -> None:
        self._urls = [url.strip().rstrip("/") for url in urls.split(",")]
        self._http = httpx.AsyncClient(
            auth=login, timeout=CALL_TIMEOUT_S, limits=CONNECTION_LIMITS, verify=tls or True, trust_env=False
        )

    async def call(
        self, method: str, *path: str, body: Mapping[str, object] | None = None, statistics: bool = False
    ) -> Any:
        route = "/".join(quote(word, safe="") for word in path)
        where = f"RabbitMQ's management API at {without_credentials(','.join(self._urls))}"
        for url in self._urls:
            try:
                response = await self._http.request(
                    method,
                    f"{url}/api/{route}",
                    json=body,
                    params={"disable_stats": "true"} if method == "GET" and not statistics else None,
                )
                break
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                failure = type(error).__name__  # Its words may quote the URL.
                # A new list, since other calls are going through the old one.
                self._urls = [*(other for other in self._urls if other != url), url]
        else:
            raise Unavailable(f"cannot reach {where} ({failure}); check that it runs, and DUALPLANE_AMQP_ADMIN_URL")
        if response.status_code == httpx.codes.NOT_FOUND:
            raise Missing(f"RabbitMQ has no {'/'.join(path)}")
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise Unauthorized(f"{where} refused the user of DUALPLANE_AMQP_URL, who must be an administrator")
        is_verdict = path[0] == "health" and response.status_code == httpx.codes.SERVICE_UNAVAILABLE
        if not (response.is_success or is_verdict):
            raise Unavailable(f"{where} answered {response.status_code} for {path[0]}; see the broker's log")
        return response.json() if method == "GET" else None

    async def close(self) -> None:
        await self._http.aclose()


def contents_of(queue: Queue, depth: QueueDepth, statistics: Mapping[str, Any]) -> QueueContents:
    """What a queue holds, from its present depth and from RabbitMQ's statistics.

    Only the statistics have sizes. They are up to 10 s old, and a broker may have them switched off.
    """
    policy = statistics.get("effective_policy_definition") or {}
    max_bytes = min(queue.max_bytes, policy.get("max-length-bytes", queue.max_bytes))
    waiting_bytes = None if depth.waiting else 0
    if depth.waiting and (mean_bytes := _mean_bytes(statistics)):
        waiting_bytes = round(depth.waiting * mean_bytes)
        if "max-length" in policy:
            max_bytes = min(max_bytes, round(policy["max-length"] * mean_bytes))
    if not depth.has_consumer:
        return QueueContents(depth.waiting, waiting_bytes, max_bytes)
    channels = [
        each.get("channel_details") or {} for each in statistics.get("consumer_details", ()) if each.get("active")
    ]
    return QueueContents(
        depth.waiting,
        waiting_bytes,
        max_bytes,
        has_consumer=True,
        unacknowledged=statistics.get("messages_unacknowledged") or 0,
        consumer_host=channels[0].get("peer_host") if channels else None,
    )


def _mean_bytes(statistics: Mapping[str, Any]) -> float | None:
    for state in ("_ready", ""):
        if (count := statistics.get(f"messages{state}")) and (size := statistics.get(f"message_bytes{state}")):
            return float(size / count)
    return None
