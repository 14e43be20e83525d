"""Every block of the README and of the first-camera page is taken from the page and run, or is named here."""

import contextlib
import itertools
import sys
from urllib.parse import urlsplit

import httpx
import pytest

from dualplane.inference.catalog.models import CATALOG
from tests.integration.manual.reader import Reader, steps_of
from tests.support import commands
from tests.support.fakes.cameras import PASSWORD, HttpCamera, encode_clip, scene
from tests.support.samples.models import square_jpeg, write_yolox
from tests.support.waiting import until

README, FIRST_CAMERA = "README.md", "docs/guides/first-camera.md"
NOT_RUN = {
    "make demo": "it installs packages; tests/cli runs the demo itself, with the real detector",
    "make test": "it is what runs this test",
    "dualplane up": "a second cluster would double the time, so the one that the README starts serves both pages",
}
UP = "dualplane up -f site.yaml"
ENDLESS = {"dualplane tail '*'": ["2026-03-04 09:15:02.400  default/door  #1  ok  1 person"]}
"""Commands that run until Ctrl-C, with what they must print. Those whose output is on the page need no entry."""


def follow(page, reader, stack, stand_ins):
    """Returns what each command and snippet printed. A cluster that the page starts runs until `stack` ends."""
    printed = {}
    for step in steps_of(page):
        text = step.text
        for written, ours in stand_ins.items():
            text = text.replace(written, ours)
        if step.kind == "file":
            reader.save(text)
        elif step.kind == "snippet":
            printed["snippet"] = reader.run_snippet(text)
        elif text == UP:
            stack.enter_context(cluster_up(reader))
        elif lines := step.shown or ENDLESS.get(text):
            printed[step.text] = reader.watch(text, lines)
        elif text not in NOT_RUN:
            printed[step.text] = reader.type(text)
    return printed


@contextlib.contextmanager
def cluster_up(reader):
    with reader.started(f"{UP} --port 0") as (process, log):  # The usual port may be a developer's own cluster's.
        until(lambda: process.poll() is not None or "dualplane is ready" in log.read_text(), patience_s=120)
        assert process.poll() is None, log.read_text()
        yield
        commands.interrupt(process)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """As `make demo` leaves it, but the cached detector is a tiny one, to which a white square is a person."""
    folder = tmp_path_factory.mktemp("clone")
    (folder / ".venv").symlink_to(sys.prefix)
    write_yolox(folder / "cache" / "models" / f"detr-resnet-50.{CATALOG['detr-resnet-50'].edition}.onnx")
    (folder / "door.mp4").write_bytes(b"".join(packet for packet, *_ in encode_clip(map(scene, range(20)))))
    (folder / "photo.jpg").write_bytes(square_jpeg(16, 16))
    return folder


@pytest.fixture(scope="module")
def readme(clone):
    with contextlib.ExitStack() as stack:
        yield follow(README, Reader(clone, {"DUALPLANE_CACHE": str(clone / "cache")}), stack, {})


@pytest.fixture
def camera():
    """Someone walks down the picture and up again, every 6 s."""
    walk = [square_jpeg(40, y, side=48, size=(128, 160)) for y in (*range(0, 90, 3), *range(90, 0, -3))]
    with HttpCamera(auth="Basic") as camera:
        camera.picture = lambda number: walk[number % len(walk)]
        yield camera


@pytest.mark.brokers
def test_the_readme_gives_results_from_a_video_and_from_python(readme):
    assert "default/door" in readme["dualplane tail '*'"]
    assert "label='person'" in readme["snippet"]


@pytest.mark.brokers
def test_the_first_camera_gives_events_a_dashboard_and_a_clean_status(readme, clone, camera):
    stand_ins = {"rtsp://camera.example/sub": camera.url("stream"), "your password": PASSWORD}
    printed = follow(FIRST_CAMERA, Reader(clone, {}), None, stand_ins)

    def output_of(start):
        return next(output for command, output in printed.items() if command.startswith(start))

    assert " works: " in output_of("dualplane camera probe")
    assert "add stream default/gate" in output_of("dualplane apply")
    assert "default/gate" in printed["dualplane status"]
    assert "default/gate" not in printed["dualplane status --problems"]
    assert "worker-" in printed["dualplane explain gate"]
    link = urlsplit(output_of("echo").strip())
    with httpx.Client(base_url=f"http://{link.netloc}", trust_env=False) as browser:
        assert "<title>dualplane" in browser.get(link.path).text
        login = {"Authorization": f"Bearer {link.fragment.removeprefix('token=')}"}
        assert browser.get("/dashboard/api/session", headers=login).json()["may_edit"]


def test_whatever_is_named_here_is_still_on_a_page():
    on_pages = {step.text for step in itertools.chain(steps_of(README), steps_of(FIRST_CAMERA))}
    assert {*NOT_RUN, *ENDLESS, UP} <= on_pages
