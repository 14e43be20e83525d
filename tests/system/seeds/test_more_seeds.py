"""The simulation's seeds after those of tests/simulation."""

import pytest

from dualplane.simulator.cluster.scenario import simulate


@pytest.mark.parametrize("seed", range(40, 200))
def test_every_promise_is_kept(seed):
    outcome = simulate(seed)
    assert outcome.faults == [], f"replay with: python -m dualplane.simulator {seed}"
    assert len(outcome.history.accepted) > 5
