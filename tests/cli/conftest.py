import pytest

from tests.support import commands
from tests.support.sites import MODELS


@pytest.fixture(scope="session")
def site(models):
    (models / "up.yaml").write_text(MODELS + "tenants: {shop: {}, yard: {}}\n")
    return models / "up.yaml"


@pytest.fixture(scope="package")
def env(tmp_path_factory, site):
    """The client's variables for one `dualplane up`, which these tests share."""
    with commands.up(tmp_path_factory.mktemp("up") / "with space", "-f", site, "--workers", 2) as variables:
        yield variables
