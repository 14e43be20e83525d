"""Model files on the worker's disk, fetched from the gateway by their hash."""

import asyncio
import ssl
from collections import defaultdict
from pathlib import Path

import httpx

from dualplane.runtime.files.model_folder import ModelFolder
from dualplane.schemas.errors import InvalidInput, NotFound, Unauthorized, Unavailable

_STALL_TIMEOUT_S = 30.0


class ModelCache:
    """Downloads each file once, however many devices ask for it."""

    def __init__(self, folder: ModelFolder, url: str, token: str, tls: ssl.SSLContext | None = None) -> None:
        self._folder = folder
        self._url = url.rstrip("/")
        self._token = token
        self._tls = tls
        self._fetching: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def fetch(self, sha256: str) -> Path:
        async with self._fetching[sha256]:
            if not self._folder.path(sha256).exists():
                try:
                    await self._download(sha256)
                except (httpx.HTTPError, httpx.InvalidURL, InvalidInput) as error:
                    raise Unavailable(
                        f"cannot download the model from {self._url} ({error or 'no answer'}); "
                        "check the gateway and DUALPLANE_FILES_URL"
                    ) from None
        return self._folder.path(sha256)

    async def _download(self, sha256: str) -> None:
        headers = {"Authorization": f"Bearer {self._token}"}
        async with (
            httpx.AsyncClient(timeout=_STALL_TIMEOUT_S, verify=self._tls or True, trust_env=False) as http,
            http.stream("GET", f"{self._url}/v1/model-files/{sha256}", headers=headers) as response,
        ):
            if response.status_code == httpx.codes.NOT_FOUND:
                raise NotFound("the gateway has lost the model's file; apply the site file again")
            if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
                raise Unauthorized("the gateway refused DUALPLANE_FILES_TOKEN; give both the same one")
            response.raise_for_status()
            await self._folder.receive(sha256, response.aiter_bytes())
