"""Events, counts, uptime and outcomes in real Chromium, from a real history."""

import contextlib
import json
import re
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from dualplane.client.blocking import connect
from dualplane.history.service import _NO_PICTURE, _NO_PICTURE_YET
from dualplane.schemas.api.history import CountRow, Counts, DownSpell, StreamUptime, Uptime
from tests.support import commands
from tests.support.pages import PHONE, SITE_ZONE, log_in, tile, tolerate
from tests.support.samples.models import square_jpeg
from tests.support.sites import MARKUP
from tests.support.waiting import until

pytestmark = pytest.mark.browser

RIGHT_HALF = [(0.5, 0.1), (1, 0.1), (1, 0.9), (0.5, 0.9)]
GATE = {
    "model": "squares",
    "delivery": "lossless",
    "track": True,
    "zones": {"step": {"points": RIGHT_HALF}},
    "lines": {"sill": {"points": [(0.35, 1), (0.35, 0)]}},
}
STREAMS = {"default/Entrée": GATE, f"shop/{MARKUP}": GATE, "default/porch": GATE}
THERE, BACK = range(0, 96, 4), range(96, 0, -4)
WALKS = 7  # Each makes four events, so these fill more than a page.
AUTUMN = datetime(2026, 10, 25, tzinfo=ZoneInfo("Europe/Berlin"))  # A day of 25 hours.

# Where the square starts in the picture, and where the box does, both in percent.
SQUARE_AND_BOX = """(picture) => {
  const image = picture.querySelector("img"), canvas = new OffscreenCanvas(100, 100).getContext("2d");
  canvas.drawImage(image, 0, 0, 100, 100);
  const lit = canvas.getImageData(0, 44, 100, 1).data.findIndex((value, index) => index % 4 === 0 && value > 128) / 4;
  return [lit, parseFloat(picture.querySelector(".event-box").getAttribute("x"))];
}"""


class Walker:
    """Sends a stream frames in which a square moves. They are 0.1 s apart however long the test takes between them."""

    def __init__(self, stream, ago_s):
        self._stream = stream
        self._at = datetime.now().timestamp() - ago_s

    def walk(self, places):
        for x in places:
            self._at += 0.1
            self._stream.send(square_jpeg(x, 40), captured_at=self._at)


@pytest.fixture(scope="module")
def cluster(env, frames):
    """With `WALKS` walks there and back at Entrée, and one at the shop's camera."""
    site = json.loads((frames.parent / "site.yaml").read_text())
    (frames.parent / "gates.yaml").write_text(json.dumps(site | {"streams": site["streams"] | STREAMS}))
    assert commands.run("apply", "-f", frames.parent / "gates.yaml", env=env).returncode == 0
    with connect(env["DUALPLANE_URL"], env["DUALPLANE_TOKEN"]) as cluster:
        for name, walks in (("default/Entrée", WALKS), (f"shop/{MARKUP}", 1)):
            with cluster.publish(name) as stream:
                Walker(stream, ago_s=120).walk([*THERE, *BACK] * walks + [0] * 3)
        yield cluster
    assert commands.run("apply", "-f", frames.parent / "site.yaml", "--prune", env=env).returncode == 0


@pytest.fixture
def events(cluster, api):
    """Those of Entrée, newest first, once the history has all the events and their pictures."""

    def stored(stream, number):
        found = api.get("/v1/events", params={"stream": stream}).json().get("events", [])
        return len(found) == number and found

    shops = until(lambda: stored("shop/*", 4))
    found = until(lambda: stored("Entrée", 4 * WALKS))
    for path in (f"shop/{shops[0]['picture']}", f"default/{found[0]['picture']}"):
        until(lambda path=path: api.get(f"/v1/pictures/{path}").is_success)
    return found


def open_view(page, name):
    page.locator("#views").get_by_role("link", name=name).click()
    return page.locator(f"#{name.lower()}-view")


def type_into(view, label, text):
    view.get_by_label(label, exact=True).fill(text)
    view.page.keyboard.press("Enter")


def expect_cards(view, events):
    expect(view.locator(".events li")).to_have_count(len(events))
    for card, event in zip(view.locator(".events li").all(), events, strict=True):
        expect(card).to_have_attribute("data-key", event["id"])


