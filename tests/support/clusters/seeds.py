"""What every seed of the simulation must show."""

from dualplane.simulator.cluster.scenario import simulate


def assert_keeps_every_promise(seed):
    outcome = simulate(seed)
    assert outcome.faults == [], f"replay with: python -m dualplane.simulator {seed}\n{outcome.faults}"
    assert len(outcome.history.accepted) > 5
