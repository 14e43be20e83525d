"""The dashboard in real Chromium, on a real cluster."""

import json
import re
import time

import pytest
from playwright.sync_api import expect

from tests.support.pages import log_in, tile, tolerate
from tests.support.sites import MARKUP
from tests.support.waiting import until

pytestmark = pytest.mark.browser

# Read in one go, so that the pixels and the box are of the same moment.
SQUARE_AND_BOX = """(tile) => {
  const canvas = tile.querySelector("canvas"), box = tile.querySelector(".box rect");
  const row = canvas.getContext("2d").getImageData(0, canvas.height * 0.44, canvas.width, 1).data;
  const lit = row.findIndex((value, index) => index % 4 === 0 && value > 128) / 4;
  return box && [100 * lit / canvas.width, parseFloat(box.getAttribute("x"))];
}"""


def test_logging_in_shows_boxes_that_follow_a_live_frame(page, env, errors):
    page.goto(env["DUALPLANE_URL"])
    log_in(page, "wrong")
    expect(page.locator("#login .error")).to_contain_text("wrong, or was revoked")
    tolerate(errors, "401")
    log_in(page, env["DUALPLANE_TOKEN"])

    door, places = tile(page, "door"), set()
    expect(door.locator(".box text")).to_contain_text("person #")
    while len(places) < 2:
        if found := door.evaluate(SQUARE_AND_BOX):
            assert found[1] == pytest.approx(found[0], abs=3)
            places.add(found[0])
        page.wait_for_timeout(100)
    expect(door).to_contain_text("of 1 s")
    expect(page.locator("#tenants")).to_contain_text("30% guaranteed")

    page.get_by_role("button", name="Log out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    expect(page.locator(".tile")).to_have_count(0)


def test_html_in_a_name_or_a_label_stays_text(board):
    expect(tile(board, MARKUP).locator(".box text")).to_have_text(MARKUP)
    tile(board, MARKUP).click()
    expect(board.locator("#detail-title")).to_have_text(MARKUP)
    expect(board.locator("#detail .box text")).to_have_text(MARKUP)
    expect(board.locator("#detail-facts")).to_contain_text("Waiting for a device")
    expect(board.locator("img[onerror]")).to_have_count(0)


def test_draining_a_worker_moves_its_streams_and_their_pictures_go_on(board, api):
    source = next(each["worker"] for each in api.get("/v1/status").json()["streams"] if each["name"] == "default/door")
    target = ({"worker-1", "worker-2"} - {source}).pop()
    drained, other = (board.locator(f".worker[data-key={name}]") for name in (source, target))
    expect(drained.get_by_role("button", name="door")).to_be_visible()

    drained.get_by_role("button", name="Drain").click()
    expect(drained).to_contain_text("Drained")
    expect(drained.locator(".chip")).to_have_count(0)
    expect(other.get_by_role("button", name="door")).to_be_visible()
    expect(board.locator("#moves")).to_contain_text(f"{source} → {target}")
    box = tile(board, "door").locator(".box rect")
    expect(box).not_to_have_attribute("x", box.get_attribute("x"))

    drained.get_by_role("button", name="Resume").click()
    expect(drained.locator(".state").first).to_have_text("Up")


def test_a_tenant_sees_only_its_own_until_its_token_is_revoked(page, env, api, errors):
    token = api.post("/v1/tokens", json={"role": "admin", "tenant": "shop"}).json()
    page.set_viewport_size({"width": 375, "height": 800})
    page.goto(f"{env['DUALPLANE_URL']}/#token={token['token']}")
    expect(tile(page, "shop/till").locator(".box")).to_have_count(1)
    expect(page.locator(".tile")).to_have_count(1)
    expect(page.locator("#tenants li")).to_have_count(1)
    expect(page.get_by_role("button").filter(has_text=re.compile("Add camera|Drain"))).to_have_count(0)
    assert "door" not in page.content()
    assert page.evaluate("document.documentElement.scrollWidth") == 375

    api.delete(f"/v1/tokens/{token['id']}")
    expect(page.locator("#login .error")).to_contain_text("revoked")
    expect(page.locator(".tile")).to_have_count(0)
    tolerate(errors, "401")
    tolerate(errors, "Authentication failed")


def test_only_what_is_on_screen_is_watched_and_a_lost_gateway_is_not_shown_as_live(page, env, errors):
    def note(text):
        wish = json.loads(text)
        sizes[wish.get("stream")] = wish.get("size")

    def wait_until_watching(*streams):
        until(lambda: page.wait_for_timeout(20) or {name for name, size in sizes.items() if size} == set(streams))

    sizes = {}
    page.on("websocket", lambda socket: (socket.on("framesent", note), socket.on("close", lambda _: sizes.clear())))
    page.goto(f"{env['DUALPLANE_URL']}/#token={env['DUALPLANE_TOKEN']}")
    page.get_by_label("Filter cameras").fill("door")
    wait_until_watching("default/door")
    page.set_viewport_size({"width": 375, "height": 300})
    page.locator("#jobs").scroll_into_view_if_needed()
    wait_until_watching()
    tile(page, "door").scroll_into_view_if_needed()
    wait_until_watching("default/door")

    page.route("**/v1/status", lambda route: route.abort())
    expect(page.locator("#lost")).to_contain_text("Lost the gateway. Nothing here is live")
    expect(page.locator("#problems")).not_to_contain_text("No problems")
    expect(tile(page, "door")).not_to_contain_text("Running")
    page.unroute("**/v1/status")
    expect(page.locator("#lost")).to_be_hidden()
    tolerate(errors, "ERR_FAILED")

    # A headless tab is never hidden, so it is told that it is.
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    wait_until_watching()


def test_idle_stalled_dead_and_old_are_said_with_their_times(board, api):
    status, now, forgotten = api.get("/v1/status").json(), time.time(), []
    marked, door, till = (each | {"state": "running", "camera": None, "latency_ms": None} for each in status["streams"])
    dead = {"subject": "worker lost", "message": "it has gone silent", "fix": "start it", "streams": []}
    status["streams"] = [
        marked | {"allowed_fps": None},
        door | {"state": "idle", "since": now - 600},
        till | {"state": "stalled", "since": now - 7200},
    ]
    status["workers"].append(status["workers"][0] | {"name": "lost", "state": "silent"})
    status["problems"] = [dead | {"since": now - 3 * 86_400}]
    board.route("**/v1/status", lambda route: route.fulfill(json=status))
    board.route("**/v1/workers/lost", lambda route: (forgotten.append(route.request.method), route.fulfill(status=204)))

    expect(tile(board, "door")).to_contain_text(re.compile(r"Idle.*since .*, 1\d min ago"))
    expect(tile(board, "shop/till")).to_contain_text(re.compile(r"Stalled.*since .*, 2 h ago"))
    expect(board.locator("#summary")).to_contain_text("Cameras running well1of 3")
    expect(board.locator("#problems")).to_contain_text(re.compile(r"Since .*, 3 days ago"))
    board.get_by_role("button", name="Forget lost").click()
    board.get_by_role("alertdialog").get_by_role("button", name="Forget worker").click()
    assert until(lambda: board.wait_for_timeout(20) or forgotten) == ["DELETE"]

    status |= {"stale_since": now - 7200, "problems": []}
    expect(board.locator("#lost")).to_contain_text(re.compile(r"figures are old: they are as of .*, 2 h ago"))
    expect(board.locator("#link")).to_have_text("Not live")
    expect(board.locator("#problems")).to_have_text("Problems are not known now")
    expect(tile(board, MARKUP)).to_contain_text("Was running")
    board.unroute("**/v1/status")
    expect(board.locator("#link")).to_have_text("Live")
