"""Calls to the gateway's REST API, with its errors as exceptions."""

import contextlib
import json
import os
from collections.abc import AsyncIterable, Mapping
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, urlsplit

import httpx
from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticSerializationError

from dualplane.runtime.net.addresses import DEFAULT_PORT, without_credentials
from dualplane.runtime.net.tls import client_context
from dualplane.schemas.api.bodies import ERRORS_BY_STATUS, ErrorBody
from dualplane.schemas.errors import DualplaneError, InvalidInput, Unauthorized, Unavailable
from dualplane.schemas.names import name_of, tenant_of
from dualplane.schemas.refusals import unwritable

Reply = TypeVar("Reply", bound=BaseModel)
Query = Mapping[str, str | bool | list[str]]

TIMEOUT_S = 30.0
MODEL_TIMEOUT_S = 1800.0
"""For calls that may have to download and convert a model."""

_CONNECT_TIMEOUT_S = 5.0


def route(collection: str, scoped_name: str, *rest: str) -> str:
    words = (tenant_of(scoped_name), name_of(scoped_name), *rest)
    return "/".join([collection, *(quote(word, safe="") for word in words)])


def _json_of(body: BaseModel) -> bytes:
    try:
        return body.model_dump_json(exclude_none=True).encode()
    except PydanticSerializationError:
        json.dumps(body.model_dump(), ensure_ascii=False, default=str).encode()  # Its error has the character.
        raise


class GatewayClient:
    """An HTTP client for one gateway and one token. The arguments default as `connect`'s do."""

    def __init__(self, url: str | None = None, token: str | None = None, tls_ca: Path | str | None = None) -> None:
        self.tls = client_context(tls_ca or os.environ.get("DUALPLANE_TLS_CA"))
        url = (url or os.environ.get("DUALPLANE_URL") or f"127.0.0.1:{DEFAULT_PORT}").strip().rstrip("/")
        self.url = without_credentials(url if "://" in url else f"http://{url}")
        self.token = (token or os.environ.get("DUALPLANE_TOKEN") or "").strip()
        if not self.token:
            raise Unauthorized(
                "no token was given; set DUALPLANE_TOKEN, as in the client.env that `dualplane up` writes"
            )
        if not self.token.isascii() or not self.token.isprintable():
            raise Unauthorized("the token has characters that no token has; copy it again")
        try:
            urlsplit(self.url).port  # noqa: B018 - reading it checks it.
            # A proxy from the environment could not carry the frames, which go straight to the broker.
            self._http = httpx.AsyncClient(
                base_url=f"{self.url}/v1/",
                headers={"Authorization": f"Bearer {self.token}"},
                verify=self.tls or True,
                trust_env=False,
            )
        except (httpx.InvalidURL, ValueError):
            raise InvalidInput("DUALPLANE_URL must read http://HOST:PORT") from None

    async def ask(
        self,
        reply: type[Reply],
        method: str,
        path: str,
        body: BaseModel | bytes | None = None,
        *,
        query: Query | None = None,
        timeout_s: float = TIMEOUT_S,
    ) -> Reply:
        """Like `call`, and parses the answer as `reply`."""
        content = await self.call(method, path, body, query=query, timeout_s=timeout_s)
        try:
            return reply.model_validate_json(content)
        except ValidationError:
            raise Unavailable(f"{self.url} does not answer like a dualplane gateway; check DUALPLANE_URL") from None

    async def call(
        self,
        method: str,
        path: str,
        body: BaseModel | bytes | AsyncIterable[bytes] | None = None,
        *,
        query: Query | None = None,
        timeout_s: float = TIMEOUT_S,
        size_bytes: int | None = None,
    ) -> bytes:
        """Sends a request to `path` under /v1, and returns the answer's body."""
        content_type = "application/json" if isinstance(body, BaseModel) else "application/octet-stream"
        try:
            response = await self._http.request(
                method,
                path,
                content=_json_of(body) if isinstance(body, BaseModel) else body,
                params=query,
                headers={"Content-Type": content_type} | ({"Content-Length": str(size_bytes)} if size_bytes else {}),
                timeout=httpx.Timeout(timeout_s, connect=_CONNECT_TIMEOUT_S),
            )
        except UnicodeEncodeError as error:
            raise InvalidInput(f"a name {unwritable(error)}") from None
        except httpx.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise Unavailable(
                    f"cannot trust the certificate of {self.url} ({error}); set DUALPLANE_TLS_CA to its authority's"
                ) from None
            raise Unavailable(
                f"cannot reach the gateway at {self.url} ({str(error) or 'no answer'}); "
                "start the cluster, or check DUALPLANE_URL"
            ) from None
        if not response.is_success:
            raise self._error(response)
        return response.content

    async def aclose(self) -> None:
        await self._http.aclose()

    def _error(self, response: httpx.Response) -> DualplaneError:
        kind = ERRORS_BY_STATUS.get(response.status_code, Unavailable)
        with contextlib.suppress(ValidationError):
            body = ErrorBody.model_validate_json(response.content)
            return kind(body.error, body.path)
        return kind(f"{self.url} answered {response.status_code} {response.reason_phrase}; see the gateway's log")