def test_events_have_pictures_with_their_boxes_filters_pages_and_addresses(events, board):
    fetched = []
    board.on("request", lambda request: "/v1/pictures/" in request.url and fetched.append(request.url))
    board.set_viewport_size(PHONE)
    view = open_view(board, "Events")
    type_into(view, "Camera", "entree")
    expect_cards(view, events[:24])
    expect(view.locator("time").first).to_contain_text(events[0]["time"][11:19])
    expect(view).to_contain_text(f"Times are in {SITE_ZONE}")
    for picture in view.locator(".picture").all()[:4]:
        expect(picture.locator("img")).to_be_visible()
        square, box = picture.evaluate(SQUARE_AND_BOX)
        assert box == pytest.approx(square, abs=4)
    assert not [url for url in fetched if events[23]["picture"] in url], "it is far below the screen"
    assert board.evaluate("document.documentElement.scrollWidth") == PHONE["width"]

    view.get_by_role("link", name="Older").click()
    expect_cards(view, events[24:])
    board.go_back()
    expect_cards(view, events[:24])
    view.get_by_label("Type").select_option("Entered")
    entries = [event for event in events if event["type"] == "enter"]
    expect_cards(view, entries)

    view.locator(".event").nth(1).click()
    board.reload()
    dialog = board.locator("#event")
    expect(dialog).to_contain_text(re.compile(f"Person entered step.*Entrée.*UTC.0[59]:30.*{entries[1]['id']}", re.S))
    expect(dialog.locator("img")).to_be_visible()
    dialog.get_by_role("button", name="Close").click()
    expect(view.get_by_label("Type")).to_have_value("enter")
    expect_cards(view, entries)


def test_events_are_filtered_by_zone_line_label_and_time(events, board, errors):
    view = open_view(board, "Events")
    type_into(view, "Camera", "Entrée")
    for name, value in {"zone": "step", "line": "sill"}.items():
        type_into(view, name.title(), value)
        expect_cards(view, [event for event in events if event[name] == value])
        board.go_back()
        expect(view.get_by_label(name.title())).to_be_empty()
    type_into(view, "Label", "car")
    expect(view).to_contain_text("No event matches these filters")
    type_into(view, "Label", "person")
    expect_cards(view, events[:24])

    view.get_by_label("Time", exact=True).select_option("From and to")
    type_into(view, "To", "2020-01-01T03:10")
    expect(view).to_contain_text("No event matches these filters")
    type_into(view, "From", "2020-01-02T03:10")
    expect(view.get_by_role("alert")).to_contain_text("swap them")
    tolerate(errors, "400")
    view.get_by_label("Time", exact=True).select_option("Last hour")
    expect_cards(view, events[:24])


def test_a_camera_shows_what_happens_as_it_happens(cluster, board):
    def keep_walking(places, shown):
        """Only the frames that come while the page watches are previewed."""
        until(lambda: walker.walk(places) or board.wait_for_timeout(100) or shown.count())

    detail = board.locator("#detail")
    tile(board, "porch").click()
    expect(detail.locator("#detail-events")).to_contain_text("None yet")
    with cluster.publish("porch") as stream:
        walker = Walker(stream, ago_s=10)  # The page waits only for a recent event's picture.
        walker.walk(THERE)
        keep_walking([96], detail.locator("polygon.zone.occupied"))
        expect(detail.locator(".event b")).to_have_text(["Person entered step", "Person crossed sill, left to right"])
        walker.walk(BACK)
        expect(detail.locator("polygon.zone.occupied")).to_have_count(0)
        expect(detail.locator(".crossings").last).to_have_text("R→L 1")

        detail.locator(".event").filter(has_text="entered").click()
        expect(board.locator("#event img")).to_be_visible()
        board.keyboard.press("Escape")
        expect(board.locator("#detail-title")).to_be_visible()

        detail.get_by_role("link", name="All", exact=True).click()
        cards = board.locator("#events-view .event")
        expect(cards).to_have_count(4)
        walker.walk(THERE)
        newer = board.get_by_role("button", name="Show 2 new")
        expect(newer).to_be_visible()
        expect(cards).to_have_count(4)
        newer.click()
        expect(cards).to_have_count(6)


