"""What the dashboard changes, who may change it, and what `apply` then does."""

import pytest
import yaml

from dualplane.client import Refused
from dualplane.gateway.dashboard.page import page_files
from dualplane.schemas.records.cluster import StreamRecord
from tests.support.api import bearer, create
from tests.support.fakes.cameras import HttpCamera
from tests.support.secrets import opened_records
from tests.support.sites import MODELS, apply

CAMERAS = "/dashboard/api/cameras"
SITE = MODELS + "tenants: {shop: {}}\n"
TRIANGLE = [[0, 0], [1, 0], [0.5, 1]]


async def stored(local, name):
    return (await opened_records(local)).of(StreamRecord).get(name)


async def draw(http, stream, name, **fields):
    return await http.post(f"{CAMERAS}/{stream}/zones", json={"name": name, "points": TRIANGLE} | fields)


async def test_only_the_pages_files_need_no_token_and_its_routes_are_not_public_api(http):
    nobody = {"Authorization": ""}
    for path in page_files():
        reply = await http.get(path, headers=nobody)
        assert (reply.status_code, "default-src 'none'" in reply.headers["content-security-policy"]) == (200, True)
    unchanged = {"If-None-Match": reply.headers["etag"]}
    assert (await http.get(path, headers=nobody | unchanged)).status_code == 304
    for method, path in (("GET", "/dashboard/api/session"), ("POST", CAMERAS), ("GET", "/dashboard/x"), ("PUT", "/")):
        assert (await http.request(method, path, headers=nobody)).status_code == 401
    assert all(path.startswith("/v1/") for path in (await http.get("/openapi.json")).json()["paths"])


async def test_a_camera_keeps_its_password_through_a_zone_and_the_page_never_gets_it(local, folder, http, monkeypatch):
    await apply(local, folder, SITE)
    with HttpCamera() as server:
        source = server.url("still").replace("://", "://admin:hunter2@")
        camera = {"source": source, "model": "squares", "fps": 1, "max_side": 320}
        assert (await http.post(CAMERAS, json={"name": "shop/dock 1", "camera": camera})).status_code == 204
        before = await stored(local, "shop/dock 1")
        assert (await draw(http, "shop/dock 1", "step", labels=["person"], dwell=5)).status_code == 204
        after = await stored(local, "shop/dock 1")
        assert after.spec.password == "hunter2"
        assert after.spec.model_copy(update={"zones": {}}) == before.spec

        reply = await http.get(f"{CAMERAS}/shop/dock 1")
        assert "hunter2" not in reply.text
        assert (await apply(local, folder, SITE, prune=True)).changes == []

        # Pasted into the site file, the text gives the very same stream, which the file then owns.
        monkeypatch.setenv("CAMERA_SHOP_DOCK_1_PASSWORD", "hunter2")
        await apply(local, folder, SITE + reply.json()["site_text"])
        assert await stored(local, "shop/dock 1") == StreamRecord(name="shop/dock 1", spec=after.spec, from_site=True)
        assert (await http.get(f"{CAMERAS}/shop/dock 1")).json()["site_text"] is None


async def test_a_drawn_zone_outlasts_apply_and_a_declared_one_is_the_files(local, folder, http):
    def site(**stream):
        return SITE + yaml.safe_dump({"streams": {"shop/cam": {"model": "squares"} | stream}})

    declared = {"door": {"points": TRIANGLE}}
    await apply(local, folder, site(zones=declared))
    await draw(http, "shop/cam", "step")
    assert (await apply(local, folder, site(zones=declared), prune=True)).changes == []
    await apply(local, folder, site(zones=declared, fps=3))
    camera = (await http.get(f"{CAMERAS}/shop/cam")).json()
    assert camera["origins"]["zones"] == {"door": "file", "step": "drawn"}
    assert yaml.safe_load(camera["site_text"]) == {"streams": {"shop/cam": {"zones": {"step": {"points": TRIANGLE}}}}}

    with pytest.raises(Refused, match="step, drawn in the dashboard, no longer fits: model colours finds no objects"):
        await apply(local, folder, site(model="colours"))
    assert "from the site file" in (await http.delete(f"{CAMERAS}/shop/cam/zones/door")).json()["error"]
    assert (await http.delete(f"{CAMERAS}/shop/cam/zones/step")).status_code == 204
    assert list((await stored(local, "shop/cam")).spec.zones) == ["door"]


async def test_mistakes_and_other_tokens_change_nothing(local, folder, http):
    def add(name="shop/new", headers=None, **fields):
        camera = {"source": str(folder), "model": "squares"} | fields
        return http.post(CAMERAS, json={"name": name, "camera": camera}, headers=headers)

    await apply(local, folder, SITE)
    await add("shop/cam")
    before = await stored(local, "shop/cam")
    admin, producer = [bearer(await create(http, role, "shop")) for role in ("admin", "producer")]
    stranger = bearer(await create(http, "admin", "default"))
    for request, status, words in [
        (add("shop/cam"), 409, "already"),
        (add("nobody/new"), 404, "no tenant"),
        (add(model="nothing"), 404, "no model"),
        (add(source="clip.mp4"), 400, "absolute path"),
        (add(source=None), 400, "needs a source"),
        (add(source="rtsp:/admin:hunter2@127.0.0.1"), 400, "mistyped URL"),
        (draw(http, "shop/cam", "flat", points=[[0, 0], [0.5, 0.5], [1, 1]]), 400, "one line"),
        (draw(http, "shop/cam", "step", labels=["persn"]), 400, "did you mean 'person'"),
        (draw(http, "shop/cam", "step", dwel=3), 400, "did you mean 'dwell'"),
        (draw(http, "shop/cam", "step", schedule="22:00-06:00"), 400, "no time zone"),
        (http.patch(f"{CAMERAS}/shop/cam/lines/gate", json={}), 404, "no line 'gate'"),
        (http.patch(f"{CAMERAS}/shop/cam", json={"password": {"env": "hunter2"}}), 400, "password"),
        (http.patch(f"{CAMERAS}/shop/cam", json={"model": "nothing"}), 404, "no model"),
        (http.patch(f"{CAMERAS}/shop/cam", json={"source": "clip.mp4"}), 400, "absolute path"),
        (add(headers=admin), 403, "whole cluster"),
        (http.post(f"{CAMERAS}/shop/cam/zones", json={"name": "z", "points": TRIANGLE}, headers=admin), 403, "whole"),
        (http.delete(f"{CAMERAS}/shop/cam/zones/z", headers=admin), 403, "whole cluster"),
        (http.patch(f"{CAMERAS}/shop/cam", json={"fps": 9}, headers=admin), 403, "whole cluster"),
        (http.delete(f"{CAMERAS}/shop/cam/edits", headers=admin), 403, "whole cluster"),
        (http.delete("/v1/streams/shop/cam", headers=producer), 403, "whole cluster"),
        (http.get(f"{CAMERAS}/shop/cam", headers=producer), 403, "may not subscribe"),
        (http.get(f"{CAMERAS}/shop/cam", headers=stranger), 403, "may not subscribe"),
    ]:
        reply = await request
        assert (reply.status_code, words in reply.text, "hunter2" in reply.text) == (status, True, False), reply.text
    assert (await stored(local, "shop/cam"), await stored(local, "shop/new")) == (before, None)
    own = (await http.get(f"{CAMERAS}/shop/cam", headers=admin)).json()
    assert (own["source"], own["settings"], own["site_text"]) == (None, None, None)
