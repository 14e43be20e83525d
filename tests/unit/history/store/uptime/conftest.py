import pytest

from tests.support.samples.reports import Reporter


@pytest.fixture
def worker(store):
    return Reporter(store)
