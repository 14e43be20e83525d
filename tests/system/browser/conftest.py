"""One `dualplane up` and one Chromium for all these tests. Every page is checked for errors and for strange hosts."""

import contextlib
import json
import shutil
from urllib.parse import urlsplit

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import commands
from tests.support.pages import SITE_ZONE
from tests.support.samples.models import square_jpeg
from tests.support.sites import MARKUP
from tests.support.waiting import PATIENCE_S, until

SITE = {
    "version": 1,
    "timezone": SITE_ZONE,
    "tenants": {"shop": {"guaranteed": "30%"}},
    "models": {
        "squares": {"source": "squares.onnx"},
        "marked": {"source": "squares.onnx", "labels": [MARKUP, *map(str, range(79))]},
    },
    "streams": {
        "door": {"model": "squares", "source": "frames", "fps": 4, "track": True},
        "shop/till": {"model": "squares", "source": "frames", "fps": 4},
        MARKUP: {"model": "marked", "source": "frames", "fps": 4},
    },
}
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="session")
def frames(models, tmp_path_factory):
    """A folder in which a square, a quarter of the frame wide, moves to and fro."""
    folder = shutil.copytree(models, tmp_path_factory.mktemp("browser") / "site") / "frames"
    folder.mkdir()
    for number, x in enumerate((*range(0, 96, 4), *range(96, 0, -4))):
        (folder / f"{number:03}.jpg").write_bytes(square_jpeg(x, 40))
    return folder


@pytest.fixture(scope="session")
def env(frames):
    site = frames.parent / "site.yaml"
    site.write_text(json.dumps(SITE))
    with commands.up(frames.parent / "state", "-f", site, "--workers", 2) as variables:
        with _client(variables) as client:
            until(lambda: client.get("/v1/outcomes").is_success)  # Else the first page would log a refusal.
        yield variables


def _client(env):
    headers = {"Authorization": f"Bearer {env['DUALPLANE_TOKEN']}"}
    return httpx.Client(base_url=env["DUALPLANE_URL"], headers=headers, timeout=PATIENCE_S, trust_env=False)


@pytest.fixture
def api(env):
    with _client(env) as client:
        yield client


@pytest.fixture(scope="package")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on PATH; scripts/install-system-tools installs it"
    expect.set_options(timeout=PATIENCE_S * 1000)
    with (
        sync_playwright() as driver,
        contextlib.closing(driver.chromium.launch(executable_path=chromium, args=_FLAGS)) as running,
    ):
        yield running


@pytest.fixture
def errors():
    """What the page has logged as an error. A test takes out those that it causes."""
    return []


@pytest.fixture
def page(browser, env, errors):
    urls = []
    with contextlib.closing(browser.new_context(viewport={"width": 1400, "height": 1100})) as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_S * 1000)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: urls.append(request.url))
        page.on("websocket", lambda socket: urls.append(socket.url))
        yield page
    assert errors == []
    assert {urlsplit(url.removeprefix("blob:")).netloc for url in urls} == {urlsplit(env["DUALPLANE_URL"]).netloc}
    assert [url for url in urls if env["DUALPLANE_TOKEN"] in url.partition("#")[0]] == []


@pytest.fixture
def board(page, env):
    """Logged in as the cluster's admin, by a link such as the demo prints."""
    page.goto(f"{env['DUALPLANE_URL']}/#token={env['DUALPLANE_TOKEN']}")
    page.get_by_text("Live", exact=True).wait_for()
    assert page.url == f"{env['DUALPLANE_URL']}/"
    return page
