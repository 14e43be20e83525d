"""Adding, editing and removing in the dashboard, in real Chromium. Each test leaves the cluster as it found it."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.fakes.cameras import PASSWORD, HttpCamera
from tests.support.waiting import until

pytestmark = pytest.mark.browser

CAMERAS = "/dashboard/api/cameras"
YARD = f"{CAMERAS}/default/yard"
TRIANGLE = [[0.1, 0.9], [0.1, 0.2], [0.9, 0.2]]


@pytest.fixture(autouse=True)
def tidy(api, page, errors):
    """The page may ask once more after a camera that was removed, so a 404 is no error here."""
    before = stream_names(api)
    yield
    page.close()
    tolerate(errors, "404")
    for name in stream_names(api) - before:
        api.delete(f"/v1/streams/{name}").raise_for_status()


@pytest.fixture
def add_yard(api, frames):
    def add(**fields):
        camera = {"source": str(frames), "model": "squares", "fps": 4} | fields
        api.post(CAMERAS, json={"name": "yard", "camera": camera}).raise_for_status()

    return add


def stream_names(api):
    return {stream["name"] for stream in api.get("/v1/status").json()["streams"]}


def tolerate(errors, words):
    errors[:] = [error for error in errors if words not in error]


def press(parent, name):
    parent.get_by_role("button", name=name, exact=True).click()


def open_camera(page, name):
    press(page.locator("#tiles"), name)
    expect(page.locator("#detail-settings")).to_contain_text("Zones, lines and masks")
    return page.locator("#detail")


def place_on(detail, x, y):
    box = detail.locator("#detail-picture .stage").bounding_box()
    return box["x"] + x * box["width"], box["y"] + y * box["height"]


def click_on(detail, *points):
    for point in points:
        detail.page.mouse.click(*place_on(detail, *point))


def answer(page, words):
    press(page.get_by_role("alertdialog"), words)
    expect(page.get_by_role("alertdialog")).to_be_hidden()


def start_adding(page, name, source, model="squares"):
    press(page, "Add camera")
    form = page.locator("#new-camera")
    form.get_by_label("Name").fill(name)
    form.get_by_label("Model").select_option(model)
    form.get_by_label("Source").fill(str(source))
    return form


def hold(page, path):
    """The requests for this path wait in the list that is returned."""
    held = []
    page.route(f"**{path}", lambda route: held.append(route) if route.request.method == "POST" else route.fallback())
    return held


def wait(page, check):
    return until(lambda: page.wait_for_timeout(20) or check())


def test_a_camera_is_added_given_a_zone_for_all_labels_and_removed_after_a_question(board, api, frames, errors):
    form, detail = start_adding(board, "yard", "frames"), board.locator("#detail")
    board.keyboard.press("Enter")
    expect(form.get_by_role("alert")).to_contain_text("absolute path")
    tolerate(errors, "400")
    form.get_by_label("Source").fill(str(frames))
    expect(form.get_by_role("alert")).to_be_empty()
    board.keyboard.press("Enter")
    expect(detail.locator("#detail-picture .box")).to_have_count(1)

    press(detail, "Draw a zone")
    click_on(detail, *TRIANGLE[:2])
    detail.get_by_label("Name").fill("step")
    detail.get_by_label("Labels").fill("all")
    press(detail, "Save zone")
    expect(detail.locator("#region-form .error")).to_contain_text("three corners")
    click_on(detail, TRIANGLE[2])
    expect(detail.locator("#region-form .error")).to_be_empty()
    detail.get_by_role("application").focus()
    for key in [*["Shift+ArrowDown"] * 7, "Enter"]:
        board.keyboard.press(key)
    press(detail, "Save zone")
    expect(detail.locator("pre").filter(has_text="step")).to_be_visible()
    zone = api.get(YARD).json()["zones"]["step"]
    assert (np.allclose(zone["points"], [*TRIANGLE, (0.9, 0.9)], atol=0.01), zone["labels"]) == (True, [])

    press(detail, "Remove camera")
    answer(board, "Cancel")
    assert "default/yard" in stream_names(api)
    press(detail, "Remove camera")
    answer(board, "Remove camera")
    expect(detail).to_be_hidden()
    expect(board.locator("#tiles")).not_to_contain_text("yard")


def test_a_slow_add_shows_progress_and_when_cancelled_makes_no_camera_and_spares_the_next(board, api, frames):
    downloads, adds = hold(board, f"{CAMERAS}/prepare"), hold(board, CAMERAS)
    form = start_adding(board, "first", frames, api.get("/dashboard/api/session").json()["catalog"][0])
    press(form, "Add")
    expect(form.get_by_role("progressbar", name="Downloading and trying the model")).to_be_visible()
    wait(board, lambda: downloads)
    with board.expect_event("requestfailed"):
        board.keyboard.press("Escape")

    start_adding(board, "second", frames)
    expect(form.get_by_role("progressbar")).to_be_hidden()
    press(form, "Add")
    expect(form.get_by_role("status")).to_have_text("Adding the camera…")
    wait(board, lambda: adds)
    press(form, "Cancel")

    start_adding(board, "third", frames)
    with board.expect_response(lambda reply: reply.request.method == "DELETE" and reply.ok):
        adds.pop().continue_()
    expect(form.get_by_label("Name")).to_have_value("third")
    press(form, "Add")
    wait(board, lambda: adds)[0].continue_()
    expect(board.locator("#detail-title")).to_have_text("third")
    assert stream_names(api) & {"default/first", "default/second", "default/third"} == {"default/third"}


def test_a_zones_corners_are_moved_added_and_removed_and_its_other_keys_stay(board, api, add_yard):
    add_yard(zones={"step": {"points": TRIANGLE, "anchor": "centre", "dwell": 90}})
    detail = open_camera(board, "yard")
    expect(detail.locator("#detail-picture .box")).to_have_count(1)
    press(detail, "Edit zone step")
    expect(detail.get_by_label("Dwell")).to_have_value("90s")

    board.mouse.move(*place_on(detail, *TRIANGLE[0]))
    board.mouse.down()
    board.mouse.move(*place_on(detail, -0.05, 0.7), steps=3)
    board.mouse.up()
    click_on(detail, (0.5, 0.05), (0.7, 0.8))
    press(detail, "Remove corner")
    detail.get_by_role("button", name="Corner 4").focus()
    for key in ("Shift+ArrowDown", "ArrowLeft", "Delete", "Backspace"):
        board.keyboard.press(key)
    detail.get_by_label("Labels").fill("person, car")
    detail.get_by_label("Cool-down").fill("120")
    detail.get_by_label("Schedule").fill("Mon-Fri 6pm-7am")
    press(detail, "Save zone")

    expect(detail.locator("#detail-settings li")).to_contain_text("dwell 90s · on mon-fri 18:00-07:00 · cool-down 2min")
    zone = api.get(YARD).json()["zones"]["step"]
    assert np.allclose(zone["points"], [(0, 0.7), (0.1, 0.2), (0.5, 0.05), (0.89, 0.24)], atol=0.005)
    assert (zone["anchor"], zone["labels"]) == ("centre", ["person", "car"])


def test_lines_and_masks_are_drawn_edited_and_removed_and_escape_ends_only_the_drawing(board, api, add_yard):
    def arrow_leads_right():
        words = detail.locator(".crossings").filter(has_text="L→R")
        return words.bounding_box()["x"] > place_on(detail, 0.5, 0.5)[0]

    add_yard()
    detail = open_camera(board, "yard")
    expect(detail.locator("#detail-picture .box")).to_have_count(1)
    for _ in range(2):
        press(detail, "Draw a mask")
        click_on(detail, (0.5, 0.5))
        board.keyboard.press("Escape")
        expect(detail.get_by_role("button", name="Draw a mask")).to_be_focused()

    press(detail, "Draw a line")
    click_on(detail, (0.5, 0.9), (0.5, 0.1), (0.8, 0.8))
    assert arrow_leads_right()
    detail.get_by_label("Name").fill("gate")
    press(detail, "Save line")
    press(detail, "Edit line gate")
    press(detail, "Swap direction")
    press(detail, "Save line")
    press(detail, "Draw a mask")
    assert not arrow_leads_right()
    click_on(detail, (0.7, 0.05), (0.95, 0.05), (0.95, 0.2))
    detail.get_by_label("Name").fill("tree")
    detail.get_by_label("Hides").select_option("Only motion")
    press(detail, "Save mask")
    expect(detail.locator("#detail-picture .mask-name")).to_have_text("tree (motion)")
    assert np.allclose(api.get(YARD).json()["lines"]["gate"]["points"], [(0.5, 0.1), (0.5, 0.9)], atol=0.005)

    for shape, name in (("line", "gate"), ("mask", "tree")):
        press(detail, f"Remove {shape} {name}")
        answer(board, f"Remove {shape}")
    expect(detail.locator("polyline.line, polygon.mask")).to_have_count(0)
    board.keyboard.press("Escape")
    expect(detail).to_be_hidden()


def test_a_camera_that_sends_no_next_frame_opens_with_its_last_and_shows_a_new_zone_at_once(board, api, add_yard):
    with HttpCamera() as server:
        add_yard(source=server.url("stream"))
        expect(board.locator(".tile").filter(has_text="yard").locator(".box")).to_have_count(1)
        server.picture = lambda number: None
        expect(board.locator(".tile").filter(has_text="yard").locator(".note")).to_contain_text("old")

        board.reload()
        detail = open_camera(board, "yard")
        expect(detail.locator("#detail-picture .box")).to_have_count(1)
        expect(detail.locator("#detail-picture .note")).to_contain_text(re.compile(r"\d+ s old"))
        press(detail, "Draw a zone")
        click_on(detail, *TRIANGLE)
        detail.get_by_label("Name").fill("step")
        press(detail, "Save zone")
        expect(detail.locator("#detail-picture .shape-name")).to_have_text("step")
        press(detail, "Close")
        expect(board.locator(".tile .shape-name").filter(has_text="step")).to_be_visible()


def test_settings_are_edited_and_the_stored_password_goes_to_no_other_host(board, api, add_yard, errors):
    replies, served = [], []
    board.on("response", lambda reply: reply.request.method == "GET" and YARD in reply.url and replies.append(reply))
    with HttpCamera("Basic") as first, HttpCamera("Basic") as second:
        second.picture = served.append
        add_yard(source=first.url("stream"), username="admin", password=PASSWORD)
        detail, form = open_camera(board, "yard"), board.locator("#edit-camera")
        password = form.get_by_label("Camera's password")
        press(detail, "Edit settings")
        expect(password).to_be_empty()
        for label, text in (("Frames a second", "3"), ("Deadline", "2.5"), ("Threshold", "45")):
            form.get_by_label(label).fill(text)
        form.get_by_label("only on frames with motion").check()
        form.get_by_label("Sensitivity").fill("80")
        form.get_by_label("Keep a picture").uncheck()
        press(form, "Save")
        expect(detail).to_contain_text("Deadline 2.5s · threshold 45% · only frames with motion · events without")
        now = api.get(YARD).json()["settings"]
        assert (now["fps"], now["sensitivity"], now["has_password"]) == (3, 0.8, True)

        press(detail, "Edit settings")
        form.get_by_label("Source").fill(second.url("stream"))
        press(form, "Save")
        expect(form.get_by_role("alert")).to_contain_text("type the password again")
        tolerate(errors, "400")
        assert second.asked == []
        password.fill(PASSWORD)
        expect(form.get_by_role("alert")).to_be_empty()
        press(form, "Save")
        expect(password).to_be_empty()
        wait(board, lambda: served)
    assert replies
    assert not any(PASSWORD in reply.text() for reply in replies)


def test_a_stream_of_the_site_file_is_edited_and_reverted_but_says_where_to_remove_it(board, api):
    detail = open_camera(board, "shop/till")
    expect(detail.locator(".removal")).to_contain_text("comes from the site file. To remove it, delete it there")
    expect(detail.get_by_role("button", name="Remove camera")).to_have_count(0)
    press(detail, "Edit settings")
    board.locator("#edit-camera").get_by_label("Deadline").fill("3")
    board.keyboard.press("Enter")
    expect(detail.locator("pre").filter(has_text="shop/till")).to_contain_text("deadline: 3s")
    press(detail, "Revert settings")
    answer(board, "Revert")
    expect(detail.locator("#detail-settings")).to_contain_text("Deadline 1s")
    expect(detail.locator("#detail-settings pre")).to_have_count(0)


def test_a_pushed_stream_is_removed_and_a_refusal_goes_with_its_question(board, api, errors):
    api.put("/v1/streams/default/pushed", json={"model": "squares"}).raise_for_status()
    detail, refusal = open_camera(board, "pushed"), {"error": "it has frames waiting; let it finish"}
    board.route("**/v1/streams/default/pushed", lambda route: route.fulfill(status=409, json=refusal), times=1)
    press(detail, "Remove stream")
    press(board.get_by_role("alertdialog"), "Remove stream")
    expect(board.get_by_role("alertdialog")).to_contain_text("frames waiting")
    tolerate(errors, "409")
    answer(board, "Close")
    press(detail, "Remove stream")
    expect(board.locator("body")).not_to_contain_text("frames waiting")
    answer(board, "Remove stream")
    assert "default/pushed" not in stream_names(api)


def test_a_model_is_uploaded_with_progress_offered_for_cameras_and_removed(board, api, frames, errors):
    press(board, "Models")
    dialog, checks = board.locator("#models"), hold(board, "/dashboard/api/models")
    dialog.get_by_label("ONNX file").set_input_files(frames / "000.jpg")
    press(dialog, "Upload")
    wait(board, lambda: checks).pop().continue_()
    expect(dialog.get_by_role("alert")).to_contain_text("the file is not an ONNX model")
    tolerate(errors, "400")

    dialog.get_by_label("ONNX file").set_input_files(frames.parent / "colours.onnx")
    expect(dialog.get_by_role("alert")).to_be_empty()
    expect(dialog.get_by_label("Name")).to_have_value("colours")
    uploads = hold(board, "/dashboard/api/model-files")
    press(dialog, "Upload")
    expect(dialog.get_by_role("progressbar", name="Uploading")).to_be_visible()
    wait(board, lambda: uploads).pop().continue_()
    expect(dialog.get_by_role("progressbar", name="Loading the model")).to_be_visible()
    wait(board, lambda: checks).pop().continue_()
    expect(dialog.locator("li").filter(has_text="colours")).to_contain_text("uploaded · classify")
    press(dialog, "Close")

    detail = open_camera(board, "door")
    press(detail, "Edit settings")
    expect(board.locator("#edit-camera").get_by_role("option", name="colours")).to_have_count(1)
    board.go_back()
    expect(board.locator("dialog[open]")).to_have_count(0)

    press(board, "Models")
    expect(dialog.get_by_role("button", name="Remove model")).to_have_count(1)
    press(dialog, "Remove model colours")
    answer(board, "Remove model")
    expect(dialog.locator("li").filter(has_text="colours")).to_have_count(0)


def test_on_a_phone_close_leaves_the_state_in_sight_and_nothing_is_wider_than_the_screen(board, api):
    name = "entrance-north-side-by-the-loading-dock-camera-12"
    api.put(f"/v1/streams/default/{name}", json={"model": "squares"}).raise_for_status()
    board.set_viewport_size({"width": 360, "height": 700})
    detail = open_camera(board, name)
    state, close = (detail.locator(each).bounding_box() for each in ("#detail-state .state", ".close"))
    assert state["x"] + state["width"] <= close["x"]
    for button in ("Draw a zone", "Cancel", "Edit settings"):
        press(detail, button)
        for dialog in board.locator("dialog[open]").all():
            assert dialog.evaluate("(dialog) => dialog.scrollWidth <= dialog.clientWidth")
