"""The simulation's seeds after those of tests/simulation."""

import pytest

from tests.support.clusters.seeds import assert_keeps_every_promise


@pytest.mark.parametrize("seed", range(40, 200))
def test_every_promise_is_kept(seed):
    assert_keeps_every_promise(seed)
