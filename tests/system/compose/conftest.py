"""One engine and one image in each process. Most tests share `stack`; those that need a new cluster start their own."""

import shutil
from pathlib import Path

import pytest

from tests.support.compose.engine import MANAGEMENT_ADDRESS, running_engine
from tests.support.compose.images import import_base_images
from tests.support.compose.name_server import denying_every_name
from tests.support.compose.stack import Stack, copy_project
from tests.support.examples import write_colours_video
from tests.support.sites import MODELS

SITE = """\
tenants: {shop: {}, yard: {}, lab: {guaranteed: 50%}}
images: [stand-in/python, "127.0.0.1:*"]
streams:
  yard/gate: {model: colours, source: /footage/gate.mp4, fps: 1}
outputs:
  yard/alarm: {url: "http://127.0.0.1:9/", secret: {env: ALARM_SECRET}}
"""


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(600))  # Whichever runs first builds the image.


@pytest.fixture(scope="package")
def engine():
    with running_engine() as running, running.as_host(), denying_every_name(MANAGEMENT_ADDRESS):
        import_base_images(running)
        yield running


@pytest.fixture(scope="package")
def clone(engine):
    """With the image built."""
    folder = copy_project(engine.folder / "clone")
    Stack(engine, folder, "build").compose("build")
    return folder


@pytest.fixture(scope="package")
def real_site(engine, models):
    """The two variables."""
    site, footage = engine.folder / "site", engine.folder / "footage"
    for folder in (site, footage):
        folder.mkdir()
    for model in models.glob("*.onnx"):
        shutil.copy(model, site)
    (site / "site.yaml").write_text(MODELS + SITE)
    (site / "secrets").mkdir()
    (site / "secrets" / "ALARM_SECRET").write_text("a 'b' $c #d\r\n")
    write_colours_video(footage / "gate.mp4")
    return {"DUALPLANE_SITE": site, "DUALPLANE_FOOTAGE": footage}


@pytest.fixture(scope="package")
def stack(engine, clone, real_site):
    """On the default ports, which are on loopback."""
    started = Stack(engine, clone, "dualplane", **real_site)
    started.up()
    return started


@pytest.fixture(scope="package")
def tokens(stack):
    return {role: stack.token(role, "shop") for role in ("producer", "subscriber")}


@pytest.fixture
def new_stack(engine, clone):
    """Makes projects on other ports than `stack`'s, and removes them."""
    made = []

    def make(name, **variables):
        ports = {"DUALPLANE_PORT": 18470, "DUALPLANE_AMQP_PORT": 15000, "DUALPLANE_NATS_PORT": 14222}
        made.append(Stack(engine, clone, name, **ports, **variables))
        return made[-1]

    yield make
    for each in reversed(made):
        each.remove()
