"""The README and the first guide, followed block by block. tests/system/manual follows the other guides."""

import contextlib
import re
from urllib.parse import urlsplit

import httpx
import pytest
import simplejpeg

from dualplane.cli.local.ports import free_port
from tests.support.manual import Reader, not_run, output_of, walking_camera, write_clone
from tests.support.waiting import until

pytestmark = pytest.mark.brokers

UP = "dualplane up -f site.yaml"
TAIL = "dualplane tail '*'"
RECEIVER = "python alarm.py"
NO_DEMO = {"make demo": not_run("it installs packages; another test runs the demo itself")}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    return tmp_path_factory.mktemp("clone")


@pytest.fixture(scope="module")
def readme(clone):
    """What its commands printed. Its cluster keeps running."""
    reader = Reader(clone, write_clone(clone))
    with contextlib.ExitStack() as stack:
        special = NO_DEMO | {
            "make test": not_run("it is what runs this test"),
            UP: lambda: stack.enter_context(reader.cluster_up(UP)),
            TAIL: lambda: reader.watch(TAIL, ["2026-03-04 09:15:02.400  default/door  #1  ok  1 person"]),
        }
        yield reader.follow("README.md", special=special)


def test_the_readme_gives_results_from_a_video_and_from_python(readme):
    assert "default/door" in readme[TAIL]
    assert "label='person'" in readme["snippets"]


def test_the_first_camera_gives_events_a_dashboard_an_alarm_with_a_picture_and_counts(readme, clone):
    reader = Reader(clone, {})

    def receive_an_alarm():
        with reader.started(RECEIVER) as (_, log):
            link = until(lambda: re.search(r"(?m)^person in porch: (http\S+)\n", log.read_text()))[1]
        return httpx.get(link, trust_env=False, timeout=30).raise_for_status().content

    special = NO_DEMO | {"dualplane up": not_run("the README's cluster serves both pages"), RECEIVER: receive_an_alarm}
    with walking_camera() as camera:
        ours = camera | {"9000": str(free_port()), "counts --stream gate": "counts --stream gate --since 1h"}
        printed = reader.follow("docs/guides/first-camera.md", ours, special)  # Not `today`, which may just have begun.

    assert " works: " in output_of(printed, "dualplane camera probe")
    assert "add stream default/gate" in output_of(printed, "dualplane apply")
    assert "default/gate" in printed["dualplane status"]
    assert "default/gate" not in printed["dualplane status --problems"]
    assert "worker-" in printed["dualplane explain gate"]
    picture = simplejpeg.decode_jpeg(printed[RECEIVER])
    assert picture[len(picture) // 2 :].max() > 200  # The white square is in the lower half.
    assert re.search(r"(?m)^[\d-]+ \d\d:00 +[1-9]", output_of(printed, "dualplane counts"))
    link = urlsplit(output_of(printed, "echo").strip())
    with httpx.Client(base_url=f"http://{link.netloc}", trust_env=False) as browser:
        assert "<title>dualplane" in browser.get(link.path).text
        login = {"Authorization": f"Bearer {link.fragment.removeprefix('token=')}"}
        assert browser.get("/dashboard/api/session", headers=login).json()["may_edit"]
