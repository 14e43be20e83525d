import pytest

from tests.support import commands
from tests.support.sites import MODELS


@pytest.fixture(scope="session")
def site(models):
    (models / "up.yaml").write_text(MODELS + "tenants: {shop: {}, yard: {}}\n")
    return models / "up.yaml"


@pytest.fixture(scope="package")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("up") / "with space"


@pytest.fixture(scope="package")
def env(state, site):
    """The client's variables for one `dualplane up`, which these tests share."""
    with commands.up(state, "-f", site, "--workers", 2) as variables:
        yield variables
    # These tests take every service through its features, which keeps the table of NATS's permissions true.
    assert "Violation" not in (state / "brokers/nats.log").read_text()
