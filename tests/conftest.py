import gc
import multiprocessing
import signal

import pytest
from hypothesis import settings

from dualplane.cli.local.brokers import Brokers
from tests.support.forks import FORKS
from tests.support.paths import PROJECT
from tests.support.samples.models import write_classifier, write_yolox

SHARED_BROKERS = "shared brokers"
LONGEST_GROUPS = ("faults", "cli", SHARED_BROKERS, "simulation")
"""They start first, or one process would finish minutes after the others. The simulation computes while others wait."""

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# Collecting less often saves a quarter of the time for imports, and a tenth of the simulation's.
gc.set_threshold(10_000)

# A shell starts background jobs with Ctrl-C ignored, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Gives each test its group. A group runs in one process, so that what its tests share is started once."""
    groups = {item: _group_of(item) for item in items}
    for item, group in groups.items():
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: groups[item] not in LONGEST_GROUPS)


def _group_of(item):
    tier, *folders, _ = item.path.relative_to(PROJECT / "tests").parts
    if tier == "simulation":
        return tier
    if tier == "contract" or "brokers" in item.fixturenames:
        return SHARED_BROKERS
    if tier == "system" or (tier == "integration" and folders[0] in LONGEST_GROUPS and _has_real_cluster(item)):
        return folders[0]
    return str(item.path.relative_to(PROJECT))


def _has_real_cluster(item):
    return not {"env", "local"}.isdisjoint(item.fixturenames)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk all that was imported.


@pytest.fixture(autouse=True)
def _no_ambient_cluster(monkeypatch):
    for variable in ("DUALPLANE_URL", "DUALPLANE_TOKEN"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def patient_producers(monkeypatch):
    """On a busy machine, a broker that is stopped and started can be away for more than a producer's minute."""
    monkeypatch.setattr("dualplane.runtime.delivery.producer.OUTAGE_LIMIT_S", 300)


@pytest.fixture(scope="session", autouse=True)
def _quick_model_checks():
    """A gateway tries each new model in a process of its own. One that runs in this process gets a fork for that."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multiprocessing, "get_context", lambda _method=None: FORKS)
        yield


@pytest.fixture(scope="session")
def brokers(tmp_path_factory):
    """Shared: tests keep apart by tenant and namespace, and do not stop them. They all run in one process."""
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
