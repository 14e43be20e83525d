import itertools
from collections import Counter

import numpy as np
import pytest

from benchmarks.tracking import best_pairing, perfect_ids, score
from dualplane.schemas.wire.results import Detection
from tests.support.samples.scenes import Frame, film, our_ids, sample


def test_idf1_credits_an_object_with_one_id_only():
    frames = [Frame(seq, [Detection(label="car", score=0.9, box=(0, 0, 9, 9))], [0], 1) for seq in range(10)]
    assert score([frames], perfect_ids) == {"idf1": 100, "switches": 0}
    assert score([frames], lambda _: [[1]] * 3 + [[2]] * 6 + [[1]]) == {"idf1": 60, "switches": 2}


@pytest.mark.parametrize("seed", range(10))
def test_the_pairing_of_objects_and_ids_is_the_best_one(seed):
    counts = np.random.default_rng(seed).integers(-5, 9, (5, 5)).clip(0)
    best = max(counts[range(5), order].sum() for order in itertools.permutations(range(5)))
    assert best_pairing(Counter({pair: int(count) for pair, count in np.ndenumerate(counts) if count})) == best


@pytest.mark.parametrize("scene", ["walkers", "traffic"])
def test_ids_hold_at_every_rate(scene):
    frames = film(scene, seed=0)
    for fps, least_idf1 in ((30, 85), (5, 85), (2, 75)):
        assert score([sample(frames, fps)], our_ids)["idf1"] >= least_idf1, f"{fps=}"