def test_counts_and_uptime_come_from_the_history_and_a_count_leads_to_its_events(events, board):
    view = open_view(board, "Counts")
    type_into(view, "Camera", "Entrée")
    view.get_by_label("Time", exact=True).select_option("Last 24 hours")
    line, zone = (view.locator(".counted").filter(has_text=f"{name} of Entrée") for name in ("line", "zone"))
    expect(line.locator(".totals")).to_contain_text(f"Left to right{WALKS}Right to left{WALKS}")
    expect(zone.locator(".totals")).to_contain_text(re.compile(f"Entered{WALKS}Inside now.Most inside1"))
    expect(zone.locator("figcaption b")).to_have_text(["Visits", "Occupancy", "Dwell time, s"])
    view.get_by_label("By").select_option("Day")
    expect(view).to_contain_text(f"By day, in {SITE_ZONE}")
    zone.locator(".value:not(.zero)").first.click()
    expect(board.locator("#events-view .event").first).to_contain_text("step")
    expect(board.locator("#events-view").get_by_label("Zone")).to_have_value("step")

    board.go_back()
    view = open_view(board, "Uptime")
    expect(view.locator(".uptime")).to_have_text([re.compile(r"Entrée.*% up")])
    expect(view.get_by_label("Time", exact=True)).to_have_value("Last 24 hours")


def at(hours):
    return datetime.fromtimestamp(AUTUMN.timestamp() + 3600 * hours, AUTUMN.tzinfo)


def test_a_gap_never_looks_like_a_zero_and_an_hour_that_comes_twice_is_shown_twice(board):
    def row(hour, crossings, **times):
        counted = {"left_to_right": crossings, "right_to_left": crossings, "watched_s": 3600, "down_s": 0} | times
        return CountRow(start=at(hour), stream="default/door", line="sill", **counted)

    down, off = {"watched_s": 0, "down_s": 3600}, {"watched_s": 0, "off_s": 3600}
    rows = [row(0, 0), row(1, None, **down), row(2, 5, watched_s=2700, down_s=900), row(3, 9), row(4, None, **off)]
    counts = Counts(timezone="Europe/Berlin", by="hour", rows=rows, behind=True)
    board.route("**/v1/counts?*", lambda route: route.fulfill(json=counts.model_dump(mode="json")))
    view = open_view(board, "Counts")

    expect(view.get_by_role("status")).to_contain_text("catching up")
    marks = "(slots) => slots.map((slot) => ['zero', 'value', 'down', 'off'].find((k) => slot.querySelector(`.${k}`)))"
    assert view.locator(".slot").evaluate_all(marks) == ["zero", "down", "value", "value", "off"]
    expect(view.locator(".slot .down")).to_have_count(2)
    expect(view.locator(".totals")).to_contain_text("Camera down1 h 15 min")
    view.get_by_text("Table", exact=True).click()
    assert [line.split("\t") for line in view.locator("tbody tr").all_inner_texts()] == [
        ["Sun 25 Oct, 00:00", "0", "0", ""],
        ["Sun 25 Oct, 01:00", "\N{EN DASH}", "\N{EN DASH}", "Down"],
        ["Sun 25 Oct, 02:00 UTC+02:00", "5", "5", "Down for 15 min"],
        ["Sun 25 Oct, 02:00 UTC+01:00", "9", "9", ""],
        ["Sun 25 Oct, 03:00", "\N{EN DASH}", "\N{EN DASH}", "Off"],
    ]


def test_uptime_shows_each_spell_with_its_cause_and_the_worst_camera_first(board):
    def stream(name, *spells):
        down_s = sum(spell.seconds for spell in spells)
        times = {"start": at(0), "end": at(25), "up_s": 90_000 - down_s, "down_s": down_s}
        return StreamUptime(stream=name, share=1 - down_s / 90_000, spells=list(spells), **times)

    unplugged = DownSpell(start=at(5), end=at(7.5), seconds=9000, cause="camera", reason="it is unreachable")
    restart = DownSpell(start=at(20), end=at(20 + 1 / 3600), seconds=1, cause="dualplane", reason=MARKUP)
    streams = [stream("default/a"), stream("default/b", restart), stream("default/c", unplugged)]
    uptime = Uptime(timezone="Europe/Berlin", streams=streams)
    board.route("**/v1/uptime?*", lambda route: route.fulfill(json=uptime.model_dump(mode="json")))
    cameras = open_view(board, "Uptime").locator(".uptime")

    expect(cameras.locator(".row")).to_have_text(["c90% up", "b99.9% up", "a100% up"])
    expect(cameras.first.locator(".spell")).to_have_attribute("x", "20.00%")
    expect(cameras.first.locator(".spell")).to_have_attribute("width", "10.00%")
    expect(cameras.first.locator(".strip text").filter(has_text="06:00")).to_have_attribute("x", "28.00%")
    expect(cameras.locator(".spell-words")).to_have_text(
        [
            "The camera gave no pictureSun 25 Oct, 04:00:00 to 06:30:00 · 2 h 30 minIt is unreachable",
            f"dualplane was not running itSun 25 Oct, 19:00:00 to 19:00:01 · 1 s{MARKUP}",
        ]
    )


