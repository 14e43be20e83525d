"""The gateway as a program in another language sees it."""

import json
import re

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from dualplane.schemas.api.picture_links import LINK_PATH
from dualplane.schemas.limits import MAX_FRAME_BYTES
from tests.support.samples.models import jpeg

FRAMES = "/v1/streams/shop/till 3/frames"


def results_url(local, pattern):
    return f"{local.url.replace('http', 'ws')}/v1/results?pattern={pattern}"


async def test_every_route_needs_a_token(local, http):
    document = (await http.get("/openapi.json")).json()
    paths = {path: each for path, each in document["paths"].items() if not path.startswith(LINK_PATH)}  # Signed.
    routes = [(method, re.sub(r"\{\w+\}", "x", path)) for path, each in paths.items() for method in each]
    assert len(routes) > 10
    for method, path in [*routes, ("get", "/openapi.json"), ("get", "/nowhere")]:
        for header in ("", "Bearer wrong"):
            assert (await http.request(method, path, headers={"Authorization": header})).status_code == 401
    with pytest.raises(InvalidStatus, match="401"):
        await connect(results_url(local, "*"), proxy=None)


@pytest.mark.parametrize("as_browser", [False, True])
async def test_frames_go_in_over_http_and_results_come_out_over_a_websocket(local, http, as_browser):
    header = {"Authorization": f"Bearer {local.token}"}
    login = {"subprotocols": ["dualplane", local.token]} if as_browser else {"additional_headers": header}
    async with connect(results_url(local, "shop/*"), proxy=None, **login) as socket:
        query = {"model": "colours", "delivery": "lossless", "meta": '{"till": 3}'}
        first = await http.post(FRAMES, params=query, content=jpeg((0, 250, 0)))
        second = await http.post(FRAMES, content=b"no image")
        results = [json.loads(await socket.recv()) for _ in range(2)]
    assert (first.status_code, second.json()) == (202, {"stream": "shop/till 3", "run": first.json()["run"], "seq": 1})
    assert [(result["status"], result["meta"]) for result in results] == [("ok", {"till": 3}), ("bad_frame", {})]
    assert results[0]["classes"][0]["label"] == "green"


async def test_bad_requests_get_one_line_and_a_fitting_status(http):
    async def endless():
        for _ in range(9):
            yield bytes(1024 * 1024)

    model = {"model": "colours"}
    local_model = {"models": {"m": {"source": "/etc/passwd.onnx"}}}
    for request, status, words in [
        (http.post(FRAMES, params=model, content=bytes(MAX_FRAME_BYTES + 1)), 413, "8 MiB"),
        (http.post(FRAMES, params=model, content=endless()), 413, "8 MiB"),
        (http.post(FRAMES, params=model | {"meta": "[1]"}), 400, "JSON object"),
        (http.post(FRAMES, params=model | {"fps": "fast"}), 400, "fps: not a number"),
        (http.post("/v1/tokens"), 400, "body: missing"),
        (http.post("/v1/tokens", content=b'"\xe9"', headers={"Content-Type": "application/json"}), 400, "not UTF-8"),
        (http.post(FRAMES, params=model, files={"image": b"x"}), 400, "--data-binary"),
        (http.post("/v1/infer", params={"model": "nothing"}), 404, "no model 'nothing'"),
        (http.put("/v1/site", json={"streems": {}}), 400, "did you mean 'streams'"),
        (http.put("/v1/site", content=b"{", headers={"Content-Type": "application/json"}), 400, "JSON"),
        (http.put("/v1/site", json=local_model), 400, "opens no paths"),
        (http.put("/v1/model-files/" + "0" * 64, content=b"other bytes"), 400, "hash differs"),
        (http.get("/v1/model-files/..%2Etokens"), 400, "SHA-256"),
        (http.delete("/v1/streams/shop/nothing"), 404, "no stream"),
    ]:
        response = await request
        assert (response.status_code, words in response.json()["error"]) == (status, True), response.text
