"""Models that are uploaded in the dashboard, on the in-memory planes."""

import asyncio
import base64
import hashlib

from dualplane.gateway.state.models import ModelService
from dualplane.schemas.limits import MAX_FRAME_BYTES
from tests.support.api import bearer, create
from tests.support.samples.models import jpeg
from tests.support.sites import BASE, apply

FILES, MODELS = "/dashboard/api/model-files", "/dashboard/api/models"


async def upload(http, content):
    sha256 = (await http.post(FILES, content=content)).json()["sha256"]
    assert sha256 == hashlib.sha256(content).hexdigest()
    return sha256


async def has_file(http, sha256):
    return (await http.head(f"/v1/model-files/{sha256}")).is_success


async def test_an_uploaded_model_runs_outlasts_a_prune_and_is_removed_with_its_file(local, folder, http, monkeypatch):
    async def discard_and_resolve(service, site):
        discards.append(asyncio.create_task(http.delete(f"{FILES}/{sha256}")))
        return await resolve_all(service, site)

    discards, resolve_all = [], ModelService.resolve_all
    sha256 = await upload(http, (folder / "squares.onnx").read_bytes())
    names = "\r\n".join(["entrée", *(f"thing {number}" for number in range(79))]).encode("utf-16")
    labels = {"name": "names.txt", "base64": base64.b64encode(names).decode()}
    with monkeypatch.context() as patch:  # As a page does that is closed while its model is tried.
        patch.setattr(ModelService, "resolve_all", discard_and_resolve)
        added = await http.post(MODELS, json={"name": "mine", "sha256": sha256, "labels_file": labels})
    assert (added.json()["decoder"], added.json()["finds"][0]) == ("yolox", "entrée")

    assert (await apply(local, folder, BASE, prune=True)).changes == []
    assert (await discards[0]).status_code == 204
    result = await http.post("/v1/infer?model=mine", content=jpeg((255, 255, 255)))
    assert result.json()["detections"][0]["label"] == "entrée"

    await http.put("/v1/streams/shop/cam", json={"model": "mine"})
    assert "stream shop/cam uses model mine" in (await http.delete(f"{MODELS}/mine")).text
    await http.delete("/v1/streams/shop/cam")
    assert (await http.delete(f"{MODELS}/mine")).status_code == 204
    assert ([model["name"] for model in (await http.get(MODELS)).json()], await has_file(http, sha256)) == (
        ["colours"],
        False,
    )


async def test_mistakes_and_other_tokens_add_no_model(local, http):
    def add(name="mine", headers=None, **fields):
        return http.post(MODELS, json={"name": name, "sha256": sha256} | fields, headers=headers)

    sha256 = await upload(http, bytes(MAX_FRAME_BYTES + 1))  # More than any other body may have.
    admin = bearer(await create(http, "admin", "shop"))
    for request, status, words in [
        (add(), 400, "the file is not an ONNX model"),
        (add("colours"), 409, "already"),
        (add("my model"), 400, "name"),
        (add(sha256="0" * 64), 404, "no file with that hash"),
        (add(options={"labels": "names.txt"}), 400, "opens no paths"),
        (add(labels_file={"name": "names.txt", "base64": ""}), 400, "the labels file names.txt"),
        (http.delete(f"{MODELS}/colours"), 409, "from the site file"),
        (add(headers=admin), 403, "whole cluster"),
        (http.post(FILES, content=b"x", headers=admin), 403, "whole cluster"),
        (http.get(MODELS, headers=admin), 403, "whole cluster"),
        (http.delete(f"{MODELS}/colours", headers=admin), 403, "whole cluster"),
        (http.delete(f"{FILES}/{sha256}", headers=admin), 403, "whole cluster"),
    ]:
        reply = await request
        assert (reply.status_code, words in reply.text) == (status, True), reply.text
    assert ([model["name"] for model in (await http.get(MODELS)).json()], await has_file(http, sha256)) == (
        ["colours"],
        True,
    )
    await http.delete(f"{FILES}/{sha256}")
    assert not await has_file(http, sha256)