def test_outcomes_outlast_a_move(events, board, api):
    def worker():
        return next(each for each in api.get("/v1/status").json()["streams"] if each["name"] == "default/Entrée")[
            "worker"
        ]

    source = worker()
    with contextlib.ExitStack() as stack:
        stack.callback(api.delete, f"/v1/workers/{source}/drain")
        api.put(f"/v1/workers/{source}/drain").raise_for_status()
        target = until(lambda: (now := worker()) != source and now)
    tile(board, "Entrée").click()
    frames = WALKS * (len(THERE) + len(BACK)) + 3
    expect(board.locator("#detail-facts")).to_contain_text(f"Worker{target}")
    expect(board.locator("#detail-facts")).to_contain_text(f"Outcomes, last hourAnalysed{frames} · 100.0%")


def test_a_history_that_is_down_is_said_so_and_the_views_recover(events, board, errors):
    refusal = {"error": "the history service does not answer; see `dualplane status --problems`"}
    history = re.compile(r"/v1/(events|counts|uptime|outcomes)\?")
    board.route(history, lambda route: route.fulfill(status=503, json=refusal))
    board.reload()
    expect(board.locator("#outcomes").get_by_role("alert")).to_contain_text("history service does not answer")
    expect(tile(board, "door")).to_contain_text("fps")
    for name in ("Uptime", "Counts", "Events"):
        view = open_view(board, name)
        expect(view.get_by_role("alert")).to_contain_text("does not answer; see dualplane status --problems")
        expect(view.locator(".empty")).to_have_count(0)
    board.unroute(history)
    expect(view.locator(".event").first).to_be_visible()
    expect(view.get_by_role("alert")).to_have_count(0)
    tolerate(errors, "503")


def test_a_picture_is_waited_for_while_the_history_catches_up(events, board, env, errors):
    def open_refused(event, refusal, **how_often):
        reply = {"status": 404, "json": {"error": refusal}}
        board.route(f"**/{event['picture']}?*", lambda route: route.fulfill(**reply), **how_often)
        board.goto(f"{env['DUALPLANE_URL']}/#/events/{event['id']}?label=car")  # No card behind it asks too.

    open_refused(events[0], _NO_PICTURE_YET, times=1)
    expect(board.locator("#event img")).to_be_visible()
    open_refused(events[-1], _NO_PICTURE)
    expect(board.locator("#event .note")).to_have_text("The picture is not kept")
    tolerate(errors, "404")


def test_a_tenant_sees_no_event_count_or_picture_of_another(events, page, env, api, errors):
    reader, producer = (
        api.post("/v1/tokens", json={"role": role, "tenant": "shop"}).json()["token"]
        for role in ("subscriber", "producer")
    )
    page.goto(f"{env['DUALPLANE_URL']}/#/events")
    log_in(page, reader)
    view = page.locator("#events-view")
    expect(view.locator(".camera")).to_have_text([f"shop/{MARKUP}"] * 4)
    expect(view.locator("img").first).to_be_visible()
    expect(page.locator("img[onerror]")).to_have_count(0)

    page.goto(f"{env['DUALPLANE_URL']}/#/events/{events[0]['id']}")
    expect(page.locator("#event")).to_contain_text("There is no such event")
    for name, own in {"events": ".event", "counts": ".counted", "uptime": ".uptime"}.items():
        page.goto(f"{env['DUALPLANE_URL']}/#/{name}?since=24h")
        view = page.locator(f"#{name}-view")
        expect(view.locator(own).first).to_contain_text("shop/")
        assert "Entrée" not in page.content()
        page.goto(f"{env['DUALPLANE_URL']}/#/{name}?stream=default/*")
        expect(view.get_by_role("alert")).to_be_visible()
        expect(view.locator(own)).to_have_count(0)
    for tenant, status in {"default": 403, "shop": 404}.items():
        path = f"/v1/pictures/{tenant}/{events[0]['picture']}?wait_s=0"
        assert api.get(path, headers={"Authorization": f"Bearer {reader}"}).status_code == status
    tolerate(errors, "403")

    page.get_by_role("button", name="Log out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    page.goto(f"{env['DUALPLANE_URL']}/#/events")
    log_in(page, producer)
    expect(page.locator("#not-allowed")).to_be_visible()
    expect(page.locator("#views a")).to_have_text([re.compile("Cameras"), "Uptime"])
