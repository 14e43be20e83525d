import random

import numpy as np
import pytest

from dualplane.policy.migration.history import HALF_LIFE_S, RateHistory

STREAMS = [f"camera-{number}" for number in range(40)]


def peak(history, streams):
    return np.sum([history.of(stream) for stream in streams], axis=0).max()


def test_one_moment_of_waking_together_outlasts_hours_of_waking_by_chance():
    history, rng, groups = RateHistory(), random.Random(0), (STREAMS[:10], STREAMS[10:20])
    for step in range(1500):
        together = {20: groups[0], 700: groups[1]}.get(step, ())
        history.note({name: 5.0 * (name in together or rng.random() < 0.05) for name in STREAMS}, 5.0 * step)
    assert [peak(history, group) for group in groups] == pytest.approx([50, 50], rel=0.01)
    assert peak(history, [*groups[0][:5], *groups[1][:5]]) < 40


def test_a_peak_fades_and_a_stream_that_is_gone_is_forgotten():
    history = RateHistory()
    history.note({"kept": 8.0, "gone": 8.0}, 0.0)
    history.note({"kept": 0.0}, HALF_LIFE_S)
    assert (peak(history, ["kept"]), history.of("gone")) == (4.0, None)
