"""An open dashboard, without a browser: the requests that its page makes, at the page's own pace."""

import asyncio
import json
from collections import Counter

import httpx
from websockets.asyncio.client import ClientConnection, connect

from benchmarks.soaking.site import CAMERA_PREFIX, FPS, MODEL
from dualplane.client.gateway import GatewayClient, route
from dualplane.runtime.service.timing import first_to_end
from tests.support.clusters.traffic import PATIENCE_S

_POLL_S = 1.0
_BEAT_S = 3.0
_TILES = 24
_GRID_POLLS = 30
_DETAIL_POLLS = 10


async def use_dashboard(gateway: GatewayClient, camera_url: str, counts: Counter[str], turn: int) -> None:
    """Loads the page, watches the grid, adds a camera, opens that, and deletes it."""
    login, camera = {"Authorization": f"Bearer {gateway.token}"}, f"retail/{CAMERA_PREFIX}added-{turn}"
    url = f"{gateway.url.replace('http', 'ws', 1)}/dashboard/api/previews"
    async with (
        httpx.AsyncClient(base_url=gateway.url, headers=login, timeout=PATIENCE_S, trust_env=False) as http,
        connect(url, subprotocols=["dualplane", gateway.token], proxy=None) as socket,
    ):
        page = _Page(http, socket, counts)
        await first_to_end(page.browse(camera, camera_url), page.beat(), page.receive())
    await gateway.call("DELETE", route("streams", camera))
    counts["dashboard_loads"] += 1


class _Page:
    def __init__(self, http: httpx.AsyncClient, socket: ClientConnection, counts: Counter[str]) -> None:
        self._http = http
        self._socket = socket
        self._counts = counts
        self._watched: dict[str, str] = {}

    async def browse(self, camera: str, camera_url: str) -> None:
        for path in ("/", "/dashboard/api/session"):
            await self._get(path)
        for _ in range(_GRID_POLLS):
            await self._watch(dict.fromkeys((await self._poll())[:_TILES], "small"))
        new = {"name": camera, "camera": {"source": camera_url, "model": MODEL, "fps": FPS}}
        (await self._http.post("/dashboard/api/cameras", json=new)).raise_for_status()
        await self._watch({camera: "large"})
        for _ in range(_DETAIL_POLLS):
            await self._poll()
            await self._get(f"/dashboard/api/cameras/{camera}")
            await self._get(f"/v1/streams/{camera}/explanation")

    async def beat(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_S)
            await self._socket.send("{}")

    async def receive(self) -> None:
        while True:
            await self._socket.recv()
            self._counts["previews"] += 1

    async def _poll(self) -> list[str]:
        await asyncio.sleep(_POLL_S)
        status = await self._get("/v1/status")
        self._counts["dashboard_polls"] += 1
        return [stream["name"] for stream in status.json()["streams"] if "/~" not in stream["name"]]

    async def _get(self, path: str) -> httpx.Response:
        return (await self._http.get(path)).raise_for_status()

    async def _watch(self, wanted: dict[str, str]) -> None:
        wishes = [(stream, None) for stream, _ in self._watched.items() - wanted.items()]
        for stream, size in (*wishes, *(wanted.items() - self._watched.items())):
            await self._socket.send(json.dumps({"stream": stream, "size": size}))
        self._watched = wanted
