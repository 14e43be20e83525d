import multiprocessing
import signal

import pytest
from hypothesis import settings

from dualplane.cli.local.brokers import Brokers
from tests.support.forks import FORKS
from tests.support.paths import PROJECT
from tests.support.samples.models import write_classifier, write_yolox

SLOWEST = ("cli", "faults", "health", "simulation")
"""They start first, or one process would finish minutes after the other."""

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# A shell starts background jobs with Ctrl-C ignored, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A folder's tests share their brokers and clusters, so they stay in one process unless they name a group."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(str(item.path.parent.relative_to(PROJECT))))
    items.sort(key=lambda item: item.path.parent.name not in SLOWEST)


@pytest.fixture(autouse=True)
def _no_ambient_cluster(monkeypatch):
    for variable in ("DUALPLANE_URL", "DUALPLANE_TOKEN"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(scope="session", autouse=True)
def _quick_model_checks():
    """A gateway tries each new model in a process of its own. One that runs in this process gets a fork for that."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multiprocessing, "get_context", lambda _method=None: FORKS)
        yield


@pytest.fixture(scope="session")
def brokers(tmp_path_factory):
    """Shared: tests keep apart by tenant and namespace, and do not stop them."""
    with Brokers(tmp_path_factory.mktemp("brokers"), disposable=True) as running:
        yield running


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder with `colours.onnx`, `slow.onnx` (the same, at some 20 ms a frame) and `squares.onnx`."""
    folder = tmp_path_factory.mktemp("models")
    write_classifier(folder / "colours.onnx")
    write_classifier(folder / "slow.onnx", work=20)
    write_yolox(folder / "squares.onnx")
    return folder
