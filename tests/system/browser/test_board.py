"""The first view in real Chromium: its addresses, its filter, and the panels of workers and jobs."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.pages import PHONE, log_in, show_status, tile, tolerate
from tests.support.samples.models import write_colour_video
from tests.support.sites import MARKUP
from tests.support.waiting import until

pytestmark = pytest.mark.browser


def test_a_camera_and_a_filter_have_addresses_that_survive_back_a_reload_and_the_login(board, env):
    detail, home = board.locator("#detail"), f"{env['DUALPLANE_URL']}/"
    board.get_by_label("Filter cameras").press_sequentially("till")
    tile(board, "shop/till").click()
    expect(board).to_have_url(f"{home}#/cameras/shop/till?filter=till")
    board.go_back()
    expect(detail).to_be_hidden()
    expect(board.locator(".tile")).to_have_count(1)
    board.go_forward()
    board.reload()
    expect(board.locator("#detail-title")).to_have_text("shop/till")
    detail.get_by_role("button", name="Close").click()
    expect(board).to_have_url(f"{home}#/cameras?filter=till")

    board.get_by_label("Filter cameras").fill("")
    tile(board, MARKUP).click()
    pasted = board.url
    board.keyboard.press("Escape")
    expect(board).to_have_url(f"{home}#/cameras")
    board.get_by_role("button", name="Log out").click()
    expect(board.get_by_label("Token")).to_be_visible()
    board.goto(pasted)
    log_in(board, env["DUALPLANE_TOKEN"])
    expect(board.locator("#detail-title")).to_have_text(MARKUP)
    detail.get_by_role("button", name="Close").click()
    expect(board).to_have_url(f"{home}#/cameras")
    expect(tile(board, "door")).to_be_visible()


def test_a_double_click_drains_once_and_a_refusal_goes_with_its_cause(board, api, errors):
    first, second = (board.locator(f".worker[data-key=worker-{number}]") for number in (1, 2))
    presses = []
    board.on("request", lambda request: request.url.endswith("/drain") and presses.append(request.method))
    button = first.get_by_role("button", name="Drain worker-1")
    button.hover()
    board.mouse.down()
    board.mouse.up()
    first.get_by_role("button", name="Resume worker-1").hover()
    board.mouse.down(click_count=2)
    board.mouse.up(click_count=2)
    try:
        expect(first).to_contain_text("Drained")
        second.get_by_role("button", name="Drain worker-2").click()
        expect(second.get_by_role("alert")).to_contain_text("no other worker could take")
        assert presses == ["PUT", "PUT"]
    finally:
        api.delete("/v1/workers/worker-1/drain")
    expect(second.get_by_role("alert")).to_be_empty()
    tolerate(errors, "409")


def test_a_silent_worker_says_that_it_is_drained_and_can_be_resumed(board, api):
    status, resumed = api.get("/v1/status").json(), []
    status["workers"].append(status["workers"][0] | {"name": "lost", "state": "silent", "drained": True})
    show_status(board, status)
    board.route("**/lost/drain", lambda route: (resumed.append(route.request.method), route.fulfill(status=204)))
    expect(board.locator(".worker[data-key=lost] .state")).to_have_text(["Silent", "Drained"])
    board.get_by_role("button", name="Resume lost").click()
    assert until(lambda: board.wait_for_timeout(20) or resumed) == ["DELETE"]


def test_the_filter_needs_no_accents_and_a_phone_shows_long_names_whole(board, api):
    status = api.get("/v1/status").json()
    long_names = [f"warehouse-north-loading-dock-camera-0{number}" for number in (1, 2)]
    names = ["Entrée", "Straße Øst", "porte", *long_names]
    move = {"at": 0, "source": "worker-1", "target": "worker-2", "reason": "it was full"}
    status["streams"] = [status["streams"][0] | {"name": f"default/{name}", "moves": [move]} for name in names]
    board.set_viewport_size(PHONE)
    show_status(board, status)

    for name in long_names:
        expect(tile(board, name)).to_be_visible()
        cut_short = """(shown) => shown.filter((each) => [each, each.parentElement].some(
            (box) => box.scrollWidth > box.clientWidth && box.clientWidth)).length"""
        assert board.get_by_text(name, exact=True).evaluate_all(cut_short) == 0
    assert board.evaluate("document.documentElement.scrollWidth") == PHONE["width"]

    for typed, found in {"entree": "Entrée", "strasse ost": "Straße Øst", "PORTÉ": "porte"}.items():
        board.get_by_label("Filter cameras").fill(typed)
        expect(board.locator(".tile .name")).to_have_text([found])


def test_a_camera_that_misses_its_deadline_says_so_first_on_a_phone_and_nothing_calls_it_ok(board, api, frames):
    camera = {"source": str(frames), "model": "squares", "fps": 10, "min_fps": 10, "deadline": "0.1ms"}
    api.post("/dashboard/api/cameras", json={"name": "hasty", "camera": camera}).raise_for_status()
    try:
        board.set_viewport_size(PHONE)
        tile(board, "hasty").click()
        facts, problem = board.locator("#detail-facts"), board.locator("#detail .stream-problems")
        expect(problem).to_contain_text("miss the deadline")
        said = r"(\d+)% of its frames miss the deadline .* \((\d+) of (\d+) in the last 10 s\)"
        shown = r"The last 10 s\s*Missed the deadline\s*\2 of \3 · \1%"
        expect(facts).to_contain_text(re.compile(f"{said}.*{shown}"))
        expect(facts.get_by_text(re.compile(r"^ok\b", re.IGNORECASE))).to_have_count(0)
        expect(problem.locator(".fix")).to_be_in_viewport()
        assert problem.bounding_box()["y"] < board.locator("#detail-picture").bounding_box()["y"]
    finally:
        board.close()  # Or it would ask after a camera that is gone.
        api.delete("/v1/streams/default/hasty")


def test_jobs_that_have_ended_stay_listed_with_their_id_result_and_reason(board, api, tmp_path):
    write_colour_video(tmp_path / "clip.mp4", 10)
    file = api.post("/v1/job-videos", content=(tmp_path / "clip.mp4").read_bytes()).json()["file"]
    work = {"type": "video", "file": file, "model": "squares"}
    good = api.post("/v1/jobs", json={"name": "monday", "work": work}).raise_for_status().json()["id"]
    listed = board.locator("#ended-jobs li")
    expect(listed.filter(has_text="monday")).to_contain_text(re.compile(f"Succeeded.*ran for.*{good}"))
    expect(board.locator("#outcomes")).to_contain_text("Of these, 10 were frames of jobs")

    jobs = api.get("/v1/jobs").json()
    failed = {"id": "0badc0de", "name": "night", "state": "failed", "reason": "it ran out of memory", "exit_code": 137}
    jobs["jobs"].append(jobs["jobs"][0] | failed)
    board.route("**/v1/jobs?*", lambda route: route.fulfill(json=jobs))
    board.reload()
    expect(listed.filter(has_text="night")).to_contain_text(re.compile("Failed.*code 137It ran out of memory0badc0de"))
    expect(listed.filter(has_text="monday")).to_be_visible()
